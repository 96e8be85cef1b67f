"""The workspace: a few numbers for each query, which the kernel for dq leaves for the others.

Each head has a line for each *part*, with all the sequences one after another:

    level    lse, as `Terms.weight` takes it
    delta    the mean of the row's pulls
    peak     what is first taken off its scores; `NO_PEAK` unless the row is renormalised
"""

from __future__ import annotations

from rocke.expr import Expr, ceil_div, field, maximum
from rocke.ir import f32, i64
from rocke.lang import Value
from rocke.plugin import TensorMap
from rocke.target import TensorCopyAtom
from rocke.tile import Mapped, TensorView
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._workspace import PARTS, RUN, STATISTICS

MAX_LINE = 2**26
"""A tiled kernel reaches a head's lines with 32-bit offsets."""


def line_length(spec: AttentionSpec) -> Expr:
    """The kernels' argument `line`. It is never 0, since a map needs an array with extents."""
    rows = field("q_size_q")
    runs = rows if "cu_seqlens_q" in spec.dtypes else ceil_div(rows, RUN) * field("batch")
    return maximum(runs, 1) * RUN


def workspace_bytes(spec: AttentionSpec) -> Expr:
    return line_length(spec) * field("nhead_q") * len(PARTS) * f32.bytes


def _start(sequence: Sequence) -> Value:
    parameters = sequence.parameters
    if "cu_seqlens_q" in parameters:
        return sequence.first_query.to(i64) * RUN
    return sequence.batch.to(i64) * (parameters.size("q", "q") + (RUN - 1) & -RUN)


def view(sequence: Sequence, head: Value) -> TensorView:
    """Over the parts, and the sequence's queries with the padding after them."""
    parameters = sequence.parameters
    line, count = parameters.fact("line", i64), len(PARTS)
    start = head.to(i64) * count * line + _start(sequence)
    base = parameters.pointer("workspace") + start * f32.bytes
    extents: dict[str, Value | int] = {"part": count, "q": sequence.queries + (RUN - 1) & -RUN}
    return TensorView(base, f32, extents, {"part": line, "q": 1}, "q", RUN, near=True)


def part(sequence: Sequence, head: Value, name: str) -> TensorView:
    return view(sequence, head).select(part=PARTS.index(name))


def tensor_map(spec: AttentionSpec, engine: TensorCopyAtom) -> TensorMap:
    """The workspace is bytes. A box has more rows than there are parts, and those are zeros."""
    line, count = line_length(spec) * f32.bytes, len(PARTS)
    return TensorMap(
        array="workspace",
        extents=(line, count, field("nhead_q")),
        strides=(line, line * count),
        box=(engine.row_bytes, engine.period // engine.row_bytes, 1),
    )


def mapped(sequence: Sequence, head: Value, query: Value) -> Mapped:
    """From that query on, in bytes. It goes on past the sequence's end."""
    first = (_start(sequence) + query.to(i64)) * f32.bytes
    return Mapped(sequence.parameters.map(STATISTICS), {"q": first, "part": 0, "h": head})
