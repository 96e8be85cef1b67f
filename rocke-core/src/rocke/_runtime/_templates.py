"""Makes a call on torch tensors of a new shape cheap.

The code that binds and checks a call is run once more, on tensors whose sizes and strides are
symbols. What it computed and compared becomes a *template*: straight-line functions from the sizes
to a `Recording`. Where a guard fails, a template gives nothing, and the call goes the long way.
So the long way is the only place that has checks, and the only one that refuses.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from attrs import asdict, frozen

from rocke._dtypes import library_name, scalar_type
from rocke._fork import no_fork
from rocke._runtime._interop import Torch
from rocke._runtime._launch import Clear, MapArgument, Step, packer
from rocke._runtime._recording import Execution, Recording, record
from rocke._specialize import FAIL, Forms, Function, Graph, Node
from rocke._specialize._symbols import Trace
from rocke.expr import Condition, Facts, Term
from rocke.plugin import Call, Problem, Tensor
from rocke.plugin._problem import add_steps

ALIGNMENT = 16
_MAX_TEMPLATES = 16
_MAX_KINDS = 256
_USUAL_SIZE = 2**30 - 1
"""Knowing that a size is at most this settles most checks for overflow while they are compiled."""

_log = logging.getLogger("rocke")
_lock = threading.Lock()


@frozen(kw_only=True)
class Recipe:
    """The stages that a call went through, each of which also takes symbols.

    Attributes:
        bind: From the converted arguments, in order, to the first way to run them.
        add_choice: Ends a function of these facts, which then returns a rank, a name and a spec.
            Without it, `spec` serves every call.
        conditions: Those of the spec's program that the choice does not check.
        constants: The facts that the program may read beside the problem's.
        lay_out: Checks a call and its arguments, given a function that evaluates terms.
    """

    problem: Problem
    bind: Callable[[Sequence[Any]], Call]
    add_choice: Callable[[Graph, Function, Mapping[str, Node]], None] | None
    spec: Any
    conditions: Sequence[Condition]
    constants: Facts
    lay_out: Callable[[Call, Sequence[Any], Callable[[Term], Any]], Execution]


class Templates:
    """The templates of one replayer. A `key` is its description of a call's values."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, Forms[_Template]] = {}

    def recording(self, key: tuple[Any, ...]) -> Recording | None:
        kind, numbers = _split(key)
        if forms := self._kinds.get(kind):
            form, sample = forms.find(numbers)
            for template in form.compiled if form else ():
                if recording := template.recording(sample):
                    return recording
        return None

    @no_fork()
    def learn(self, key: tuple[Any, ...], recipe: Recipe, execution: Execution) -> None:
        """Take note of a call that went the long way, and could be recorded."""
        kind, numbers = _split(key)
        with _lock:
            if len(self._kinds) >= _MAX_KINDS:
                self._kinds.clear()
            forms = self._kinds.setdefault(kind, Forms(range(len(numbers))))
            if not (form := forms.meet(numbers)).is_due or not form.varying:
                return
            sample = [numbers[place] for place in form.varying]
            try:
                template = next((each for each in form.compiled if each.accepts(sample)), None)
                if template is None:
                    if len(form.compiled) >= _MAX_TEMPLATES:
                        return
                    form.compiled.append(template := _Template(sample))
                    template.bind(recipe, execution.arguments, numbers, form.varying)
                template.add_spec(recipe, execution, sample)
            except Exception:  # a family may do anything with a size, and then keeps the long way
                _log.debug("rocke: a call cannot be compiled for new shapes", exc_info=True)


def _split(key: tuple[Any, ...]) -> tuple[Hashable, list[int]]:
    """All that is no integer; and the tensors' sizes and strides and the integer options."""
    kind, numbers = [key[0]], []
    for entry in key[1:]:
        if entry is None:
            pass
        elif entry[0] is int:
            numbers.append(entry[1])
            entry = int
        elif len(entry) > 2:
            numbers += entry[0]
            numbers += entry[1]
            entry = len(entry[0]), entry[2:]
        kind.append(entry)
    return tuple(kind), numbers


def _bounds(value: int) -> tuple[float, float]:
    """Code treats sizes of 0 and 1 specially all over, so they get templates of their own."""
    if value < 2:
        return (value, value) if value >= 0 else (-math.inf, -1)
    return 2, _USUAL_SIZE if value <= _USUAL_SIZE else math.inf


