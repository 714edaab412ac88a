"""The structs and enums of `ops.h` as ctypes. They are read from the header, so the two cannot drift apart."""

import ctypes
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch


def find_native(name: str) -> Path | None:
    """A file that the build installed. An editable install keeps them apart from the Python source."""
    installed = [Path(root) / "_native" / name for root in sys.modules["zoo"].__path__]
    checkout = Path(__file__).parents[2] / "csrc" / "transformer" / name
    return next((path for path in [*installed, checkout] if path.exists()), None)


def parse(header: str) -> Any:
    names: dict[str, Any] = {"i64": ctypes.c_int64, "double": ctypes.c_double}
    for kind, name, body in re.findall(r"(enum|struct) (\w+) \{(.*?)\};", re.sub(r"//.*", "", header), re.DOTALL):
        if kind == "enum":
            names.update((member, value) for value, member in enumerate(re.findall(r"\w+", body)))
            continue
        declarations = (line.rsplit(maxsplit=1) for line in body.split(";") if line.strip())
        fields = [(field, ctypes.c_void_p if "*" in of else names[of.strip()]) for of, field in declarations]
        # Without a __dict__, a misspelt field is an error and not a new attribute.
        names[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return SimpleNamespace(**names)


def write_struct(struct: ctypes.Structure, to: torch.Tensor) -> None:
    to.copy_(torch.frombuffer(bytearray(struct), dtype=torch.int64))


def args_at(address: int) -> ctypes.Structure:
    """The arguments of an op that lie there, in the same memory."""
    return ARGS[ctypes.c_int64.from_address(address).value].from_address(address)


def struct_buffer(struct_type: type[ctypes.Structure], device: torch.device) -> torch.Tensor:
    """Device memory for a struct that kernels read at run time."""
    return torch.zeros(ctypes.sizeof(struct_type) // 8, dtype=torch.int64, device=device)


_header = find_native("ops.h")
if _header is None:
    raise ImportError("zoo's installation lacks ops.h. Install it again with pip.")
abi = parse(_header.read_text())
DTYPES = {torch.float32: abi.FLOAT32, torch.bfloat16: abi.BFLOAT16, torch.float16: abi.FLOAT16}
OP_NAMES = {code: name[3:].lower() for name, code in vars(abi).items() if name.startswith("OP_")}
_SHARED_ARGS = {"head_squares": "rotate", "experts_up": "experts", "experts_down": "experts"}
ARGS = {
    code: getattr(abi, f"{_SHARED_ARGS.get(name, name).title().replace('_', '')}Args")
    for code, name in OP_NAMES.items()
}
