"""Reads from a kernel's graph how to test it: the sizes, the inputs and the tolerance."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from attrs import evolve

from rocke._errors import ArgumentError, choices
from rocke._kernel._constants import Fields
from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Load, Map, Node, Store, ancestors, inputs_of
from rocke._trace._types import Narrow
from rocke.family import FamilyBuilder, Signature, Size
from rocke.family._reference import conformance_of
from rocke.ir import bf16, f16
from rocke.plugin import Array, Conformance

Maker = Callable[..., Any]

_EPSILONS: Mapping[object, float] = {f16: 2.0**-10, bf16: 2.0**-7}
_SHORT_SIZES, _LONG_SIZES = (1, 3, 2), (37, 96, 64)


class _Index(NamedTuple):
    """An input whose elements index an axis. Those that are stored by must be distinct."""

    axis: str
    is_distinct: bool


def _indices(access: Access) -> Iterator[tuple[str, Node]]:
    for axis, index in {**access.starts, **access.gathers}.items():
        if axis not in access.ranges:
            yield access.tensor.groups.get(axis, (axis, 1))[0], index


def _source(node: Node) -> Node:
    while isinstance(node, Map) and node.name in ("copy", "convert"):
        node = node.operands[0]
    return node


def _tolerance(graph: Graph) -> float:
    """The rounding errors of the 16-bit floats that it computes with, added in quadrature."""
    nodes = list(graph.body.walk())
    used = {x for node in nodes if not isinstance(node, Store) for x in inputs_of(node)}
    errors = [
        _EPSILONS.get(node.dtype, 0)
        for node in nodes
        if isinstance(node, Map) and node in used and node.name not in ("copy", "where", "bitcast")
        if not any(isinstance(x.dtype, Narrow) for x in node.operands)
    ]
    return max([*errors, math.hypot(*errors) / 2])


class _Later:
    """Stands for a conformance, which takes a trace to make, until it is used."""

    def __init__(self, make: Callable[[], Conformance]) -> None:
        self._make = functools.cache(make)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)


class Cases:
    """The tests of one function with some choices of its constants. See `Kernel.check`."""

    def __init__(
        self,
        builder: FamilyBuilder,
        options: Sequence[Fields],
        reference: Callable[..., Any],
        random: Mapping[str, Maker],
        ulps: float,
        tolerance: float | None,
    ) -> None:
        self._builder, self._declared = builder, builder.signature.declared
        self._options, self._reference, self._random = options, reference, random
        self._ulps, self._stated_tolerance = ulps, tolerance
        inputs = [x for x, y in self._declared.keywords.items() if y.is_partial or not y.is_output]
        for name in (name for name in random if name not in inputs):
            raise ArgumentError(
                f"`random` has {name!r}, which is no input; {choices(name, inputs)}"
            )
        for name, make in random.items():
            try:
                inspect.signature(make).bind("random", "shape", **self._sizes_for(make))
            except TypeError as error:
                raise ArgumentError(
                    f"`random` for {name!r} must take a generator, a shape and any sizes: {error}"
                ) from None

    def _sizes_for(self, make: Maker) -> dict[str, None]:
        """The sizes and scalars that a function of `random` names."""
        known = {*self._declared.fields, *self._declared.facts}
        return dict.fromkeys(x for x in list(inspect.signature(make).parameters)[2:] if x in known)

    @functools.cached_property
    def _graphs(self) -> list[Graph]:
        specs = self._builder.specs
        tuned = self._options if len(self._options) > 1 else []
        return list(map(specs.outline, [*specs.variants(), *tuned]))

    @functools.cached_property
    def _accesses(self) -> list[Access]:
        return [x for graph in self._graphs for x in graph.body.walk() if isinstance(x, Access)]

    @functools.cached_property
    def _index_inputs(self) -> dict[str, _Index]:
        found: dict[str, _Index] = {}
        for access in self._accesses:
            for axis, index in _indices(access):
                if isinstance(source := _source(index), Load):
                    name, is_stored = source.tensor.name, isinstance(access, Store)
                    if is_stored or name not in found:
                        found[name] = _Index(axis, is_stored and not cast(Store, access).atomic)
        return found

    def _sizes_of(self, axis: str, number: int) -> Sequence[int]:
        """An odd size, one that cuts a tile, and one that fills two. The odd ones all differ."""
        graphs = self._graphs
        block = max(graph.blocks.get(axis, 0) for graph in graphs)
        stated = (x.wholes[axis] for x in graphs if axis in x.wholes and axis not in x.sizes.blocks)
        if most := min(stated, default=0):
            return most // 2 | 1, most - most // 4, most
        if block > 1:
            cut = 2 * block + max(min(16, block // 2), block // 4)
            return (block + block // 2 | 1) + 2 * number, cut, 2 * block
        indices = (x for access in self._accesses for own, x in _indices(access) if own == axis)
        is_looked_up = any(
            x.shape or any(isinstance(y, Load) for y in ancestors(x)) for x in indices
        )
        is_sliced = any(axis in access.ranges for access in self._accesses)
        if is_looked_up or is_sliced or any(axis in graph.wholes for graph in graphs):
            return _LONG_SIZES[0] + 2 * number, *_LONG_SIZES[1:]
        return _SHORT_SIZES

    def _sizes(self, given: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
        tensors = self._declared.tensors
        groups = {x: y for tensor in tensors.values() for x, y in tensor.groups.items()}
        sizes: dict[str, Sequence[Any]] = {}
        for name, field in self._declared.fields.items():
            if isinstance(field, Size) and not (field.is_option and field.default):
                axis, group = groups.get(name, (name, 1))
                sizes[name] = [max(x // group, 1) for x in self._sizes_of(axis, len(sizes))]
        for name, each in given.items():
            sizes[name] = each if isinstance(each, list | tuple | range) else [each]
            if not sizes[name]:
                raise ArgumentError(f"`sizes` has no value for {name!r}")
        for name, (axis, is_distinct) in self._index_inputs.items():
            if is_distinct and axis in sizes.keys() - {*given, *tensors[name].axes}:
                own = [sizes[x] for x in tensors[name].axes if x in sizes]
                counts = (math.prod(x[n % len(x)] for x in own) for n in range(len(sizes[axis])))
                sizes[axis] = list(map(max, counts, sizes[axis]))
        return sizes

    def _inputs(self, request: Signature, random: np.random.Generator) -> dict[str, Array]:
        arrays, facts = request.sample(random), request.facts()
        for keyword, array in arrays.items():
            if make := self._random.get(keyword):
                values = make(random, array.shape, **{x: facts[x] for x in self._sizes_for(make)})
            elif index := self._index_inputs.get(self._declared.keywords[keyword].name):
                count = max(int(facts[index.axis]), 1)
                count = min(count, np.iinfo(array.dtype).max) if array.dtype.kind in "iu" else 2
                repeats = not index.is_distinct or array.size > count
                values = random.choice(count, array.shape, replace=repeats)
            else:
                continue
            array[...] = values
        return arrays

    def _tolerance(self, request: Signature) -> float:
        if self._stated_tolerance is not None:
            return self._stated_tolerance
        return _tolerance(self._builder.specs.outline(request.facts()))

    def conformance(self, sizes: Mapping[str, Any]) -> Conformance:
        return self._conformance(self._sizes(sizes))

    def lazy_conformance(self, sizes: Mapping[str, Any]) -> Conformance:
        """It reports a mistake in the reference or in `sizes` at once, but traces nothing yet."""
        fields = self._declared.fields
        own = {x: [1] for x, y in fields.items() if isinstance(y, Size) and y.default is None}
        self._conformance(own | {x: np.ravel(y).tolist() for x, y in sizes.items()})
        return cast(Conformance, _Later(functools.partial(self.conformance, sizes)))

    def _conformance(self, values: Mapping[str, Sequence[Any]]) -> Conformance:
        meaning, signature = self._builder.config.meaning, self._builder.signature
        constants = {name: meaning(value) for name, value in self._options[0].items()}
        made = conformance_of(
            signature, self._reference, values, self._ulps, self._tolerance, constants
        )
        return evolve(made, inputs=self._inputs)
