"""From a call's arguments to the problem that they pose, by a signature.

Sizes and strides meet only operators and comparisons here, so they may be symbolic.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from rocke._errors import ArgumentError, choices
from rocke.family._scalars import DType, Field, Size, read_dtype, read_integer
from rocke.family._signature import Signature
from rocke.family._tensors import In
from rocke.plugin import Call, Tensor

Shape = tuple[int, ...]


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """The shape that they all broadcast to by NumPy's rules, or None."""
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        result.append(whole := next((size for size in sizes if size != 1), 1))
        if any(size != 1 and size != whole for size in sizes):
            return None
    return tuple(result[::-1])


def broadcast_to(name: str, array: Tensor, shape: Sequence[int]) -> Tensor:
    """A view by NumPy's rules. Axes of one element may also be dropped from its front."""
    axes = list(zip(array.shape, array.strides, strict=True))
    while len(axes) > len(shape) and axes[0][0] == 1:
        del axes[0]
    axes[:0] = [(1, 0)] * (len(shape) - len(axes))
    pairs = zip(axes, shape, strict=False)
    if len(axes) > len(shape) or any(has != 1 and has != wanted for (has, _), wanted in pairs):
        raise ArgumentError(
            f"{name} has the shape {array.shape}, which does not broadcast to {tuple(shape)}"
        )
    return array.view(shape, [stride if size > 1 else 0 for size, stride in axes])


def merge_leading(array: Tensor, rank: int) -> Tensor | None:
    """A view with `rank` axes, whose first stands for all those before the others.

    There is none if those do not step evenly, or if the array does not lie on whole elements.
    """
    if array.size and any(offset % array.itemsize for offset in (array.address, *array.strides)):
        return None
    if (extra := len(array.shape) - rank) <= 0:
        return array.view((1,) * -extra + array.shape, (0,) * -extra + array.strides)
    shape, strides = array.shape[: extra + 1], array.strides[: extra + 1]
    lead = [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1]
    if array.size and any(a[1] != size * step for a, (size, step) in itertools.pairwise(lead)):
        return None
    return array.view(
        (math.prod(shape), *array.shape[extra + 1 :]),
        (lead[-1][1] if lead else 0, *array.strides[extra + 1 :]),
    )


