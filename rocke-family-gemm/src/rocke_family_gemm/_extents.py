"""Where the arrays of a product lie, for the C runtime to check that none overlaps C."""

from __future__ import annotations

from rocke.expr import Expr, Term, ceil_div, field, where
from rocke.plugin import Axis, Extent
from rocke_family_gemm._inputs import KINDS, NUMBER, OF_SUMS, POWERS, SCALES, Kind
from rocke_family_gemm._problem import IS_GATED, element_bytes

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, POWERS: 1}
_BY_ROWS = field("order_c") == "R"


def extents(rows: Expr, stacked: Term, results: Term) -> dict[str, Extent]:
    """Of `results` matrices of A and of C, with so many rows, and `stacked` ones of the others."""

    def operand(x: str, count: Term) -> list[Axis]:
        names = ("outer_", "ld"), ("inner_", "inc")
        matrix = (Axis(field(size + x), field(stride + x)) for size, stride in names)
        return [Axis(count, field(f"batch_stride_{x}")), *matrix]

    return {
        "a": Extent(itemsize=element_bytes("a"), axes=operand("a", results)),
        "b": Extent(itemsize=element_bytes("b"), axes=operand("b", stacked)),
        "c": Extent(
            itemsize=element_bytes("c"),
            axes=operand("c", results),
            is_written=True,
            # A thread reads an element of these before it writes that of C.
            in_place=tuple(name for name in KINDS if name not in SCALES),
        ),
        **{name: _input(name, rows, stacked) for name in KINDS},
    }


def _input(name: str, rows: Expr, stacked: Term) -> Extent:
    """Its axes go with C's, but for a scale in blocks, whose last one is along K."""
    width = field("N") if name in OF_SUMS else where(IS_GATED, field("N") // 2, field("N"))
    lengths = {"m": rows, "n": width}
    lead, step = field(f"ld_{name}"), field(f"inc_{name}")

    def form(kind: Kind) -> tuple[Term, ...]:
        """The bytes in an element, and the size and the stride of the outer and the inner axis."""
        if kind.block:
            outer = kind.blocks_along(lengths[SCALES[name]])
            inner = ceil_div(field("K"), kind.block[1])
            return _BYTES[kind.dtype], outer, lead, inner, step
        parts: list[Term] = [_BYTES[kind.dtype]]
        for by_rows, by_columns, stride in ("m", "n", lead), ("n", "m", step):
            parts.append(where(_BY_ROWS, lengths[by_rows], lengths[by_columns]))
            along = (step if axis == kind.axes else 0 for axis in (by_rows, by_columns))
            parts.append(stride if kind.axes == "mn" else where(_BY_ROWS, *along))
        return tuple(parts)

    (_, default), *others = (each for each in KINDS[name].items() if each[0] != NUMBER)
    parts = form(default)
    for word, kind in others:
        is_kind = field(f"inputs.{name}") == word
        parts = tuple(where(is_kind, *pair) for pair in zip(form(kind), parts, strict=True))
    itemsize, outer, outer_stride, inner, inner_stride = parts
    batch = Axis(stacked, field(f"batch_stride_{name}"))
    axes = batch, Axis(outer, outer_stride), Axis(inner, inner_stride)
    return Extent(itemsize=itemsize, axes=axes)


EXTENTS = extents(field("M"), field("batch"), field("batch"))
GROUPED_EXTENTS = {
    **extents(field("total"), field("groups"), 1),
    "group_sizes": Extent(
        itemsize=where(field("sizes_dtype") == "int64", 8, 4),
        axes=(Axis(field("groups"), field("inc_group_sizes")),),
    ),
}
