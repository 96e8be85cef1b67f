"""The request of a pointwise formula, and how a call's operands come to its axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from rocke import ArgumentError
from rocke.expr import Condition, Facts, Term, field, gcd, maximum, minimum, where
from rocke.family import (
    ALIGNMENT,
    Binding,
    Constant,
    Declaration,
    DType,
    In,
    Int,
    Out,
    Signature,
    Size,
    Text,
    Word,
    broadcast_shapes,
    broadcast_to,
)
from rocke.formula import steps_of, trace
from rocke.plugin import Array, Fact, Placeholder
from rocke_family_elementwise._pointwise._axes import AXES, OUTER, axes_of, coalesced, viewed
from rocke_family_elementwise._pointwise._types import (
    DIALECT,
    DTYPES,
    NUMBER_TYPES,
    NUMBERS,
    TENSORS,
    category,
    result_type,
    working_type,
)

REPEATS = {"none": (), "rows": ("rows",), "col": ("col",), "both": ("rows", "col")}
"""For each word of `x0_repeats` and the like, the axes along which that operand has one element."""


class _OverAllAxes(In):
    """By default it is dense, with a stride of 0 where it has one element, as a call states it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(" ".join(AXES), ragged=True, **options)

    @property
    def itemsize(self) -> Term:
        """A fact, since every rule for each of its axes would otherwise list all the types."""
        return field(f"{self.name}_itemsize")

    def steps(self) -> Iterator[Declaration]:
        yield Fact(f"{self.name}_itemsize", super().itemsize)
        yield from super().steps()

    def own_size(self, axis: str) -> Any:
        return self.size(axis)

    def dense_stride(self, axis: str, order: Sequence[str] = ()) -> Term:
        inner = map(self.own_size, AXES[AXES.index(axis) + 1 :])
        return where(self.own_size(axis) <= 1, 0, math.prod(inner))


class Result(_OverAllAxes, Out):
    """The output."""


class Operand(_OverAllAxes):
    """An input, which may be broadcast along the axes of a tile."""

    def own_size(self, axis: str) -> Any:
        word, size = field(f"{self.name}_repeats"), self.size(axis)
        return size if axis in OUTER else where((word == axis) | (word == "both"), 1, size)

    def sample(self, facts: Facts, random: Any) -> Array:
        return super().sample(
            {**facts, **dict.fromkeys(REPEATS[str(facts[f"{self.name}_repeats"])], 1)}, random
        )


def _rank() -> Term:
    """How many axes there are from the first that has other than one element, and at least 1."""
    rank: Term = 1
    for number, axis in enumerate(AXES[-2::-1]):
        rank = where(field(axis) != 1, number + 2, rank)
    return rank


