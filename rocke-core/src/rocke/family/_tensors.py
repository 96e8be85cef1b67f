"""The tensors of a signature: their axes and types, and where they lie in memory.

Each declaration gives its own steps of the problem, its extent for C, and the fields that an array
states. A family whose callers name those otherwise overrides the three in a subclass.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from rocke._dtypes import POWERS_OF_TWO, dtype_name, numpy_dtype, scalar_type
from rocke._errors import PluginError
from rocke._trace._types import DType as DslType
from rocke._trace._types import Narrow
from rocke.expr import Expr, Facts, Term, ceil_div, evaluate, field, gcd, maximum, minimum, where
from rocke.family._scalars import DType, Field, Size, Step, read_dtype
from rocke.ir import i1
from rocke.plugin import Array, Axis, Fact, Input, Tensor

ALIGNMENT = 16
"""The bytes in the longest access, and so the most alignment that matters."""

Declaration = Field[Any] | Step


_AXIS = re.compile(r"(?P<size>\d{1,9})|(?P<name>[^\W\d]\w*)(?:/(?P<group>[1-9]\d{0,8}))?")


def _axis_names(axes: Sequence[re.Match[str]]) -> Iterator[str]:
    """As the problem calls their sizes. A number may repeat, as in a filter's `3 3`."""
    for at, axis in enumerate(axes):
        if size := axis["size"]:
            repeats = sum(earlier["size"] == size for earlier in axes[:at])
            yield f"size_{size}_{repeats + 1}" if repeats else f"size_{size}"
        else:
            yield f"{axis['name']}_by_{axis['group']}" if axis["group"] else axis["name"]


def _array_type(dtype: object) -> object:
    return dtype.array if isinstance(dtype, Narrow) else "bool" if dtype is i1 else dtype


def name_of(fact: Expr) -> str:
    """The name that a `field` reads."""
    return str(fact.operands[0])


def is_one_of(value: Expr, words: Iterable[str]) -> Expr:
    return functools.reduce(operator.or_, (value == word for word in words))


def itemsize_of(dtype: Expr, dtypes: Sequence[str]) -> Term:
    """The bytes in an element whose type is one of `dtypes`."""
    sizes = {name: scalar_type(name).bytes for name in dtypes}
    least, *others = sorted(set(sizes.values()))
    itemsize: Term = least
    for size in others:
        itemsize = where(is_one_of(dtype, (x for x in sizes if sizes[x] == size)), size, itemsize)
    return itemsize


