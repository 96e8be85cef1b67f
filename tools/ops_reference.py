"""Writes docs/ops.md from the ops' declarations."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from rocke.ir import CORE_OPS, OpDef

PAGE = Path(__file__).resolve().parents[1] / "docs" / "ops.md"

_HEAD = """\
# The portable ops

`python tools/ops_reference.py` writes this page from their declarations. A capital letter is a type
variable. Pure ops are merged, an op that reads is dropped if it is unused, and one that writes
stays. Each target adds its own, in `target.ops`.

| Op | Takes | Gives | Where | Attributes | Effect | Meaning |
|---|---|---|---|---|---|---|
"""


def _listed(items: Mapping[str, str | tuple[str, ...]]) -> str:
    kinds = (kind if isinstance(kind, str) else "/".join(kind) for kind in items.values())
    return ", ".join(f"`{name}: {kind}`" for name, kind in zip(items, kinds, strict=True))


def _row(op: OpDef) -> str:
    spelling = re.search(r"@(llvm\.\w+)", op.llvm or "") or re.search(
        r"(?<![$\w])(\w+) ", op.llvm or ""
    )
    meaning = op.doc or (f"LLVM's `{spelling[1]}`." if spelling else "")
    gives = ", ".join(f"`{pattern}`" for pattern in op.results.values())
    cells = _listed(op.operands), gives, _listed(op.where), _listed(op.attributes), op.effect
    return f"| `{op.name}` | {' | '.join(cells)} | {meaning} |\n"


def page() -> str:
    return _HEAD + "".join(map(_row, CORE_OPS.values()))


if __name__ == "__main__":
    PAGE.write_text(page())
