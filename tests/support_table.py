"""The table in docs/models.md, from the policies. `make format` writes it, and a test checks it."""

import re
from collections import defaultdict
from pathlib import Path

from zoo.policies import DecoderPolicy
from zoo.policies.registry import block_policies, built_in_policies

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- generated -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def parts_of(policy):
    weights = policy.weights
    found = {
        "RoPE": policy.stack.rotary,
        "learned positions": policy.stack.positions,
        "window": policy.window is not DecoderPolicy.window,
        "head norms": weights.head_norms,
        "gated MLP": not isinstance(weights.mlp_in, str),
        "experts": weights.experts,
    }
    return ", ".join(name for name, is_there in found.items() if is_there)


def table():
    types = defaultdict(list)
    for name, policy in built_in_policies().items():
        types[policy].append(name)
    rows = [(names, policy.container.__name__, parts_of(policy), policy) for policy, names in types.items()]
    for policy in set(block_policies().values()):
        if names := [name for name in getattr(policy, "model_types", ()) if name not in built_in_policies()]:
            rows.append((list(names), "Block by block", "", policy))
    lines = ["| `model_type` | Container | Parts | Notes |", "|---|---|---|---|"]
    for names, container, parts, policy in sorted(rows, key=lambda row: (row[1] == "Block by block", row[0])):
        notes = (policy.__doc__ or "").partition("\n")[0]
        lines.append(f"| {', '.join(f'`{name}`' for name in names)} | {container} | {parts} | {notes} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