class Binding:
    """One call on its way to a `Call`. A signature's `arrange` may do any part of that by hand.

    Attributes:
        planned: The request of the plan that was called, if any.
        arch: The target's name. It is empty for placeholders, unless their call names one.
        arguments: As they were passed.
        given: Those that are not None, with tensors by their declared names.
        fields: The inputs of the problem so far. Options start as the call's, or the plan's.
        sizes: The size of each axis that is known. That of an axis with a star is a shape.
        tensors: The arrays that are bound, with their declared axes.
        kinds: How `inputs` lists each optional tensor.
        results: What the call returns, by name.
        written: The tensors that kernels write.
        transposed: The tensors whose copies are to have their last two axes swapped in memory.
        fallbacks: For a plan that cannot take the arrays as they lie, sets of tensors to replace
            by dense copies, the cheapest first. By default there is one, of them all.
    """

    def __init__(
        self, signature: type[Signature], planned: Any, arguments: Mapping[str, Any]
    ) -> None:
        self._signature, self._declared = signature, signature.declared
        self.planned, self.arguments, self.arch = planned, arguments, ""
        keywords, options = self._declared.keywords, self._declared.options
        self.given: dict[str, Any] = {
            keywords[name].name if name in keywords else name: value
            for name, value in arguments.items()
            if value is not None
        }
        self.fields: dict[str, Any] = {}
        for name, option in options.items():
            if isinstance(option, Field) and name in self.given:
                self.fields[name] = option.read(self.given[name])
            elif isinstance(option, Field) and planned and not option.is_hidden:
                self.fields[name] = getattr(planned, name)
        self.sizes: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.kinds: dict[str, str] = {}
        self.results: dict[str, Tensor] = {}
        self.written: set[str] = set()
        self.transposed: set[str] = set()
        self.fallbacks: list[Collection[str]] = [self._declared.tensors]
        self._before: list[tuple[Tensor, Tensor]] = []
        self._after: list[tuple[Tensor, Tensor]] = []
        self._typed_by: dict[str, str] = {}

    def array(self, name: str) -> Tensor:
        """The argument for that tensor, once its type is checked against the others'."""
        tensor, array = self._declared.tensors[name], self.given.get(name)
        if not isinstance(array, Tensor):
            kind = type(array).__name__
            raise ArgumentError(
                f"{tensor.keyword} is a {kind}; pass a NumPy array or a device tensor"
            )
        dtype = read_dtype(f"{tensor.keyword}'s dtype", array.dtype, tensor.dtypes)
        if isinstance(shared := tensor.dtype, DType):
            known = self.fields.get(shared.name) or dtype
            if known != dtype:
                source = self._typed_by.get(shared.name, shared.name)
                raise ArgumentError(
                    f"{source} is {known} and {tensor.keyword} is {dtype}; use one type"
                )
            self.fields[shared.name] = dtype
            self._typed_by.setdefault(shared.name, tensor.keyword)
        return array

    def shaped(self, name: str, *shape: int | None) -> Tensor:
        """That argument, which must have this shape. None is any size."""
        array = self.array(name)
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != len(array.shape) or any(a is not None and a != b for a, b in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            tensor = self._declared.tensors[name]
            is_plain = self._signature.arrange.__code__ is Signature.arrange.__code__
            axes = f", as its axes are {tensor.spelling!r}" * is_plain
            raise ArgumentError(
                f"{tensor.keyword} has the shape {array.shape}, but needs ({wanted}){axes}"
            )
        return array

    def place(self, name: str, **own: int | None) -> Tensor:
        """Binds an input by its axes. `own` replaces some sizes for it, and None is any size."""
        tensor, array = self._declared.tensors[name], self.array(name)
        sizes: dict[str, Any] = {axis: own.get(axis, self.sizes.get(axis)) for axis in tensor.axes}
        shape: list[Any] = list(map(_merged, sizes.values()))
        if tensor.is_starred:
            lead = sizes[tensor.axes[0]]
            sizes[tensor.axes[0]] = lead = _spans(tensor, array)[0] if lead is None else _span(lead)
            shape[:1] = lead
        if tensor.is_broadcast:
            found = ((1,) * len(shape) + array.shape)[len(array.shape) :]
            shape = [has if size is None else size for size, has in zip(shape, found, strict=True)]
            array = broadcast_to(tensor.keyword, array, shape)
        else:
            array = self.shaped(name, *shape)
        for axis, size in zip(tensor.axes[::-1], array.shape[::-1], strict=False):
            sizes[axis] = size if sizes[axis] is None else sizes[axis]
        self.sizes |= {axis: sizes[axis] for axis in tensor.sized_axes if axis not in own}
        self.tensors[name] = array
        return array

    def place_inputs(self) -> None:
        """Binds each input that is not bound yet. Those that broadcast come last."""
        left = [
            tensor
            for name, tensor in self._declared.tensors.items()
            if (name in self.given or _is_required(tensor))
            and not (tensor.is_output or name in self.tensors)
        ]
        for tensor in left:
            if not tensor.is_broadcast:
                self.place(tensor.name)
        spreading = [tensor for tensor in left if tensor.is_broadcast]
        found: dict[str, list[Shape]] = {}
        for tensor in spreading:
            if tensor.sized_axes:
                spans = _spans(tensor, self.array(tensor.name))
                for axis, span in zip(tensor.axes, spans, strict=True):
                    found.setdefault(axis, []).append(span)
        for axis, spans in found.items():
            if axis not in self.sizes and (whole := broadcast_shapes(*spans)) is not None:
                self.sizes[axis] = whole
        for tensor in spreading:
            self.place(tensor.name)

    def result(self, name: str, shape: Shape, dtype: str, *, transposed: bool = False) -> Tensor:
        """The array for an output: the one that was passed, or else a new one of that type."""
        if name not in self.given:
            if not (like := next((x for x in self.given.values() if isinstance(x, Tensor)), None)):
                raise ArgumentError(f"pass {name}, since no input says where to allocate it")
            self.given[name] = like.empty(shape, dtype, transposed=transposed)
            array = self.array(name)
        else:
            array, keyword = self.shaped(name, *shape), self._declared.tensors[name].keyword
            if not array.writable:
                raise ArgumentError(f"{keyword} is read-only; pass a writable array")
            if array.may_overlap_itself():
                raise ArgumentError(
                    f"{keyword} repeats its elements (strides {array.strides}); pass a copy of it"
                )
        self.written.add(name)
        self.results[name] = self.tensors[name] = array
        return array

    def copy(self, name: str, array: Tensor) -> Tensor:
        """A dense stand-in for that tensor's array, which is filled before or read after."""
        return self._copy(name, array, self._before, self._after)

    def merged(self, name: str, array: Tensor, rank: int) -> Tensor:
        """`merge_leading`, by way of a copy if need be."""
        merged = merge_leading(array, rank) or merge_leading(self.copy(name, array), rank)
        assert merged
        return merged

    def calls(self, arch: str) -> Iterator[Call]:
        self.arch = arch
        self._signature.arrange(self)
        self._bind_the_rest()
        yield from (self._call(arch, copied) for copied in ((), *self.fallbacks))

    def _bind_the_rest(self) -> None:
        self.place_inputs()
        self._state_what_is_bound()
        for name, tensor in self._declared.tensors.items():
            is_wanted = tensor.is_output and (name in self.given or not tensor.is_optional)
            if is_wanted and name not in self.tensors:
                if tensor.is_partial and name not in self.given:
                    raise ArgumentError(f"pass {tensor.keyword}, since this call updates it")
                self.result(name, self._shape_of(tensor), self._dtype_of(tensor))
                self._state_what_is_bound()
        for axis, size in self.sizes.items():
            if axis in self._declared.facts and _merged(size) != (wanted := self._value_of(axis)):
                raise ArgumentError(self._misfit(axis, _merged(size), wanted))

    def _misfit(self, axis: str, size: int, wanted: int) -> str:
        for tensor in (self._declared.tensors[name] for name in self.tensors):
            if axis in tensor.groups:
                whole, group = tensor.groups[axis]
                is_packed = tensor.packed and axis == tensor.axes[-1]
                each = "a byte for each 2" if is_packed else f"one for each {group}"
                return (
                    f"{tensor.keyword} has {size} along {whole}/{group}, but {whole} is "
                    f"{self._value_of(whole)}, so it needs {wanted}: {each}"
                )
        return f"{axis} is {wanted}, but the arrays have {size}"

    def _state_what_is_bound(self) -> None:
        for name, array in self.tensors.items():
            if (tensor := self._declared.tensors[name]).is_optional:
                own = tensor.kinds[0] if isinstance(tensor.dtype, DType) else array.dtype
                self.kinds.setdefault(name, own)
        if self.kinds:
            self.fields["inputs"] = ",".join(map(":".join, sorted(self.kinds.items())))
        for axis, size in self.sizes.items():
            if axis in self._declared.fields:
                if axis in self.given and (asked := self.fields[axis]) != _merged(size):
                    raise ArgumentError(f"{axis} is {asked}, but the arrays have {_merged(size)}")
                self.fields[axis] = _merged(size)

    def _shape_of(self, tensor: In) -> Shape:
        """An axis that no input has is a fact, an option such as a top-k's k, or the output's."""
        fields = self._declared.fields
        if tensor.name in self.given:
            spans = _spans(tensor, self.array(tensor.name))
            for axis, span in zip(tensor.axes, spans, strict=True):
                if isinstance(fields.get(axis), Size) and axis not in self.fields:
                    self.sizes.setdefault(axis, span)
        shape: list[int] = []
        for axis in tensor.axes:
            if (size := self.sizes.get(axis)) is None:
                is_open = isinstance(own := fields.get(axis), Size) and own.default is None
                if is_open and axis not in self.fields and not self.planned:
                    raise ArgumentError(
                        f"no input has {tensor.keyword}'s axis {axis!r}; pass {tensor.keyword}, "
                        f"or the size as a parameter, `{axis}: int`"
                    )
                size = self.sizes[axis] = read_integer(axis, self._value_of(axis), least=0)
            is_star = tensor.is_starred and axis == tensor.axes[0]
            shape += _span(size) if is_star else [_merged(size)]
        return tuple(shape)

    def _dtype_of(self, tensor: In) -> str:
        if isinstance(tensor.dtype, DType):
            return str(self._value_of(tensor.dtype.name))
        return tensor.dtypes[0]

    def _value_of(self, name: str) -> Any:
        """A field or a fact, as far as the inputs, the options and the plan determine it."""
        planned = vars(self.planned) if self.planned else {}
        for value in self.fields.get(name), planned.get(name):
            if value is not None:
                return value
        return self._declared.steps_to(name).checked_facts(self.fields)[name]

    def _copy(self, name: str, array: Tensor, before: list[Any], after: list[Any]) -> Tensor:
        tensor = self._declared.tensors[name]
        copy = array.empty(array.shape, array.dtype, transposed=name in self.transposed)
        if not tensor.is_output or tensor.is_partial:
            before.append((copy, array))
        if name in self.written:
            after.insert(0, (array, copy))
        return copy

    def _call(self, arch: str, copied: Collection[str]) -> Call:
        in_place = frozenset(self._in_place())
        fields, tensors, before, after = dict(self.fields), {}, [*self._before], [*self._after]
        for name, array in self.tensors.items():
            tensor = self._declared.tensors[name]
            merged = merge_leading(array, len(tensor.axes))
            if not merged or name in copied or self._needs_a_copy(name, in_place):
                merged = merge_leading(self._copy(name, array, before, after), len(tensor.axes))
            assert merged
            tensors[name] = merged
            tensor.state(merged, fields)
        results = tuple(self.results[x] for x in self._declared.tensors if x in self.results)
        if not results:
            raise ArgumentError("this call writes nothing; pass an output")
        return Call(
            request=self._signature.stating(fields, arch),
            tensors=tensors,
            outputs=frozenset(self.written),
            result=results if len(results) > 1 else results[0],
            before=before,
            after=after,
            in_place=in_place,
        )

    def _in_place(self) -> Iterator[tuple[str, str]]:
        """The pairs of an input and an output that would match element for element."""

        def form(name: str) -> object:
            array = self.tensors[name]
            axes = zip(itertools.count(), array.shape[::-1], array.strides[::-1], strict=False)
            return array.itemsize, [axis for axis in axes if axis[1] != 1]

        for name in self.results:
            allowed = self._declared.tensors[name].in_place
            yield from ((x, name) for x in allowed if x in self.tensors and form(x) == form(name))

    def _needs_a_copy(self, name: str, in_place: Collection[tuple[str, str]]) -> bool:
        """Whether it is a user's output that kernels cannot safely write as it lies."""
        tensor, array = self._declared.tensors[name], self.tensors[name]
        if name not in self.results or self.arguments.get(tensor.keyword) is None:
            return False
        hit = [
            other
            for other, theirs in self.tensors.items()
            if other != name
            and not ((other, name) in in_place and theirs.address == array.address)
            and array.may_overlap(theirs)
        ]
        if clashes := [other for other in hit if other in self.written]:
            raise ArgumentError(f"{name} overlaps {clashes[0]}; give it memory of its own")
        return bool(hit) or _is_interleaved(array)


def _merged(size: int | Shape | None) -> Any:
    """The size of an axis, where one with a star counts as one."""
    return math.prod(size) if isinstance(size, tuple) else size


def _span(size: int | Shape) -> Shape:
    return size if isinstance(size, tuple) else (size,)


def _spans(tensor: In, array: Tensor) -> list[Shape]:
    """The part of an array's shape that each declared axis stands for, which may be none."""
    shape, spans = array.shape, list[Shape]()
    for _ in tensor.axes[tensor.is_starred :]:
        spans.insert(0, shape[-1:])
        shape = shape[:-1]
    return [shape] * tensor.is_starred + spans


def _is_interleaved(array: Tensor) -> bool:
    """Whether an axis steps less far than the smaller ones reach, which `is_distinct` refuses."""
    reach = 0
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride <= reach:
            return array.size > 0
        reach += stride * max(0, size - 1)
    return False


def _is_required(tensor: In) -> bool:
    return not (tensor.is_optional or tensor.is_output)


def binder(family: str, signature: type[Signature]) -> Callable[..., Iterator[Call]]:
    """A `Family.bind` for that signature."""
    declared = signature.declared
    known = (*declared.options, *declared.keywords)

    def bind(planned: Any, arch: str, /, *arrays: Any, **named: Any) -> Iterator[Call]:
        for name in named:
            if name not in known:
                raise ArgumentError(f"{family} has no option {name!r}; {choices(name, known)}")
        keywords = (tensor.keyword for tensor in declared.arguments)
        arguments = dict(zip(keywords, arrays, strict=False)) | named
        return Binding(signature, planned, arguments).calls(arch)

    kinds, parameters, is_required = inspect.Parameter, [], True
    for tensor in declared.arguments:
        is_required &= _is_required(tensor)
        default = kinds.empty if is_required else None
        parameters.append(kinds(tensor.keyword, kinds.POSITIONAL_OR_KEYWORD, default=default))
    first = (kinds(name, kinds.POSITIONAL_ONLY) for name in ("_planned", "_arch"))
    every = [*first, *parameters, kinds("_options", kinds.VAR_KEYWORD)]
    bind.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    return bind