def is_distinct(sizes: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """Whether each axis steps past all that the others with no larger strides reach."""
    steps = [maximum(stride, 0 - stride) for stride in strides]

    def is_clear(axis: int) -> Expr:
        others = (n for n in range(len(steps)) if n != axis)
        reach = sum(where(steps[n] <= steps[axis], steps[n] * (sizes[n] - 1), 0) for n in others)
        return (sizes[axis] == 1) | (steps[axis] > reach)

    clear = functools.reduce(operator.and_, map(is_clear, range(len(steps))))
    return (minimum(*sizes, 1) == 0) | clear


class In:
    """A tensor that kernels read.

    Args:
        axes: Their names, as in `"*rows col"`. Axes of one name have one size, which is a field
            of the request. A first axis with a star stands for any number of axes, which kernels
            see as one. `...` is short for `*rows`. `k/128` has an element for each 128 of `k`,
            and one for the rest. A number is an axis of that size.
        dtypes: The types that it may have. The first is the default.
        dtype: Its one type, or an earlier field such as `x.dtype`. With a 4-bit type of
            `rocke.dsl`, the array holds bytes, and its last axis is half as long.
        optional: A call may leave it out. A request's `inputs` lists those that it has.
        broadcast: Its array may lack axes or have one element along them, as NumPy allows.
        vectors: With False it moves element by element, and no kernel is compiled for its strides
            or its alignment. That suits a few values for each row: a new count of rows then
            compiles nothing.
        ragged: Its rows often end inside a vector. Then only the grid's last tile along a row takes
            narrow accesses, rather than all of them, and the kernel's body is compiled twice.
        keyword: What a call names it, if not as kernels and C do.
        hidden: No call passes it. The signature's `arrange` may make it.
        random: Makes its test values from a generator and a shape. By default they are normal.
    """

    is_output = is_partial = is_whole = False
    is_written: Term = False
    in_place: tuple[str, ...] = ()
    is_vectorised = True
    """Kernels may move several of its elements at once."""
    number: type | None = None
    """The type of a plain number that the signature's `arrange` takes in its place."""

    def __init__(
        self,
        axes: str,
        *,
        dtypes: Sequence[object] = (),
        dtype: Field[Any] | DslType | str | None = None,
        optional: bool = False,
        broadcast: bool = False,
        ragged: bool = False,
        vectors: bool = True,
        keyword: str = "",
        hidden: bool = False,
        random: Callable[[np.random.Generator, tuple[int, ...]], Array] | None = None,
    ) -> None:
        self.spelling, names = axes, axes.replace("...", "*rows").split()
        self.is_starred = bool(names) and names[0].startswith("*")
        self.packed = dtype if isinstance(dtype, Narrow) and dtype.per_byte > 1 else None
        names[:1] = [name.removeprefix("*") for name in names[:1]]
        names[-1:] = [f"{name}/2" if self.packed else name for name in names[-1:]]
        found = list(filter(None, map(_AXIS.fullmatch, names)))
        self.axes = tuple(_axis_names(found))
        if len(set(self.axes)) < len(names) or (self.packed and not names):
            raise PluginError(
                f"the axes {axes!r} must be distinct names, numbers, or such as k/128, with spaces "
                "between them; give any other size, such as n+1, a name of its own; only the "
                "first has a *, and the last of a 4-bit type is a name"
            )
        named = dict(zip(self.axes, found, strict=True)).items()
        self.groups = {own: (x["name"], int(x["group"])) for own, x in named if x["group"]}
        """For an axis such as `k/128`, the axis that it follows and the divisor."""
        self.constants = {own: int(x["size"]) for own, x in named if x["size"]}
        dtype = dtype_name(_array_type(dtype)) if isinstance(dtype, DslType) else dtype
        if bool(dtypes) == (dtype is not None) or not isinstance(dtype, DType | str | None):
            raise PluginError(
                f"the tensor over {axes!r} needs its dtypes, or one dtype: a name, a DType field, "
                "or that of a tensor that is not optional"
            )
        given = dtype.words if isinstance(dtype, DType) else dtypes or [dtype]
        self.dtypes = tuple(dtype_name(_array_type(each)) for each in given)
        self.dtype: Any = self.dtypes[0] if isinstance(dtype, str) else dtype
        """The name of its type, as a field, an expression or text."""
        self.is_optional, self.is_broadcast, self.is_hidden = optional, broadcast, hidden
        self.is_vectorised &= vectors
        self.name, self.keyword, self._random, self.is_ragged = "", keyword, random, ragged

    def __class_getitem__(cls, given: Any) -> Any:
        """`In["m k", f16]` declares a parameter of a `@rocke.kernel`."""
        return Annotated[cls, given if isinstance(given, tuple) else (given,)]

    def named(self, name: str, taken: Mapping[str, object]) -> Iterator[tuple[str, Term]]:
        """Gives it its name, and declares the fields and facts that it is the first to need."""
        self.name, self.keyword = name, self.keyword or name
        self.is_vectorised &= bool(self.axes)
        default, new = 0 if self.is_optional else None, set(self.sized_axes) - taken.keys()
        for axis in sorted(filter(new.__contains__, self.axes), key=self.groups.__contains__):
            whole, group = self.groups.get(axis, ("", 1))
            if axis in self.constants:
                yield axis, self.constants[axis]
            elif whole in taken or whole in new:
                yield axis, ceil_div(field(whole), group)
            else:
                yield axis, Size(default, at_most=(2**30 - 1) // group)
                yield from [(whole, field(axis) * group)] * (group > 1)
                new.add(whole or axis)
        if self.dtype is None and self.is_optional:
            self.dtype = field(f"inputs.{name}")
        elif self.dtype is None:
            own = f"{name}_dtype" if "dtype" in taken else "dtype"
            self.dtype = DType(self.dtypes, help=f"Of {name}").named(own)
            yield own, self.dtype

    @property
    def sized_axes(self) -> Sequence[str]:
        """The axes whose sizes are fields of the same names."""
        return self.axes

    @property
    def kinds(self) -> Sequence[str]:
        """How `inputs` may list it: by its type, or by the field that gives the type."""
        return (self.dtype.name,) if isinstance(self.dtype, DType) else self.dtypes

    def read_kind(self, word: str) -> str:
        """The one of its `kinds` that a word in `inputs` means."""
        return read_dtype(f"{self.name}'s dtype", word, self.kinds)

    @property
    def is_given(self) -> Any:
        """Whether a problem has it: an expression if it is optional, and otherwise True."""
        return field(f"inputs.{self.name}") != "" if self.is_optional else True

    @property
    def itemsize(self) -> Term:
        return itemsize_of(self.dtype, self.dtypes)

    @property
    def alignment(self) -> Term:
        """The bytes that must divide its address."""
        if not self.is_vectorised:
            return self.itemsize
        return maximum(gcd(field(f"{self.name}_alignment"), ALIGNMENT), self.itemsize)

    def size(self, axis: str) -> Expr:
        return field(axis)

    def stride(self, axis: str) -> Expr:
        """The elements from one index along that axis to the next."""
        return field(f"{self.name}_stride_{axis}")

    def dense_stride(self, axis: str, order: Sequence[str] = ()) -> Term:
        """That stride, if the axes lie in `order` with no gaps."""
        order = order or self.axes
        sizes = [self.size(inner) for inner in order[order.index(axis) + 1 :]]
        return functools.reduce(operator.mul, sizes) if sizes else 1

    def steps(self) -> Iterator[Declaration]:
        """Its part of the problem: the strides, which by default are dense, and its alignment."""
        for axis in self.axes:
            yield Input(name_of(self.stride(axis)), default=self.dense_stride(axis))
        if self.is_vectorised:
            yield Input(f"{self.name}_alignment", default=field("alignment"), least=1)

    def extent(self) -> Sequence[Axis]:
        """Where its elements lie, for C to check that nothing overlaps what is written."""
        return [Axis(self.size(axis), self.stride(axis)) for axis in self.axes]

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        """Adds to `fields` where an array with its axes lies."""
        for axis, size, stride in zip(self.axes, array.shape, array.strides, strict=True):
            fields[name_of(self.stride(axis))] = stride // array.itemsize if size > 1 else 0
        if array.size and self.is_vectorised:
            fields[f"{self.name}_alignment"] = math.gcd(ALIGNMENT, array.address)

    def sample(self, facts: Facts, random: np.random.Generator) -> Array:
        """Random values of it, for a request with those facts."""
        shape = tuple(evaluate(self.size(axis), facts) for axis in self.axes)
        dtype = numpy_dtype(name := evaluate(self.dtype, facts))
        if self._random:
            return np.asarray(self._random(random, shape)).astype(dtype)
        if self.packed:
            return np.asarray(random.integers(0, 256, shape, np.uint8)).view(dtype)
        if name == POWERS_OF_TWO:
            return np.asarray(np.exp2(random.integers(-3, 4, shape))).astype(dtype)
        if dtype.kind in "biu":
            return np.asarray(random.integers(0, 2 if name == "bool" else 8, shape)).astype(dtype)
        return np.asarray(random.standard_normal(shape)).astype(dtype)


class Out(In):
    """A tensor that kernels write. A call may pass it; otherwise it is allocated.

    If it overlaps an input, kernels write to a copy, so that the result is right.

    Args:
        in_place: The inputs that it may be with no copy, since a thread reads before it writes.
        partial: Kernels may read it, or leave some of it as it is. So a call must pass it, and a
            reference gets it as it was.
        whole: A promise that kernels write all of it, though their indices do not show that. It is
            then not cleared first.
        optional: It is written only if a call passes it, or `arrange` asks for it.
    """

    is_output = is_written = True

    def __init__(
        self,
        axes: str,
        *,
        in_place: Sequence[str] = (),
        partial: bool = False,
        whole: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(axes, **options)
        self.in_place, self.is_partial, self.is_whole = tuple(in_place), partial, whole


class InOut(Out):
    """A tensor that kernels update: an `Out` that is `partial`."""

    def __init__(self, axes: str, **options: Any) -> None:
        super().__init__(axes, partial=True, **options)


class Scratch(Out):
    """A dense tensor in the workspace, in which one kernel leaves results for the next.

    Its axes are earlier sizes or facts. Like an output, it starts as zeros unless the first kernel
    that uses it writes it all, or it is declared `whole`. It takes no memory if no kernel uses it.
    """

    def __init__(
        self,
        axes: str,
        *,
        dtype: DType | DslType | str = "fp32",
        whole: bool = False,
        vectors: bool = True,
    ) -> None:
        super().__init__(axes, dtype=dtype, whole=whole, vectors=vectors)

    @property
    def bytes(self) -> Any:
        return functools.reduce(operator.mul, map(self.size, self.axes), self.itemsize)

    def steps(self) -> Iterator[Declaration]:
        for axis in self.axes:  # As in a call's arrays, an axis of one element has no stride.
            stride = where(self.size(axis) > 1, self.dense_stride(axis), 0)
            yield Fact(name_of(self.stride(axis)), stride)
        yield Fact(f"{self.name}_alignment", ALIGNMENT)
