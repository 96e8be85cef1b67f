"""The tensors A, B and C: stacks of matrices, whose places are stated as BLAS states them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rocke.expr import Condition, Expr, Term, field, maximum, where
from rocke.family import ALIGNMENT, Declaration, In, Out, Size, is_distinct, is_one_of
from rocke.plugin import Axis, Fact, Tensor
from rocke_family_gemm._inputs import GATED

LAYOUTS = tuple(a + b + c for a in "RC" for b in "RC" for c in "RC")
VECTOR_BYTES = ALIGNMENT
MAX_SIZE = 2**62 - 1

_AXES = {"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n")}
OPERANDS = tuple(_AXES)

IS_GATED = field("activation") == GATED


def axes(operand: str, layout: str) -> tuple[str, str]:
    """An operand's outer axis, and then the one along which its elements are neighbours."""
    rows, columns = _AXES[operand]
    return (rows, columns) if layout[OPERANDS.index(operand)] == "R" else (columns, rows)


def element_bytes(operand: str) -> Expr:
    return field("bytes_c" if operand == "c" else "bytes_ab")


class Stack(In):
    """Matrices along any number of batch axes, which the signature's `arrange` binds."""

    is_vectorised = False
    sized_axes = ()

    def __init__(self, **options: Any) -> None:
        super().__init__("*batch rows columns", **options)

    @property
    def alignment(self) -> Term:
        return field(f"align_{self.name}")


class Matrix(Stack):
    """An operand: `count` matrices. With `is_placed`, its strides are fields of a request."""

    def __init__(self, count: Term, *, is_placed: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self._count, self._is_placed = count, is_placed

    @property
    def itemsize(self) -> Term:
        return element_bytes(self.name)

    def _field(self, name: str, default: Term, help: str, least: int = -MAX_SIZE - 1) -> Size:
        limits = {"at_least": least, "at_most": MAX_SIZE, "hidden": not self._is_placed}
        return Size(default, help=help.format(self.name.upper()), **limits).named(name + self.name)

    def steps(self) -> Iterator[Declaration]:
        x = self.name
        by_rows = is_one_of(field("layout"), (y for y in LAYOUTS if y[OPERANDS.index(x)] == "R"))
        rows, columns = (field("depth" if axis == "k" else axis.upper()) for axis in _AXES[x])
        columns = where(IS_GATED, columns // 2, columns) if x == "c" else columns
        yield Fact(f"order_{x}", where(by_rows, "R", "C"))
        yield Fact(f"outer_{x}", where(field(f"order_{x}") == "R", rows, columns))
        yield Fact(f"inner_{x}", where(field(f"order_{x}") == "R", columns, rows))

        outer, inner = field(f"outer_{x}"), field(f"inner_{x}")
        yield (step := self._field("inc", 1, "From one element of a row of {} to the next"))
        row = inner * maximum(step, 0 - step)
        yield (lead := self._field("ld", row, "From one row of {} to the next (or one column)"))
        whole = maximum(outer * maximum(lead, 0 - lead), row)
        yield (gap := self._field("batch_stride_", whole, "From one {} to the next; 0 shares it"))
        # The stride of an axis with one element means nothing, and must not spoil an alignment.
        yield Fact(gap.name, where(maximum(self._count, 1) > 1, gap, 0))
        yield Fact(lead.name, where(outer > 1, lead, 0))
        yield Fact(step.name, where(inner > 1, step, 1))

        yield (align := self._field("align_", ALIGNMENT, "Bytes that divide the address of {}", 1))
        reason = f"align_{x} is {{align_{x}}}; use a multiple of {{{element_bytes(x).operands[0]}}}"
        yield Condition(align % self.itemsize == 0, reason)
        if self.is_output:
            distinct = is_distinct([maximum(self._count, 0), outer, inner], [gap, lead, step])
            yield Condition(distinct, "C overlaps itself; raise ldc, incc or batch_stride_c")

    def extent(self) -> Sequence[Axis]:
        names = ("outer_", "ld"), ("inner_", "inc")
        own = (Axis(field(size + self.name), field(stride + self.name)) for size, stride in names)
        return [Axis(self._count, field(f"batch_stride_{self.name}")), *own]

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        if array.size:
            x, (batch, *strides) = self.name, (n // array.itemsize for n in array.strides)
            is_by_rows = fields["layout"][OPERANDS.index(x)] == "R"
            fields[f"ld{x}"], fields[f"inc{x}"] = strides if is_by_rows else strides[::-1]
            fields[f"batch_stride_{x}"] = batch
            fields[f"align_{x}"] = math.gcd(array.address, ALIGNMENT)


class Result(Matrix, Out):
    """The operand C."""


def order_of(array: Tensor, default: str) -> str:
    """Whether its last two axes lie by rows, R, or by columns, C."""
    if array.shape[-2] <= 1 or array.shape[-1] <= 1:
        return default
    rows, columns = map(abs, array.strides[-2:])
    return "R" if not rows or 0 < columns <= rows else "C"
