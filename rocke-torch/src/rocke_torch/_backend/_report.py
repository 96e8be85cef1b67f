"""What the backend did with each operation that it looked at."""

from __future__ import annotations

import re

from attrs import frozen
from torch.fx import Node


@frozen(kw_only=True)
class Decision:
    """About one matrix product or attention of a compiled graph.

    Attributes:
        direction: "forward" or "backward".
        operations: PyTorch's op, and those after it that run in the same kernel.
        is_replaced: rocKE runs it.
        reason: Why it is left to PyTorch; or, if it is replaced, why the next op is not fused.
        source: The file and line that it comes from, where torch knows them.
    """

    direction: str
    operations: tuple[str, ...]
    is_replaced: bool
    reason: str | None
    source: str

    def __str__(self) -> str:
        runner = "rocKE" if self.is_replaced else "PyTorch"
        what = f"{self.direction} {' + '.join(self.operations)}"
        return f"{self.source}: {runner} runs {what}" + f"; {self.reason}" * bool(self.reason)


def source_of(node: Node) -> str:
    """The innermost line that is the user's, or else torch's."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/nn/" not in frame[0]] or frames
    return ":".join(own[-1]) if own else "<unknown>"
