"""A plan: one spec's compiled kernels, callable on arrays."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, field, frozen

from rocke._compile import CompiledKernel
from rocke._errors import ArgumentError
from rocke._interop import Place, convert
from rocke._launch import MapArgument, Step, require_device, run
from rocke._replay import Execution, Replayer
from rocke.expr import Condition, Facts, Term, evaluate
from rocke.plugin import Call, Family, Program, Request, Tensor, TensorMap
from rocke.target import Target

_WORKSPACE_ALIGNMENT = 16


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)


@frozen
class Arguments:
    """A user's arguments by the names that the family gives them, with arrays as tensors."""

    named: Mapping[str, Any]
    workspace: Any
    place: Place

    @classmethod
    def of(
        cls,
        family: Family,
        arrays: Sequence[Any],
        options: Mapping[str, Any],
        workspace: Any,
        stream: object,
    ) -> Arguments:
        try:
            bound = inspect.signature(family.bind).bind(None, None, *arrays, **options).arguments
        except TypeError as error:
            raise ArgumentError(f"{family.name}: {error}") from None
        given = dict(zip(list(bound)[2:], arrays, strict=False)) | dict(options)
        named, place = convert({**given, "workspace": workspace}, stream)
        workspace = named.pop("workspace")
        return cls(named, workspace, place)


@frozen(kw_only=True, eq=False)
class Plan:
    """Call it with the family's arrays. Sizes may differ from the request's where the spec allows.

    Attributes:
        kernels: In launch order.
    """

    request: Request
    spec: Any
    target: Target
    kernels: tuple[CompiledKernel, ...]
    _family: Family = field(repr=False)
    _program: Program = field(repr=False)
    _replayer: Replayer = field(init=False, factory=Replayer, repr=False)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that the planned request needs."""
        return int(evaluate(self._program.workspace_bytes, self._facts(self.request)))

    def __call__(
        self, *arrays: Any, stream: object = None, workspace: Any = None, **options: Any
    ) -> Any:
        """Run it. On device tensors this only queues the kernels, by default on the current stream.

        Without `workspace`, scratch memory is allocated.
        """

        def run() -> Execution:
            return self._bind(Arguments.of(self._family, arrays, options, workspace, stream))

        values = (*arrays, *options.values(), workspace)
        return self._replayer(tuple(options), values, stream, run)

    def time(self, *arrays: Any, repeats: int = 10, **options: Any) -> list[float]:
        """The seconds of each of some runs after a first, by the device's clock, without copies."""
        return self._bind(Arguments.of(self._family, arrays, options, None, None), repeats).seconds

    def _facts(self, request: Request) -> Facts:
        return {**request.facts(), **self.target.facts}

    def _bind(self, arguments: Arguments, repeats: int = 0) -> Execution:
        for call in self._family.bind(self.request, self.target.name, **arguments.named):
            if not (reason := first_failure(self._program.conditions, self._facts(call.request))):
                return self._execute(call, arguments, repeats)
        raise ArgumentError(f"this plan cannot take these arrays: {reason}; dispatch for them anew")

    def _execute(self, call: Call, arguments: Arguments, repeats: int = 0) -> Execution:
        require_device(arguments.place, self.target)
        facts = self._facts(call.request)
        size = evaluate(self._program.workspace_bytes, facts)
        tensors = {**call.tensors, **_workspace(arguments.workspace, size, call)}
        steps = list(self._steps(facts, tensors))
        before, after = (
            [(to.storage.native(to), source.storage.native(source)) for to, source in copies]
            for copies in (call.before, call.after)
        )
        _assign(before)
        seconds = run(steps, tensors, {*call.outputs, "workspace"}, arguments.place, repeats)
        _assign(after)
        made = call.result
        return Execution(
            result=tuple(t.storage.source for t in made)
            if isinstance(made, tuple)
            else made.storage.source,
            arguments=[*arguments.named.values(), arguments.workspace],
            call=call,
            tensors=tensors,
            steps=steps,
            seconds=seconds,
        )

    def _steps(self, facts: Facts, tensors: Mapping[str, Tensor]) -> Iterator[Step]:
        def value(term: Term | TensorMap) -> Any:
            if not isinstance(term, TensorMap):
                return evaluate(term, facts)
            size = tensors[term.array].itemsize
            strides = tuple(value(stride) * size for stride in term.strides)
            return MapArgument(term.array, size, tuple(map(value, term.extents)), strides, term.box)

        for kernel, launch in zip(self.kernels, self._program.launches, strict=True):
            values = [value(launch.arguments[name]) for name, _ in kernel.parameters]
            yield Step.of(kernel, list(map(value, launch.grid)), values)


def _assign(copies: Iterable[tuple[Any, Any]]) -> None:
    for destination, source in copies:
        destination[...] = source


def _workspace(given: Any, size: int, call: Call) -> dict[str, Tensor]:
    if given is None:
        like = next(iter(call.tensors.values()))
        return {"workspace": like.empty([size], "int8")} if size else {}
    if not isinstance(given, Tensor) or not given.writable:
        raise ArgumentError("the workspace must be a writable array, on the device of the others")
    low, high = given.bounds
    if low != given.address or high - low != given.size * given.itemsize:
        raise ArgumentError("the workspace must be contiguous")
    if high - low < size:
        raise ArgumentError(f"the workspace has {high - low} bytes, but this call needs {size}")
    if size and low % _WORKSPACE_ALIGNMENT:
        raise ArgumentError(f"the workspace must be aligned to {_WORKSPACE_ALIGNMENT} bytes")
    used = evolve(given, itemsize=1, shape=(size,), strides=(1,))
    copied = {
        f"a copied {name}": t
        for copy in (*call.before, *call.after)
        for name, t in zip(("output", "input"), copy, strict=True)
    }
    for name, tensor in {**call.tensors, **copied}.items():
        if used.may_overlap(tensor):
            raise ArgumentError(f"the workspace overlaps {name}; give it memory of its own")
    return {"workspace": used}
