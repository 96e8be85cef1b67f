"""A plan: one spec's compiled kernels, callable on arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from attrs import evolve, field, frozen

from rocke._errors import ArgumentError
from rocke._fork import no_fork
from rocke._runtime._interop import Place, convert, note_writes
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._launch import Clear, MapArgument, Step, require_device, run
from rocke._runtime._recording import Execution
from rocke._runtime._replay import Outcome, Replayer
from rocke._runtime._templates import Recipe
from rocke.expr import Facts, Term, evaluate, first_failure
from rocke.plugin import Call, Family, Program, Request, Storage, Tensor, TensorMap
from rocke.target import Target

_WORKSPACE_ALIGNMENT = 16
_LENGTH_DTYPES = ("int32", "int64")

_Evaluator = Callable[[Term], Any]


@frozen
class Arguments:
    """A user's arguments by the names that the family gives them, with arrays as tensors."""

    named: Mapping[str, Any]
    workspace: Any
    place: Place

    @classmethod
    @no_fork()  # NumPy imports parts of itself on first use.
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

    @property
    def values(self) -> list[Any]:
        """All of them in the order given, and then the workspace."""
        return [*self.named.values(), self.workspace]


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
    _leaves_rows: bool = field(default=False, repr=False)
    """Its kernels do not write the rows that lengths on the device leave out."""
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

        def run() -> Outcome:
            return self._bind(Arguments.of(self._family, arrays, options, workspace, stream))

        values = (*arrays, *options.values(), workspace)
        return self._replayer(tuple(options), values, stream, run)

    def time(self, *arrays: Any, repeats: int = 10, **options: Any) -> list[float]:
        """The seconds of each of some runs after a first, by the device's clock, without copies."""
        return self._bind(Arguments.of(self._family, arrays, options, None, None), repeats).seconds

    def _facts(self, request: Request) -> Facts:
        return {**request.facts(), **self.target.facts}

    def _bind(self, arguments: Arguments, repeats: int = 0) -> Outcome:
        for call in self._family.bind(self.request, self.target.name, **arguments.named):
            if not (reason := first_failure(self._program.conditions, self._facts(call.request))):
                return self._execute(call, arguments, self.request, repeats)
        raise ArgumentError(f"this plan cannot take these arrays: {reason}; dispatch for them anew")

    def _execute(
        self, call: Call, arguments: Arguments, planned: Request | None, repeats: int = 0
    ) -> Outcome:
        """Check and run a call. `planned` is what the family's `bind` was given."""
        require_device(arguments.place, self.target)
        value_of = functools.partial(evaluate, facts=self._facts(call.request))
        execution = self._lay_out(call, arguments.values, value_of)
        before, after = (
            [(to.storage.native(to), source.storage.native(source)) for to, source in copies]
            for copies in (call.before, call.after)
        )
        place, tensors = arguments.place, execution.tensors
        kept = _storages((*arguments.values, *execution.results))
        if not place.keeps_scratch and any(t.storage not in kept for t in tensors.values()):
            place = evolve(place, wait=True)

        _assign(before)
        seconds = run(execution.steps, tensors, {*call.outputs, "workspace"}, place, repeats)
        _assign(after)
        note_writes([*execution.results, *(tensors[name] for name in call.outputs)])
        return Outcome(execution, seconds, self._recipe(list(arguments.named), planned))

    def _recipe(self, names: Sequence[str], planned: Request | None) -> Recipe | None:
        family = self._family

        def bind(values: Sequence[Any]) -> Call:
            named = dict(zip(names, values, strict=False))
            return next(iter(family.bind(planned, self.target.name, **named)))

        if not (family.signature and family.problem):
            return None
        return Recipe(
            problem=family.problem,
            bind=bind,
            add_choice=None,
            spec=self.spec,
            conditions=self._program.conditions,
            constants=self.target.facts,
            lay_out=self._lay_out,
        )

    def _lay_out(self, call: Call, values: Sequence[Any], value_of: _Evaluator) -> Execution:
        """Check where the tensors lie, and give the launches. Sizes may be symbols."""
        owned = _storages(values)
        _require_apart(call, owned, is_declared=bool(self._family.extents))
        size = value_of(self._program.workspace_bytes)
        tensors = {**call.tensors, **_workspace(values[-1], size, call)}
        steps = [*self._clears(call, owned), *self._steps(value_of, tensors)]
        return Execution(arguments=values, call=call, tensors=tensors, steps=steps)

    def _clears(self, call: Call, owned: Set[Storage]) -> Iterator[Step]:
        """Of the results that were allocated for this call, which would hold old memory."""
        inputs = (tensor for name, tensor in call.tensors.items() if name not in call.outputs)
        if not (self._leaves_rows and any(tensor.dtype in _LENGTH_DTYPES for tensor in inputs)):
            return
        users = owned | {source.storage for to, source in call.after if to.storage in owned}
        for name in sorted(call.outputs):
            if (tensor := call.tensors[name]).size and tensor.storage not in users:
                yield Clear(self.kernels[0], (1,), (name,), tensor.bounds[1] - tensor.address)

    def _steps(self, value_of: _Evaluator, tensors: Mapping[str, Tensor]) -> Iterator[Step]:
        for kernel, launch in zip(self.kernels, self._program.launches, strict=True):
            terms = _without_empty_maps(
                [launch.arguments[name] for name, _ in kernel.parameters], tensors
            )
            grid = list(map(value_of, launch.grid))
            yield Step.of(kernel, grid, [_argument(term, value_of, tensors) for term in terms])


def _storages(values: Iterable[Any]) -> set[Storage]:
    return {value.storage for value in values if isinstance(value, Tensor)}


def _require_apart(call: Call, owned: Set[Storage], *, is_declared: bool) -> None:
    """A family that declares no extents is trusted with what its `bind` leaves at one address."""
    for name in sorted(call.outputs):
        written = call.tensors[name]
        if is_declared and written.storage in owned and written.may_overlap_itself():
            raise ArgumentError(f"{name} is written, but overlaps itself; pass a copy of it")
        for other, tensor in call.tensors.items():
            may_be_it = other == name or (other, name) in call.in_place or not is_declared
            if not (may_be_it and tensor.address == written.address) and written.may_overlap(
                tensor
            ):
                raise ArgumentError(
                    f"{name} is written, but overlaps {other}; give it memory of its own"
                )


def _without_empty_maps(
    terms: Sequence[Term | TensorMap], tensors: Mapping[str, Tensor]
) -> Iterator[Term | TensorMap]:
    """A map must start in real memory even if all that is asked of it lies past its edges."""
    filled = [t.array for t in terms if isinstance(t, TensorMap) and tensors[t.array].size]
    for term in terms:
        if isinstance(term, TensorMap) and filled and term.array not in filled:
            rank = len(term.box)
            yield evolve(term, array=filled[0], extents=(1,) * rank, strides=(0,) * (rank - 1))
        else:
            yield term


def _argument(term: Term | TensorMap, value_of: _Evaluator, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(term, TensorMap):
        return value_of(term)
    size = tensors[term.array].itemsize
    extents = tuple(map(value_of, term.extents))
    strides = tuple(value_of(stride) * size for stride in term.strides)
    return MapArgument(term.array, size, extents, strides, term.box)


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
    copied = (("an array", tensor) for copy in (*call.before, *call.after) for tensor in copy)
    for name, tensor in (*call.tensors.items(), *copied):
        if used.may_overlap(tensor):
            raise ArgumentError(f"the workspace overlaps {name}; give it memory of its own")
    return {"workspace": used}