class _Template:
    """The calls of one form for which `bind` takes the same path."""

    def __init__(self, sample: Sequence[int]) -> None:
        graph = Graph()
        self._trace = Trace(graph, [graph.variable(int, *_bounds(value)) for value in sample])
        self._trace.begin(sample)
        self._guards: Sequence[Node] = ()
        self._choose: Callable[..., Any] = lambda *_: None
        self._recorders: dict[int, tuple[Any, Callable[..., Recording | None]]] = {}
        """By the identity of a spec: that spec, and the function from a sample to its recording."""

    def recording(self, sample: Sequence[int]) -> Recording | None:
        try:
            if (winner := self._choose(*sample)) and (found := self._recorders.get(id(winner[2]))):
                return found[1](*sample)
        except Exception:  # whatever went wrong, the long way will meet it too, and word it
            pass
        return None

    def accepts(self, sample: Sequence[int]) -> bool:
        """Whether `bind` would take this path. The choice may still be left to the long way."""
        pairs = zip(self._trace.variables, sample, strict=True)
        self._trace.begin(sample)
        is_within = all(node.low <= value <= node.high for node, value in pairs)
        return is_within and all(map(self._trace.value, self._guards))

    def bind(
        self, recipe: Recipe, values: Sequence[Any], numbers: list[Any], varying: Sequence[int]
    ) -> None:
        """Trace the binding, and compile its guards, the problem's checks and the choice."""
        trace, graph = self._trace, self._trace.graph
        self._guards = trace.guards
        for place, node in zip(varying, trace.variables, strict=True):
            if node.low != node.high:
                numbers[place] = trace.wrap(node)
        self._values = list(_symbolic(values, iter(numbers)))
        self._call = recipe.bind(self._values)
        fields = {name: trace.node(value) for name, value in (self._call.fields or {}).items()}
        function = Function(trace.variables)
        function.require_bounds()
        for guard in self._guards:
            function.require(guard)
        self._facts = add_steps(recipe.problem, graph, function, fields, checks=True)
        if recipe.add_choice:
            recipe.add_choice(graph, function, self._facts)
        else:
            function.add("return {}", (0, "", recipe.spec))
        self._choose = function.compile("choose")

    def add_spec(self, recipe: Recipe, real: Execution, sample: Sequence[int]) -> None:
        """Trace the rest of a call whose sizes chose that spec, unless that has been tried."""
        winner = self._choose(*sample)
        if not winner or id(spec := winner[2]) in self._recorders or spec != recipe.spec:
            return
        self._recorders[id(spec)] = spec, lambda *_: None
        trace, graph = self._trace, self._trace.graph
        trace.begin(sample)
        facts = self._facts | {name: graph.constant(x) for name, x in recipe.constants.items()}
        lower = graph.lowering(lambda name: facts.get(name, FAIL))
        traced = recipe.lay_out(self._call, self._values, lambda term: trace.wrap(lower(term)))
        recording = record(traced, keeps_distances=False)
        assert recording
        steps = [step for step in traced.steps if all(step.grid)]

        function = Function(trace.variables)
        for guard in (*(lower(each.holds) for each in recipe.conditions), *trace.guards):
            function.require(guard)
        function.add(
            "return {}({}, {}, {}, {}({}, *{}))",
            *(Recording, recording.outline, *self._nodes((recording.allocations, recording.spans))),
            *(functools.partial, self._launches(recording, steps), list(trace.variables)),
        )
        # A test of a value's type, such as `isinstance(size, int)`, leaves no guard.
        if _plain(_summary(traced), trace) != _plain(_summary(real), trace):
            raise ValueError("the call did something else on symbols")
        self._recorders[id(spec)] = spec, function.compile("record")

    def _nodes(self, value: Any) -> Any:
        """Nested sequences of values, as the lists of nodes that a `Function` prints as tuples."""
        is_sequence = isinstance(value, tuple | list)
        return list(map(self._nodes, value)) if is_sequence else self._trace.node(value)

    def _launches(self, recording: Recording, steps: Sequence[Step]) -> Callable[..., Any]:
        """`Step.prepare` for each step, as a function of a sample and of the tensors' addresses."""
        trace, graph, device = self._trace, self._trace.graph, recording.outline.device
        count = sum(isinstance(x, Tensor) for x in self._values) + len(recording.allocations)
        addresses = [graph.variable(int) for _ in range(count)]
        named = {name: addresses[number] for name, number in recording.outline.numbers.items()}

        def argument(kind: Any, value: Any) -> Node:
            if isinstance(value, MapArgument):
                sizes = (graph.pack(self._nodes(x)) for x in (value.extents, value.strides))
                described = graph.constant(value.itemsize), *sizes, graph.constant(value.box)
                return graph.call(device.tensor_map, named[value.array], *described)
            if (node := named[value] if type(value) is str else trace.node(value)).is_constant:
                return graph.constant(packer(kind)(value))
            return graph.call(packer(kind), node)

        launches = []
        for step in steps:
            if isinstance(step, Clear):
                raise ValueError("a bundle of version 1 keeps the long way")
            if step.kernel.debug_sites:
                raise ValueError("a kernel that prints, asserts or watches keeps the long way")
            kernel, types = step.kernel, (kind for _, kind in step.kernel.parameters)
            with device.activate():
                handle = graph.constant(device.load(kernel.binary, kernel.name))
            grid, threads = graph.pack(self._nodes(step.grid)), graph.constant(kernel.threads)
            arguments = graph.pack(list(map(argument, types, step.arguments)))
            launches.append(graph.call(device.prepare, handle, grid, threads, arguments))
        function = Function([*trace.variables, *addresses])
        function.add("return {}", launches)
        return function.compile("launches")


