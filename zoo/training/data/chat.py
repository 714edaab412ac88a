"""Renders a conversation with the tokenizer's template, and finds the assistant's part of it."""

import re
from typing import Any

from zoo.errors import InputError
from zoo.training.data.records import Chat

Span = tuple[int, int]  # of characters
MARK = "\ue000zoo\ue001"  # private-use characters, which no template trims or escapes
MARKERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "this is a conversation, and the tokenizer has no chat template. Use an instruct model, put a "
                'chat_template.jinja into the model\'s folder, or write {"prompt": ..., "completion": ...} records.'
            )
        self.tokenizer = tokenizer
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self.end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added))})")

    def marked(self, chat: Chat) -> tuple[list[int], list[int]] | None:
        """The tokens and their loss mask, if the template's own markers can tell."""
        turns = sum(message["role"] == "assistant" for message in chat.messages)
        if turns > len(chat.trained) or not MARKERS.search(self.tokenizer.get_chat_template(tools=chat.tools)):
            return None
        encoded = self._apply(chat, chat.messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return encoded["input_ids"], encoded["assistant_masks"]

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans that carry loss."""
        text, spans = self._apply(chat, chat.messages), []
        for turn in chat.trained:
            start, end, is_closed = self._find(chat, turn, text)
            if not is_closed and turn == len(chat.messages) - 1:  # or the model would never learn to stop
                text += "" if text.endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
                end = len(text)
            spans.append((start, end))
        return text, spans

    def _find(self, chat: Chat, turn: int, text: str) -> tuple[int, int, bool]:
        """Swaps the turn for a mark, and sees what stays. A search for its words could find them in another turn."""
        messages = chat.messages
        swapped = [*messages[:turn], {"role": "assistant", "content": MARK}, *messages[turn + 1 :]]
        before, *rest = self._apply(chat, swapped).split(MARK)
        if len(rest) == 1:
            # Reasoning or a tool call may change how a turn opens or closes. Then the shorter conversation tells.
            if not text.startswith(before):
                before = self._apply(chat, messages[:turn], add_generation_prompt=True)
            if text.startswith(before):
                if text[len(before) :].endswith(rest[0]):
                    end = len(text) - len(rest[0])
                    closing = self.end_of_turn.match(text, end)
                    return len(before), closing.end() if closing else end, bool(closing)
                if text.startswith(through := self._apply(chat, messages[: turn + 1])):
                    return len(before), len(through), True
        raise InputError(
            f"cannot tell which text the chat template makes of message {turn + 1}. Wrap the assistant's part of "
            'the template in {% generation %} and {% endgeneration %}, or write {"prompt": ..., "completion": ...} '
            "records."
        )

    def _apply(self, chat: Chat, messages: list[dict[str, Any]], tokenize: bool = False, **options: bool) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=tokenize, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template refuses this conversation ({error}). Change it to fit.") from None
