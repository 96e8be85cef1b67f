"""The workspace: a few numbers for each query, which the kernel for dq leaves for the others.

Each head has a line for each *part*, with all the sequences one after another:

    lse2       lse in base 2
    delta      the mean of the row's dP
    row_max    what is first taken off its scores; `NO_ROW_MAX` unless the row is renormalised
"""

from __future__ import annotations

from rocke.ir import f32, i64
from rocke.lang import Value
from rocke.tile import MappedView, TensorView
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._workspace import PARTS, RUN, STATISTICS


def _start(sequence: Sequence) -> Value:
    parameters = sequence.parameters
    if "cu_seqlens_q" in parameters:
        return sequence.first_query.to(i64) * RUN
    return sequence.batch.to(i64) * (parameters.size("q", "q") + (RUN - 1) & -RUN)


def view(sequence: Sequence, head: Value) -> TensorView:
    """A head's statistics, over the parts and the sequence's queries with their padding."""
    parameters = sequence.parameters
    line, count = parameters.fact("line", i64), len(PARTS)
    start = head.to(i64) * count * line + _start(sequence)
    base = parameters.pointer("workspace") + start * f32.bytes
    extents: dict[str, Value | int] = {"part": count, "q": sequence.queries + (RUN - 1) & -RUN}
    return TensorView(base, f32, extents, {"part": line, "q": 1}, "q", RUN, near=True)


def part(sequence: Sequence, head: Value, name: str) -> TensorView:
    return view(sequence, head).select(part=PARTS.index(name))


def mapped(sequence: Sequence, head: Value, query: Value) -> MappedView:
    """A head's statistics for TMA, in bytes from that query on. They go past the sequence's end."""
    first = (_start(sequence) + query.to(i64)) * f32.bytes
    return MappedView(
        sequence.parameters.map(STATISTICS), {"q": first, "part": 0, "h": head}, unit=f32.bytes
    )
