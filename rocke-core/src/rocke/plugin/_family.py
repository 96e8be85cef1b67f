"""What a kernel family declares: its requests and specs, its candidates, and its cases."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from attrs import Factory, frozen
from numpy.typing import NDArray

from rocke.expr import Condition, Expr, Facts, Term
from rocke.ir import KernelDef
from rocke.plugin._extent import Extent
from rocke.plugin._problem import Problem
from rocke.plugin._shape_format import ShapeFormat
from rocke.plugin._tensor import Tensor
from rocke.target import Target

Array = NDArray[Any]


class Request(Protocol):
    """A problem to solve: a frozen attrs class. Its fields become command-line options.

    A field's metadata may have its `help`, or `option=False`.
    """

    __attrs_attrs__: ClassVar[Any]

    @property
    def arch(self) -> str | None: ...

    def __hash__(self) -> int: ...

    def facts(self) -> Facts:
        """What selection rules may read, with every default filled in."""


@frozen(kw_only=True)
class TensorMap:
    """Tells the target's TMA about an array. Axes are listed with the fastest first.

    The map of an empty array has one element, at the origin, which must not be accessed. Another
    of the launch's maps must then have elements.

    Attributes:
        strides: In elements, of each axis but the first.
        box: What one copy moves.
    """

    array: str
    extents: tuple[Term, ...]
    strides: tuple[Term, ...]
    box: tuple[int, ...]


@frozen(kw_only=True)
class Launch:
    """One kernel of a program.

    Attributes:
        grid: Up to three counts of workgroups. With none, the kernel is not launched.
        arguments: By parameter. A pointer's is the name of an array, or `"workspace"`.
    """

    name: str
    build: Callable[[], KernelDef]
    grid: tuple[Term, ...]
    arguments: Mapping[str, Term | TensorMap]


@frozen(kw_only=True)
class Program:
    """What one spec runs. It is right for every request that meets its conditions.

    Attributes:
        notes: What a user should know of how it gets there. The explanation has them.
    """

    launches: tuple[Launch, ...]
    conditions: tuple[Condition, ...] = ()
    workspace_bytes: Term = 0
    notes: tuple[str, ...] = ()


@frozen(kw_only=True)
class Call:
    """One way to run a user's arrays.

    Attributes:
        request: The problem that exactly these tensors pose.
        outputs: The names of the tensors that are written.
        result: The user gets the arrays that these are, or are views of.
        before, after: Copies to make round the kernels, each a destination and a source.
        in_place: Pairs of an input and an output that may start at one address, for this form.
            Any other overlap with an output is refused.
    """

    request: Request
    tensors: Mapping[str, Tensor]
    outputs: frozenset[str]
    result: Tensor | tuple[Tensor, ...]
    before: Sequence[tuple[Tensor, Tensor]] = ()
    after: Sequence[tuple[Tensor, Tensor]] = ()
    in_place: frozenset[tuple[str, str]] = frozenset()

    @property
    def fields(self) -> Mapping[str, Any] | None:
        """The inputs of the family's problem that the tensors state, if it has a signature."""
        return getattr(self.request, "stated", None)


@frozen(kw_only=True)
class Case:
    """A conformance case. `candidate` and `spec` go to `dispatch`; `inputs` to the plan."""

    name: str
    request: Request
    candidate: str | None = None
    spec: Mapping[str, object] | None = None
    inputs: Callable[[np.random.Generator], Mapping[str, Any]] | None = None


@frozen
class Expected:
    """A right result in float64, and how far each element may be from it.

    An infinity is right where a value within that overflows, except in 8 bits, which are clamped.
    For a result of 4-bit numbers, `pairs` has the two that each of the 256 bytes stands for.
    """

    values: Array
    tolerance: Array | float
    pairs: Array | None = None


@frozen(kw_only=True)
class Conformance:
    """How a family is tested, on any target.

    Attributes:
        example: A small request. The command line takes its defaults from it.
        inputs: Random keyword arguments for a plan, where the case has none of its own.
        expect: What a plan should return for those arguments, one entry for each array.
        benchmarks: Named sets of requests of realistic size, for timing a GPU.
        peers: From the torch module and a plan's arguments on the GPU, other ways to the result.
        flops: The floating-point operations that a request needs.
    """

    example: Request
    cases: Callable[[Target], Iterable[Case]]
    inputs: Callable[[Any, np.random.Generator], Mapping[str, Any]]
    expect: Callable[[Any, Mapping[str, Any]], Sequence[Expected]]
    benchmarks: Mapping[str, Sequence[Request]] = Factory(dict)
    peers: Callable[[Any, Mapping[str, Any]], Mapping[str, Callable[[], Any]]] | None = None
    flops: Term = 0


