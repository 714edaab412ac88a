"""Checks one record of a data file. The errors say what is wrong; the caller adds where."""

import json
from typing import Any, NamedTuple

from zoo.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")
FORMS = 'Write {"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}.'
MESSAGE = '{"role": "user", "content": "..."}'


class Text(NamedTuple):
    text: str
    start: int  # the characters before this one are a prompt, and carry no loss


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    trained: list[int]  # the messages that carry loss
    tools: list[Any] | None


def parse_record(value: Any) -> Text | Chat:
    if not isinstance(value, dict):
        raise InputError(f"the record is {_show(value)}, not an object. {FORMS}")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{error.object[error.start]!a} is half of a character, such as an emoji. Remove it."
        ) from None
    # Tables export a missing field as null.
    given = {key for key, field in value.items() if field is not None}
    if "messages" in given:
        return _chat(_messages(value, "messages"), 0, value.get("tools"))
    if given >= {"prompt", "completion"}:
        if isinstance(value["prompt"], list):
            context = _messages(value, "prompt")
            return _chat(context + _messages(value, "completion"), len(context), value.get("tools"))
        prompt = _string(value["prompt"], '"prompt"')
        return Text(prompt + _string(value["completion"], '"completion"'), len(prompt))
    if "text" in given:
        return Text(_string(value["text"], '"text"'), 0)
    keys = [json.dumps(key) + ("" if key in given else " (null)") for key in list(value)[:8]]
    raise InputError(f"the record has only {', '.join(keys)}. {FORMS}" if keys else f"the record is empty. {FORMS}")


def _chat(messages: list[dict[str, Any]], first: int, tools: Any) -> Chat:
    if not (tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))):
        raise InputError(f'"tools" is {_show(tools)}. Write a list of JSON schemas.')
    trained = [i for i, m in enumerate(messages) if i >= first and m["role"] == "assistant" and m.get("weight") != 0]
    if not trained:
        raise InputError('there is no assistant turn to learn from. Add a message with "role": "assistant".')
    return Chat(messages, trained, tools or None)


def _messages(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(record[key], list):
        raise InputError(f'"{key}" is {_show(record[key])}. Write a list of messages, such as [{MESSAGE}].')
    return [_message(message, f"message {number}") for number, message in enumerate(record[key], 1)]


def _message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(f'{name} is {_show(message)}, which has no "role". Write it as {MESSAGE}.')
    if message["role"] not in ROLES:
        raise InputError(f"{name} has the unknown role {_show(message['role'])}. Use one of {', '.join(ROLES)}.")
    if message.get("weight") not in (None, 0, 1):
        raise InputError(f"{name} has the weight {_show(message['weight'])}. Use 0 for no loss, or 1.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), f"a part of {name}") for part in content)
    fields = {key: field for key, field in message.items() if field is not None}  # templates test for a key
    return fields | {"content": _string(content, f'the "content" of {name}')}


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {'missing' if value is None else _show(value)}. Write a string in double quotes.")
    return value


def _show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