def _aligned(x: In) -> Term:
    """The elements at multiples of which its rows start, or 0 if they are all fully aligned."""
    size: Any = x.itemsize
    elements = gcd(x.alignment // size, *map(x.stride, AXES[:-1]))
    return where((x.stride("col") != 1) | (elements * size == ALIGNMENT), 0, elements)


def _tiling_facts(out: In, *operands: In) -> tuple[Fact, ...]:
    """What the candidate reads, of the tensors that step along `col`. An absent one does not."""
    steps = [(x.stride("col") != 0) & x.is_given for x in operands]
    pairs = list(zip(steps, operands, strict=True))
    sizes = [where(has, x.itemsize, out.itemsize) for has, x in pairs]
    turned = (has & (x.stride("col") != 1) & (x.stride("rows") == 1) for has, x in pairs)
    return (
        Fact("least_itemsize", minimum(out.itemsize, *sizes)),
        Fact("most_itemsize", maximum(out.itemsize, *sizes)),
        Fact(
            "row_alignment", gcd(_aligned(out), *(where(has, _aligned(x), 0) for has, x in pairs))
        ),
        Fact("is_transposed", functools.reduce(operator.or_, turned)),
    )


class PointwiseRequest(Signature):
    """A formula of the elements of up to four tensors, and of up to four numbers."""

    formula = Text("x0", help="In the tensors x0 to x3 and the numbers n0 to n3")
    numbers = Text("", help="The kinds of n0 to n3, as in float,int,bool")
    integers = tuple(Int(0, help="An integer, or a double's bits").named(x) for x in NUMBERS)
    outer = tuple(Size(1).named(axis) for axis in OUTER)
    rows = Size(1)
    col = Size(at_most=2**40)
    rank = Constant(_rank(), at_most=len(AXES), hidden=True)
    has_axes = Condition(rank >= _rank(), "a rank of {rank} leaves out an axis")
    repeats = tuple(
        Word(tuple(REPEATS), option=False, help="Where it is broadcast").named(f"{x}_repeats")
        for x in TENSORS
    )
    dtype = DType(DTYPES, help="Of x0")
    out_dtype = DType(DTYPES, dtype, option=True, help="Of the result")
    x0 = Operand(dtype=dtype)
    x1 = Operand(dtypes=DTYPES, optional=True)
    x2 = Operand(dtypes=DTYPES, optional=True)
    x3 = Operand(dtypes=DTYPES, optional=True)
    out = Result(dtype=out_dtype, in_place=TENSORS, whole=True)
    tiling = _tiling_facts(out, x0, x1, x2, x3)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> None:
        types = {"x0": fields["dtype"], **cls.declared.inputs.parse(fields["inputs"])}
        fields["formula"], numbers = _spelt(fields["formula"], (*types,), fields["numbers"])
        tensors = tuple((dtype, True) for dtype in types.values())
        result = fields["out_dtype"] or result_type(fields["formula"], tensors, numbers)
        working_type(fields["formula"], (*types.values(),), numbers, result)
        fields["numbers"] = numbers or None
        fields["out_dtype"] = fields["out_dtype"] or (None if result == types["x0"] else result)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        operands = {x: call.array(x) for x in TENSORS if x in call.given or x == "x0"}
        if (shape := broadcast_shapes(*(x.shape for x in operands.values()))) is None:
            shapes = " and ".join(f"{name} {x.shape}" for name, x in operands.items())
            raise ArgumentError(f"the shapes of {shapes} do not broadcast together")
        if len(shape) > len(AXES):
            raise ArgumentError(f"the result has {len(shape)} axes > {len(AXES)}; merge some")
        fields = call.fields
        formula, numbers = _spelt(fields.get("formula", "x0"), (*operands,), fields.get("numbers"))
        own = result_type(
            formula, (*((x.dtype, bool(x.shape)) for x in operands.values()),), numbers
        )
        is_stated = bool(fields.get("out_dtype"))
        out = call.result("out", shape, fields.get("out_dtype") or own)
        if not is_stated and category(out.dtype) < category(own):
            raise ArgumentError(f"the result is {own}, which out, of {out.dtype}, cannot hold")
        fields["formula"] = formula

        tensors = [out, *(broadcast_to(name, x, shape) for name, x in operands.items())]
        # A plan for several axes is tiled for just those, and a placeholder is never walked.
        is_fixed = call.planned and call.planned.rank > 1
        axes = axes_of(tensors) if is_fixed or isinstance(out, Placeholder) else coalesced(tensors)
        call.tensors |= zip(("out", *operands), viewed(tensors, axes), strict=True)
        call.sizes |= zip(AXES, call.tensors["out"].shape, strict=True)
        for name in () if isinstance(out, Placeholder) else operands:
            last = zip(
                AXES[-2:],
                call.tensors[name].shape[-2:],
                call.tensors[name].strides[-2:],
                strict=True,
            )
            along = tuple(axis for axis, size, stride in last if size > 1 and stride == 0)
            fields[f"{name}_repeats"] = next(x for x in REPEATS if REPEATS[x] == along)


def _spelt(formula: Any, tensors: tuple[str, ...], numbers: Any) -> tuple[str, str]:
    """The formula and the kinds of its numbers, each in its one spelling."""
    if not isinstance(numbers, str | None):
        raise ArgumentError(f"numbers is {numbers!r:.40}; pass text, as in float,int")
    if not isinstance(formula, str):
        arguments = (*tensors, *NUMBERS[: len(_kinds(numbers))])
        formula = trace(DIALECT, formula, arguments, ", ".join(arguments))
    return _checked(formula, tensors, numbers)


def _kinds(numbers: str | None) -> list[str]:
    kinds = (numbers or "").replace(",", " ").split()
    if len(kinds) > len(NUMBERS) or not set(kinds) <= NUMBER_TYPES.keys():
        raise ArgumentError(f"numbers is {numbers!r:.40}; list up to 4 of float, int and bool")
    return kinds


@functools.lru_cache(maxsize=1024)
def _checked(formula: str, tensors: tuple[str, ...], numbers: str | None) -> tuple[str, str]:
    formula, kinds = trace(DIALECT, formula, (), ""), _kinds(numbers)
    absent = set(DIALECT.arguments) - {*tensors, *NUMBERS[: len(kinds)]}
    for name in (step[0] for step in steps_of(DIALECT, formula) if step[0] in absent):
        raise ArgumentError(f"the formula reads {name}, but there is no such operand")
    return formula, ",".join(kinds)
