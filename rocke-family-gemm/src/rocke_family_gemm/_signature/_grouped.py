"""The signature of a grouped product: each group's rows of A[total, K], times its own B[K, N].

It is GEMM's, for one product of `total` rows with a stack of B. At the end, `batch` and `M` become
those of a batch that takes about as long, so that what suits a GEMM can be said of these.
"""

from __future__ import annotations

from typing import Any

import attrs

from rocke import ArgumentError
from rocke.expr import Expr, Term, ceil_div, field, maximum, minimum
from rocke.family import Binding, DType, In, Int, Size, Word, broadcast_to
from rocke.plugin import Fact, Tensor
from rocke_family_gemm._inputs import BEFORE_ACTIVATION
from rocke_family_gemm._signature._binding import result_form
from rocke_family_gemm._signature._dense import IN_PLACE, GemmRequest
from rocke_family_gemm._signature._fused import Fused, bind_fused
from rocke_family_gemm._signature._matrices import Matrix, Result, order_of

LAYOUTS = ("RCR", "RRR")

PER_GROUP = ("bias", "scale_b")
"""The inputs that go with B, and so usually have an axis for the groups."""

FILLED = minimum(field("groups"), field("total"))
"""The most groups that can have rows."""


class _GroupSizes(In):
    """`group_sizes`, whose stride is named as the others are. Kernels read it by 32-bit words."""

    is_vectorised = False

    @property
    def alignment(self) -> Term:
        return 4

    def stride(self, axis: str) -> Expr:
        return field("inc_group_sizes")


class GroupedGemmRequest(
    GemmRequest, positional="total N K groups dtype", arguments="a b group_sizes out"
):
    """Products of dense matrices. How many rows each group has is known only on the device."""

    # Kernels add up the rows in 32 bits, and each work tile searches the groups.
    total = Size(at_most=2**30 - 1, help="Rows of A and C, in all the groups")
    groups = Size(at_most=2**16, help="How many B there are")
    sizes_dtype = DType(("int32", "int64"), help="Of group_sizes")
    layout = Word(LAYOUTS, option=False, help="RCR, or RRR for a row-major B")
    zero_ungrouped = Int(0, at_least=0, at_most=1, hidden=True)
    M: Any = total
    batch: Any = 1

    a = Matrix(1, dtype=GemmRequest.dtype, is_placed=False)
    b = Matrix(groups, dtype=GemmRequest.dtype_b, is_placed=False)
    # Rows of `out` that are in no group keep what they hold.
    c = Result(
        1,
        dtype=GemmRequest.out_dtype,
        is_placed=False,
        keyword="out",
        in_place=IN_PLACE,
        partial=True,
    )
    group_sizes = _GroupSizes("groups", dtype=sizes_dtype)
    bias, scale_b = (Fused(name, stacked=True) for name in PER_GROUP)

    like_a_batch = Fact("batch", groups), Fact("M", ceil_div(total, maximum(FILLED, 1)))

    @classmethod
    def arrange(cls, call: Binding) -> None:
        a, b = call.array("a"), call.array("b")
        problem = "cannot multiply shapes {} and {} by groups: {}"
        if (len(a.shape), len(b.shape)) != (2, 3):
            why = "a is [total, K], and b is [groups, K, N]"
            raise ArgumentError(problem.format(a.shape, b.shape, why))
        if a.shape[1] != b.shape[1]:
            why = f"K is {a.shape[1]} in a, but {b.shape[1]} in b"
            raise ArgumentError(problem.format(a.shape, b.shape, why))
        total, (groups, _, columns) = a.shape[0], b.shape
        call.sizes |= {"total": total, "groups": groups}
        call.tensors |= {"a": a, "b": b}
        layout = call.planned.layout if call.planned else f"R{order_of(b, 'C')}R"
        call.fields |= {"layout": layout, "zero_ungrouped": int("c" not in call.given)}
        shape, dtype = result_form(call, a, b, (total, columns))
        call.result("c", shape, dtype)

        def spread(name: str, array: Tensor) -> Tensor:
            width = columns if name in BEFORE_ACTIVATION else shape[1]
            return broadcast_to(name, array, (groups, total, width))

        for name in call.given.keys() & PER_GROUP:
            call.given[name] = _with_rows(name, call.given[name], groups, columns)
        for name in bind_fused(call, broadcast_to("a", a, (groups, *a.shape)), b, spread):
            call.tensors[name] = _unrepeated(call.tensors[name])
        call.transposed = {"b"} if layout[1] == "C" else set()
        call.fallbacks.insert(0, cls.declared.tensors.keys() - {"b"})

    def as_batch(self, rows: int, batch: int) -> GemmRequest:
        """The dense request for so many products of so many rows, with everything else the same."""
        own, known = attrs.asdict(self, recurse=False), attrs.fields_dict(GemmRequest)
        shared = {name: own[name] for name in own.keys() & known.keys() - {"_placement"}}
        return GemmRequest(M=rows, batch=batch, **shared)


def _with_rows(name: str, value: object, groups: int, width: int) -> object:
    """Gives a per-group input, [groups, columns], the axis of rows that it needs to broadcast."""
    if not isinstance(value, Tensor):
        return value
    if name == "scale_b" and value.shape == (groups,):
        if groups == width > 1:
            raise ArgumentError(
                f"scale_b has the shape {value.shape}, and b has as many groups as columns; pass "
                f"({groups}, 1) for one in each group, or (1, {width}) for one in each column"
            )
        return value.view((groups, 1, 1), (*value.strides, 0, 0))
    if len(value.shape) != 2:
        return value
    (count, columns), (outer, inner) = value.shape, value.strides
    if count not in (1, groups):
        raise ArgumentError(
            f"{name} has the shape {value.shape}; pass a row for each of {groups} groups"
        )
    return value.view((count, 1, columns), (outer, 0, inner))


def _unrepeated(stack: Tensor) -> Tensor:
    """One matrix, if all the groups share it. So it compares with C, and a copy of it is small."""
    groups, *others = stack.shape
    return stack if stack.strides[0] else stack.view((min(groups, 1), *others), stack.strides)
