"""`zoo generate`: streams an answer, from one process or from ranks that it starts."""

import sys
from typing import Any

import torch
from transformers import TextStreamer

from zoo.checkpoint.load import find_model
from zoo.cli.models import is_adapter, load_merged, load_tokenizer, parse_device, require_generation
from zoo.cli.options import Generate
from zoo.errors import DistributedError, InputError, ZooError
from zoo.inference.api import init_inference, parse_dtype
from zoo.inference.offload import parse_place
from zoo.inject.quantizing import parse_scheme
from zoo.parallel import join_world, launch
from zoo.parallel.startup import find_place


def run(given: Generate) -> None:
    sampling = {"temperature": given.temperature, "top_k": given.top_k, "top_p": given.top_p, "min_p": given.min_p}
    options: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if options:
        options = {"do_sample": False} if given.temperature == 0 else {"do_sample": True, **options}
    if given.repetition_penalty is not None:
        options["repetition_penalty"] = given.repetition_penalty
    source: dict[str, Any] = {"revision": given.revision, "trust_remote_code": given.trust_remote_code}
    dtype, device = parse_dtype(given.dtype), parse_device(given.device)  # checked before any rank starts
    parse_scheme(given.quantize)
    parse_place(given.offload, given.tp, given.quantize)
    if not (merges := is_adapter(given.model)):
        find_model(given.model, **source)  # refuses a diffusion model before it is loaded
    place = find_place() if given.tp > 1 else None
    text = (sys.stdin.read() if place is None or place.rank == 0 else "") if given.prompt == "-" else given.prompt

    def answer() -> None:
        storage: dict[str, Any] = {"dtype": dtype, "quantize": given.quantize, "offload": given.offload}
        model, loading = (load_merged(given.model, dtype, source), {}) if merges else (given.model, source)
        loaded = init_inference(model, device=device, tp_size=given.tp, **storage, **loading)
        require_generation(loaded, given.model)
        tokenizer, world = load_tokenizer(given.model, source), join_world(loaded.device) if given.tp > 1 else None
        inputs = _encode(tokenizer, world.gather(text)[0] if world else text, given.chat, given.system)
        if loaded.generation_config.pad_token_id is None:
            options["pad_token_id"] = tokenizer.eos_token_id
        if given.seed is not None:
            torch.manual_seed(given.seed)
        streamer = None if world and world.rank else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        ids, mask = (inputs[name].to(loaded.device) for name in ("input_ids", "attention_mask"))
        loaded.generate(ids, attention_mask=mask, max_new_tokens=given.max_new_tokens, streamer=streamer, **options)

    if given.tp == 1 or place is not None:
        return answer()
    try:
        launch(answer, given.tp)
    except ZooError as error:  # zoo's own errors need no traceback
        raise error if isinstance(error, DistributedError) else type(error)(str(error).partition("\n\n")[0]) from None


def _encode(tokenizer: Any, prompt: str, chat: bool, system: str | None) -> Any:
    if not prompt:
        raise InputError("The prompt is empty. Pass some text.")
    if not (chat and tokenizer.chat_template):
        if system is not None:
            raise InputError("--system needs a chat template, and none is in use. Put the text into the prompt.")
        return tokenizer(prompt, return_tensors="pt")
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
