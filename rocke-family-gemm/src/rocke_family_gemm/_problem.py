"""A request's fields and the facts that follow from them, as data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from rocke.expr import Condition, Expr, field, maximum, minimum, where
from rocke.plugin import Fact, Input, Problem
from rocke_family_gemm._formats import HALVES, type_steps
from rocke_family_gemm._inputs import ACTIVATIONS, GATED, KINDS, placement_steps

LAYOUTS = tuple(a + b + c for a in "RC" for b in "RC" for c in "RC")
VECTOR_BYTES = 16

_AXES = {"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n")}
OPERANDS = tuple(_AXES)

_MOST = 2**62 - 1

IS_GATED = field("activation") == GATED

MOST_INT8_TERMS = (2**31 - 1) // 128**2
WOULD_WRAP = (
    f"K is {{K}} > {MOST_INT8_TERMS}, so int8's sums could wrap before they become floats; "
    "multiply parts of K, or use scales for blocks of 128"
)
_MAY_WRAP = (field("dtype") == "int8") & (field("K") > MOST_INT8_TERMS)
_MAY_WRAP &= (field("out_dtype") != "int32") & (field("block_k") == 0)


def axes(operand: str, layout: str) -> tuple[str, str]:
    """An operand's outer axis, and then the one along which its elements are neighbours."""
    rows, columns = _AXES[operand]
    return (rows, columns) if layout[OPERANDS.index(operand)] == "R" else (columns, rows)


def element_bytes(operand: str) -> Expr:
    return field("bytes_c" if operand == "c" else "bytes_ab")


def _size(stride: Expr) -> Expr:
    return maximum(stride, 0 - stride)


def _placement(x: str) -> Iterator[Input | Fact | Condition]:
    by_rows = (field("layout") == layout for layout in LAYOUTS if layout[OPERANDS.index(x)] == "R")
    yield Fact(f"order_{x}", where(functools.reduce(operator.or_, by_rows), "R", "C"))
    rows, columns = (field("depth" if axis == "k" else axis.upper()) for axis in _AXES[x])
    columns = where(IS_GATED, columns // 2, columns) if x == "c" else columns
    yield Fact(f"outer_{x}", where(field(f"order_{x}") == "R", rows, columns))
    yield Fact(f"inner_{x}", where(field(f"order_{x}") == "R", columns, rows))

    outer, inner, lead, step = (field(name + x) for name in ("outer_", "inner_", "ld", "inc"))
    stride = functools.partial(Input, least=-_MOST - 1, most=_MOST)
    yield stride(f"inc{x}", default=1)
    yield stride(f"ld{x}", default=inner * _size(step))
    yield stride(f"batch_stride_{x}", default=maximum(outer * _size(lead), inner * _size(step)))
    # The stride of an axis with one element means nothing, and must not spoil an alignment.
    yield Fact(f"batch_stride_{x}", where(field("batch") > 1, field(f"batch_stride_{x}"), 0))
    yield Fact(f"ld{x}", where(outer > 1, lead, 0))
    yield Fact(f"inc{x}", where(inner > 1, step, 1))

    yield Input(f"align_{x}", default=VECTOR_BYTES, least=1, most=_MOST)
    is_whole = field(f"align_{x}") % element_bytes(x) == 0
    yield Condition(is_whole, f"align_{x} is {{align_{x}}}; use a multiple of an element's size")


def _c_is_distinct() -> Expr:
    """Each axis steps past all that the others with no larger strides reach."""
    names = {"batch": "batch_stride_c", "outer_c": "ldc", "inner_c": "incc"}
    spans = {extent: (field(extent), _size(field(stride))) for extent, stride in names.items()}
    clear = []
    for name, (extent, stride) in spans.items():
        others = (span for other, span in spans.items() if other != name)
        first, second = (where(step <= stride, step * (count - 1), 0) for count, step in others)
        clear.append((extent == 1) | (stride > first + second))
    return (minimum(*map(field, names)) == 0) | functools.reduce(operator.and_, clear)


PROBLEM = Problem(
    [
        *(Input(size, least=0, most=_MOST) for size in "MNK"),
        Input("batch", default=1, least=0, most=_MOST),
        Input("layout", str, "RCR", words=LAYOUTS),
        Input("inputs", str, "", items={name: tuple(kinds) for name, kinds in KINDS.items()}),
        Input("activation", str, "", words=("", *ACTIVATIONS)),
        Input("epilogue", str, ""),
        *type_steps(),
        Condition(~IS_GATED | (field("N") % 2 == 0), f"N is {{N}}; {GATED} needs an even one"),
        *(step for operand in OPERANDS for step in _placement(operand)),
        Condition(_c_is_distinct(), "C overlaps itself; raise ldc, incc or batch_stride_c"),
        *placement_steps(),
        Condition(~_MAY_WRAP, WOULD_WRAP),
    ],
    alignments={array: field(f"align_{array}") for array in (*OPERANDS, *KINDS)},
)

SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {
        "dtype": HALVES,
        "M": (1, 32, 64, 256, 1024, 8192),
        "N": (256, 1024, 4096, 8192),
        "K": (256, 1024, 2048, 4096, 16384),
    },
    # This kernel takes any sizes, alignment and batch.
    {"dtype": HALVES, "M": (33,), "N": (33,), "K": (33,), "batch": (2,)},
)