class Space(NamedTuple):
    """What `rocke tune` tries, beside dispatch's choice and other distributions' candidates.

    Attributes:
        specs: For a request and a target, pairs of a candidate's name and fields to replace in its
            spec. Those that dispatch would refuse are left out, so they need not all be legal.
        smaller: A request that the same specs serve, and that an emulator runs in moments. With no
            GPU, results are checked on it. By default they are checked on the request itself.
        stand_ins: Inputs for the runs whose work is only counted, where the conformance's are too
            costly to make at full size. Their results are not compared.
    """

    specs: Callable[[Any, Target], Iterable[tuple[str, Mapping[str, Term]]]]
    smaller: Callable[[Any], Request] | None = None
    stand_ins: Callable[[Any, np.random.Generator], Mapping[str, Any]] | None = None


@frozen(kw_only=True, eq=False)
class Family:
    """A kind of kernel.

    Attributes:
        spec_fields: The fields that are set in a spec, or in a mapping that stands for one.
        inferred: Spec fields that follow from the request where they are not set.
        validate: The legality function. It gives the whole, hashable spec for some fields, or
            raises `SpecError`. What it accepts is correct.
        run_time_counts: The spec fields that kernels take as arguments, such as a count of splits,
            each with its most. Such a field is 1 by default. All its values from 2 on are equally
            legal and share their kernels, and `program` takes a term for it, by its name.
        bind: From the planned request (or None), the arch, and a user's arguments with arrays as
            `Tensor`s, the ways to run them, best first. It raises `ArgumentError` for arguments
            that make no sense.
        problem: How a program without Python states a request. By default it gives every fact.
        extents: By array, where it lies and whether it is written. Without them, C refuses a
            written array that shares an allocation with another.
        served: What `rocke bundle` serves unless it is told otherwise: grids of values for the
            request's fields, the others being the example's. By default the conformance cases.
        call_variants: From the fields of a `RequestRange`, of which some are `range`s, the other
            fields that `bind` states for some such arrays. Warming up covers those too.
        is_pure: A promise that its kernels follow from the spec, the target and its source files
            alone. The cache on disk then serves them with no trace.
        space: What `rocke tune` searches. By default the candidates.
        signature: The `rocke.family.Signature` that `request`, `bind`, `problem` and `extents` come
            from, if they do. rocke-torch makes an op from it.
        shape_formats: Gives the formats of other tools' files that `rocke tune` reads for it.
    """

    name: str
    description: str
    request: type
    spec_fields: Callable[[Any], dict[str, Any]]
    inferred: Mapping[str, Term] = Factory(dict)
    validate: Callable[[Mapping[str, Any], Target], Any]
    program: Callable[..., Program]
    run_time_counts: Mapping[str, int] = Factory(dict)
    bind: Callable[..., Iterable[Call]]
    conformance: Conformance
    problem: Problem | None = None
    extents: Mapping[str, Extent] = Factory(dict)
    served: Sequence[Mapping[str, Sequence[Any]]] = ()
    call_variants: Callable[[Mapping[str, Any]], Iterable[Mapping[str, Any]]] = lambda fields: ()
    is_pure: bool = False
    space: Space | None = None
    signature: Any = None
    shape_formats: Callable[[], Iterable[ShapeFormat]] = tuple


@frozen(kw_only=True, eq=False)
class Candidate:
    """A spec that dispatch may choose. Of those whose conditions hold, the lowest rank wins."""

    name: str
    family: str
    description: str
    spec: Mapping[str, Term]
    rank: Term
    conditions: tuple[Condition, ...] = ()


@frozen(kw_only=True, eq=False)
class Heuristic:
    """Advice that changes one candidate's spec or rank. It is inert without the family.

    Attributes:
        targets: The names of those that it is for, or a rule over a target's facts. None means all.
        when: It may read the request, the target, and the fields that the spec has so far.
        spec: Fields to replace, or a function from the request and the target to them.
        priority: Where heuristics disagree, the highest wins.
        tuned_for: The fields of the one request that a sweep found it for. Where its candidate
            would decline with it, such advice is reported and skipped.
    """

    name: str
    family: str
    candidate: str
    targets: tuple[str, ...] | Expr | None = None
    when: Term = True
    spec: Mapping[str, Term] | Callable[[Any, Target], Mapping[str, Term]] = Factory(dict)
    rank: Term | None = None
    priority: int = 0
    tuned_for: Mapping[str, Any] | None = None

    @property
    def target_names(self) -> tuple[str, ...]:
        """The targets that `targets` lists by name."""
        return () if isinstance(self.targets, Expr) else self.targets or ()

    def is_for(self, target: Target) -> bool:
        """Whether `targets` covers this one."""
        if isinstance(self.targets, Expr):
            return bool(self.targets.evaluate(target.facts))
        return self.targets is None or target.name in self.targets
