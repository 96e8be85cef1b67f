"""The tensors of a signature: their axes and types, and where they lie in memory.

Each declaration gives its own steps of the problem, its extent for C, and the fields that an array
states. A family whose callers name those otherwise overrides the three in a subclass.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocke._dtypes import dtype_name, numpy_dtype, scalar_type
from rocke._errors import PluginError
from rocke.expr import Expr, Facts, Term, evaluate, field, gcd, maximum, minimum, where
from rocke.family._scalars import DType, Field, Size, Step, read_dtype
from rocke.plugin import Array, Axis, Input, Tensor

ALIGNMENT = 16
"""The bytes in the longest access, and so the most alignment that matters."""

Declaration = Field[Any] | Step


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
            see as one. `...` is short for `*rows`.
        dtypes: The types that it may have. The first is the default.
        dtype: Its one type, or an earlier field such as `x.dtype`.
        optional: A call may leave it out. A request's `inputs` lists those that it has.
        broadcast: Its array may lack axes or have one element along them, as NumPy allows.
        keyword: What a call names it, if not as kernels and C do.
        hidden: No call passes it. The signature's `arrange` may make it.
        random: Makes its test values from a generator and a shape. By default they are normal.
    """

    is_output = is_partial = False
    is_written: Term = False
    in_place: tuple[str, ...] = ()
    is_vectorised = True
    """Kernels move several of its elements at once: it ends in the first tensor's last axis."""
    number: type | None = None
    """The type of a plain number that the signature's `arrange` takes in its place."""

    def __init__(
        self,
        axes: str,
        *,
        dtypes: Sequence[str] = (),
        dtype: Field[Any] | str | None = None,
        optional: bool = False,
        broadcast: bool = False,
        keyword: str = "",
        hidden: bool = False,
        random: Callable[[np.random.Generator, tuple[int, ...]], Array] | None = None,
    ) -> None:
        names = axes.replace("...", "*rows").split()
        self.axes = tuple(name.removeprefix("*") for name in names)
        self.is_starred = bool(names) and names[0].startswith("*")
        are_names = all(map(str.isidentifier, (*self.axes[:1], *names[1:])))
        if not are_names or len(set(self.axes)) < len(self.axes):
            raise PluginError(f"the axes {axes!r} must be distinct names; only the first has a *")
        if bool(dtypes) == (dtype is not None) or not isinstance(dtype, DType | str | None):
            raise PluginError(
                f"the tensor over {axes!r} needs its dtypes, or one dtype: a name, a DType field, "
                "or that of a tensor that is not optional"
            )
        names = list(dtype.words if isinstance(dtype, DType) else dtypes or [str(dtype)])
        self.dtypes = tuple(map(dtype_name, names))
        self.dtype: Any = self.dtypes[0] if isinstance(dtype, str) else dtype
        """The name of its type, as a field, an expression or text."""
        self.is_optional, self.is_broadcast, self.is_hidden = optional, broadcast, hidden
        self.name, self.keyword, self._random = "", keyword, random

    def named(self, name: str, taken: Mapping[str, object]) -> Iterator[Field[Any]]:
        """Gives it its name, and declares the fields that it is the first to need."""
        self.name, self.keyword = name, self.keyword or name
        first = next((each for each in taken.values() if isinstance(each, In) and each.axes), self)
        self.is_vectorised &= bool(self.axes) and self.axes[-1:] == first.axes[-1:]
        size = 0 if self.is_optional else None
        yield from (Size(size).named(axis) for axis in self.sized_axes if axis not in taken)
        if self.dtype is None and self.is_optional:
            self.dtype = field(f"inputs.{name}")
        elif self.dtype is None:
            own = f"{name}_dtype" if "dtype" in taken else "dtype"
            self.dtype = DType(self.dtypes, help=f"Of {name}").named(own)
            yield self.dtype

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
    def is_given(self) -> Term:
        """Whether a problem has it."""
        return field(f"inputs.{self.name}") != "" if self.is_optional else True

    @property
    def itemsize(self) -> Term:
        return itemsize_of(self.dtype, self.dtypes)

    @property
    def alignment(self) -> Term:
        """The bytes that must divide its address."""
        if not self.is_vectorised:
            return self.itemsize
        return maximum(gcd(field("alignment"), ALIGNMENT), self.itemsize)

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

    def vector(self, most: int) -> Expr:
        """The elements in its longest access, up to `most`. An empty tensor has no accesses."""
        sizes, (*outer, step) = [*map(self.size, self.axes)], map(self.stride, self.axes)
        alignment = gcd(field("alignment"), ALIGNMENT)
        aligned = where(alignment == ALIGNMENT, most, maximum(alignment // self.itemsize, 1))
        whole = where(step == 1, gcd(aligned, sizes[-1], *outer), 1)
        return where(minimum(*sizes, 1) == 0, most, whole)

    def steps(self) -> Iterator[Declaration]:
        """Its part of the problem: the strides, which by default are dense."""
        for axis in self.axes:
            yield Input(name_of(self.stride(axis)), default=self.dense_stride(axis))

    def extent(self) -> Sequence[Axis]:
        """Where its elements lie, for C to check that nothing overlaps what is written."""
        return [Axis(self.size(axis), self.stride(axis)) for axis in self.axes]

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        """Adds to `fields` where an array with its axes lies."""
        for axis, size, stride in zip(self.axes, array.shape, array.strides, strict=True):
            fields[name_of(self.stride(axis))] = stride // array.itemsize if size > 1 else 0
        if array.size and self.is_vectorised:
            fields["alignment"] = math.gcd(fields.get("alignment", ALIGNMENT), array.address)

    def sample(self, facts: Facts, random: np.random.Generator) -> Array:
        """Random values of it, for a request with those facts."""
        shape = tuple(evaluate(self.size(axis), facts) for axis in self.axes)
        dtype = numpy_dtype(name := evaluate(self.dtype, facts))
        if self._random:
            return np.asarray(self._random(random, shape)).astype(dtype)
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
        optional: It is written only if a call passes it, or `arrange` asks for it.
    """

    is_output = is_written = True

    def __init__(
        self, axes: str, *, in_place: Sequence[str] = (), partial: bool = False, **options: Any
    ) -> None:
        super().__init__(axes, **options)
        self.in_place, self.is_partial = tuple(in_place), partial


def common_vector(tensors: Iterable[In]) -> Term:
    """The elements that one access to any of them can move."""
    vector: Term = 8
    for tensor in (each for each in tensors if each.is_vectorised):
        vector = gcd(vector, where(tensor.is_given, tensor.vector(8), 8))
    return vector