def _summary(execution: Execution) -> Any:
    """What a call launches and returns. The stride of an axis of one element means nothing."""
    steps = [
        (
            step.kernel,
            step.grid,
            [asdict(x) if isinstance(x, MapArgument) else x for x in step.arguments],
        )
        for step in execution.steps
    ]
    return steps, [tensor.shape for tensor in (*execution.results, *execution.tensors.values())]


def _plain(value: Any, trace: Trace) -> Any:
    """Nested values, with the sample's in the place of symbols."""
    if isinstance(value, tuple | list | dict):
        return [_plain(x, trace) for x in (value.values() if isinstance(value, dict) else value)]
    return trace.value(trace.node(value))


@frozen(kw_only=True, eq=False)
class _Apart(Tensor):
    """A tensor that overlaps none in another storage, as a `Recording` checks for each call."""

    def may_overlap(self, other: Tensor) -> bool:
        return other.storage is self.storage and Tensor.may_overlap(self, other)


_places = itertools.count(1)


def _new_address(skew: int = 0) -> int:
    return (next(_places) << 64) + skew


@frozen(eq=False)
class _Unallocated(Torch):
    """Its `source` only says what to allocate."""

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Tensor:
        strides, reach = [0] * len(shape), 1
        order = list(reversed(range(len(shape))))
        for axis in (*order[1::-1], *order[2:]) if transposed else order:
            strides[axis], reach = reach, reach * max(shape[axis], 1)
        kind, itemsize = (
            getattr(sys.modules["torch"], library_name(dtype)),
            scalar_type(dtype).bytes,
        )
        source = SimpleNamespace(
            shape=shape, stride=lambda: tuple(strides), dtype=kind, device=self.source.device
        )
        return _Apart(
            address=_new_address(),
            dtype=dtype,
            itemsize=itemsize,
            shape=shape,
            strides=tuple(stride * itemsize for stride in strides),
            writable=True,
            storage=_Unallocated(source, self.device),
        )


def _symbolic(values: Sequence[Any], numbers: Iterator[Any]) -> Iterator[Any]:
    """The converted arguments, with these numbers in the places that `_split` took theirs from."""
    for value in values:
        if isinstance(value, Tensor):
            storage: Any = value.storage
            shape, strides = (tuple(next(numbers) for _ in value.shape) for _ in range(2))
            yield _Apart(
                address=_new_address(value.address % ALIGNMENT),
                dtype=value.dtype,
                itemsize=value.itemsize,
                shape=shape,
                strides=tuple(stride * value.itemsize for stride in strides),
                writable=value.writable,
                storage=_Unallocated(SimpleNamespace(device=storage.source.device), storage.device),
            )
        else:
            yield next(numbers) if type(value) is int else value
