"""Makes a `Family` from a signature: whole from a kernel and a reference, or from its parts."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from rocke._errors import PluginError, SpecError, choices
from rocke._registry import registry
from rocke.expr import Condition, Expr, Term, ceil_div, evaluate, field
from rocke.family._binding import binder
from rocke.family._config import Config
from rocke.family._parameters import Parameters, WorkTile
from rocke.family._reference import conformance_of
from rocke.family._scalars import Flag, Word
from rocke.family._signature import Signature
from rocke.ir import KernelDef
from rocke.lang import KernelBuilder
from rocke.plugin import Candidate, Conformance, Family, Launch, Program, Space, hookimpl
from rocke.target import Target

F = TypeVar("F", bound=Callable[..., Any])

_VECTORS = (8, 4, 2, 1)


def family_from(name: str, signature: type[Signature], **parts: Any) -> Family:
    """A `Family` whose request, binding, problem and extents come from the signature.

    Args:
        parts: The other fields of `Family`.
    """
    return Family(
        name=name,
        request=signature,
        signature=signature,
        bind=binder(name, signature),
        problem=signature.declared.problem,
        extents=signature.declared.extents,
        **{"description": (signature.__doc__ or name).splitlines()[0].rstrip("."), **parts},
    )


def _axes(names: Iterable[str]) -> list[str]:
    return [name.replace("...", "rows") for name in names]


class _TargetFacts:
    """Gives a candidate each fact of the target as an expression."""

    def __getattr__(self, name: str) -> Expr:
        return field(f"target.{name}")


class FamilyBuilder:
    """A family of one kernel. Its decorators add the parts, and calling it runs the operator."""

    def __init__(self, name: str, signature: type[Signature], config: type[Config]) -> None:
        self.name, self._signature, self._config = name, signature, config
        self._declared = signature.declared
        declared = self._declared
        names = {*declared.fields, *declared.facts}
        hidden = {*declared.fields, *declared.tensors}.difference(declared.axes)
        for taken in names & {"vector", "alignment"} | hidden & {"size", "layout", "parameters"}:
            raise PluginError(f"{name}'s kernel has its own {taken!r}; use another name")
        self.candidates: list[Candidate] = []
        self._body: Callable[[WorkTile, Any], None] | None = None
        self._conformance: Conformance | None = None

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Dispatches, compiles and launches, as `rocke.run` does."""
        from rocke._dispatch._run import run  # Dispatch alone should not pay for all that.

        return run(self.name, *arrays, **options)

    def kernel(
        self,
        *,
        tile: Callable[[Any], Mapping[str, int]],
        whole: str = "",
        threads: int | Callable[[Any], int] = 256,
    ) -> Callable[[F], F]:
        """Adds the kernel: a function of a `WorkTile` and a config.

        Args:
            tile: From a config, how much of each axis one workgroup has. The grid follows.
            whole: The axes that one tile must cover, as a reduction along them needs.
            threads: Those of a workgroup, or a function from a config to them.
        """

        def add(body: F) -> F:
            self._body, self._tile, self._whole, self._threads = (
                body,
                tile,
                _axes(whole.split()),
                threads,
            )
            return body

        return add

    def candidate(self, function: Any = None, *, rank: Term = 10) -> Any:
        """Adds a candidate: a function from the signature and the target to a config.

        It runs once, on expressions, and its docstring describes it. The lowest rank wins.
        """
        if function is None:
            return functools.partial(self.candidate, rank=rank)
        config = function(self._signature, _TargetFacts())
        if not isinstance(config, self._config):
            wanted = self._config.__name__
            raise PluginError(f"the candidate {function.__name__} gave {config!r}, not a {wanted}")
        description = (inspect.getdoc(function) or function.__name__).rstrip(".")
        self.candidates.append(
            Candidate(
                name=function.__name__,
                family=self.name,
                description=description[:1].lower() + description[1:],
                spec={name: getattr(config, name) for name in config.choices()},
                rank=rank,
            )
        )
        return function

    def reference(self, *, sizes: Mapping[str, Sequence[Any]], ulps: float = 1) -> Callable[[F], F]:
        """Adds the reference: a function of inputs in float64 and of fields, by their names.

        It returns every output, the optional ones too.

        Args:
            sizes: Values to test for each size, and for any other field. The commands take their
                defaults from the last ones.
            ulps: How many units in the last place of its type a result may be off.
        """

        def add(function: F) -> F:
            self._conformance = conformance_of(self._signature, function, sizes, ulps)
            return function

        return add

    @functools.cached_property
    def family(self) -> Family:
        if not (self._body and self._conformance and self.candidates):
            raise PluginError(f"the family {self.name} needs a kernel, a candidate and a reference")
        return family_from(
            self.name,
            self._signature,
            spec_fields=self._spec_fields,
            inferred={name: field(name) for name in (*self._exact, "vector")},
            validate=self._validate,
            program=self._program,
            conformance=self._conformance,
            space=Space(self._space),
        )

    @functools.cached_property
    def _exact(self) -> dict[str, Any]:
        """The fields of a request for which kernels are compiled."""
        return {name: x for name, x in self._declared.fields.items() if x.kind in (str, bool)}

    @functools.cached_property
    def _spec_class(self) -> Any:
        names = [*self._config.choices(), *self._exact, "vector"]
        if clash := next((name for name in names if names.count(name) > 1), None):
            raise PluginError(f"{self.name}'s config and its signature both have {clash!r}")
        body = {"__reduce__": lambda spec: (_unpickled_spec, (self.name, attrs.asdict(spec)))}
        kind = self._config.__name__
        return attrs.make_class(kind, names, class_body=body, frozen=True, kw_only=True)

    def _spec_fields(self, spec: Any) -> dict[str, Any]:
        if isinstance(spec, self._spec_class):
            return attrs.asdict(spec)
        if not isinstance(spec, Mapping | self._config):
            raise SpecError(f"a spec of {self.name} is a mapping of its fields, not {spec!r:.60}")
        return dict(spec if isinstance(spec, Mapping) else vars(spec))

    def _validate(self, fields: Mapping[str, Any], target: Target) -> Any:
        legal: dict[str, Sequence[Any]] = {
            **{name: each.values for name, each in self._config.choices().items()},
            **{name: each.words for name, each in self._exact.items() if isinstance(each, Word)},
            **{name: (False, True) for name, x in self._exact.items() if isinstance(x, Flag)},
            "vector": _VECTORS,
        }
        known = attrs.fields_dict(self._spec_class)
        whole = {name: legal[name][0] if name in legal else "" for name in known} | dict(fields)
        for name, value in whole.items():
            if name not in known:
                raise SpecError(f"the spec has no field {name!r}; {choices(name, known)}")
            if name in legal and value not in legal[name]:
                raise SpecError(f"{name} {value!r} is not legal; {choices(value, legal[name])}")
            whole[name] = legal[name][legal[name].index(value)] if name in legal else value
        return self._spec_class(**whole)

    def _program(self, spec: Any, target: Target) -> Program:
        tile = self._tile_of(spec)
        threads = self._threads(spec) if callable(self._threads) else self._threads
        # A whole axis has one tile even if it is empty, since a reduction then still has a result.
        grid = math.prod(ceil_div(field(x), n) for x, n in tile.items() if x not in self._whole)
        most = min(2**31 - 1, target.max_grid_threads // threads)
        conditions = (
            *(
                Condition(field(x) == getattr(spec, x), f"{x} is {{{x}}}, not the spec's")
                for x in self._exact
            ),
            *(
                Condition(field(x) <= tile[x], f"{{{x}}} {x} > a tile of {tile[x]}")
                for x in self._whole
            ),
            *(
                Condition(field(x) < 2**30, f"{x} is {{{x}}}, but a work tile counts in 32 bits")
                for x in self._declared.axes
            ),
            Condition(field("vector") >= spec.vector, f"rows are not aligned to {spec.vector}"),
            Condition(grid <= most, f"it needs over {most} workgroups"),
        )
        name = self._kernel_name(spec)
        launch = Launch(
            name=name,
            build=functools.partial(self._build, name, spec, threads, target),
            grid=(grid,),
            arguments=self._declared.launch_arguments,
        )
        return Program(launches=(launch,), conditions=conditions)

    def _kernel_name(self, spec: Any) -> str:
        """Its words and choices are for people to read, and the digest tells all specs apart."""
        words = (getattr(spec, name) for name, x in self._exact.items() if isinstance(x, Word))
        chosen = (f"{name}{getattr(spec, name)}" for name in self._config.choices())
        digest = hashlib.sha256(repr(spec).encode()).hexdigest()[:8]
        return re.sub(r"\W+", "_", "_".join([self.name, *words, *chosen, digest]), flags=re.ASCII)

    def _tile_of(self, spec: Any) -> dict[str, int]:
        given, known = self._tile(spec), self._declared.axes
        tile = dict(zip(_axes(given), given.values(), strict=True))
        for axis in (*tile, *self._whole):
            if axis not in known or axis not in tile:
                raise PluginError(
                    f"{self.name}'s tile has no axis {axis!r}; {choices(axis, known)}"
                )
        return tile

    def _build(self, name: str, spec: Any, threads: int, target: Target) -> KernelDef:
        facts = attrs.asdict(spec)
        given = self._declared.inputs.parse(facts.get("inputs", ""))
        facts |= {f"inputs.{tensor}": kind for tensor, kind in given.items()}
        tensors = (
            x for x in self._declared.tensors.values() if x.name in given or not x.is_optional
        )
        dtypes = {tensor.name: evaluate(tensor.dtype, facts) for tensor in tensors}
        tile = self._tile_of(spec)
        # Views are moved along the axes of the tile, which must keep their accesses aligned.
        lasts = {x.axes[-1] for x in self._declared.tensors.values() if x.is_vectorised}
        vector = math.gcd(spec.vector, *(tile[axis] for axis in lasts & tile.keys()))
        with KernelBuilder(name, threads=threads, target=target) as builder:
            parameters = Parameters(builder, self._declared, dtypes, vector)
            assert self._body
            self._body(WorkTile(parameters, self._declared, spec, tile, self._whole), spec)
        return builder.kernel

    def _space(self, request: Any, target: Target) -> Iterator[tuple[str, Mapping[str, Term]]]:
        known = self._config.choices()
        for values in itertools.product(*(each.values for each in known.values())):
            yield self.candidates[0].name, dict(zip(known, values, strict=True))


def _unpickled_spec(family: str, fields: Mapping[str, Any]) -> Any:
    """A spec's class is in no module, so a process that compiles finds it by its family."""
    return registry().get("families", family, "family").validate(fields, None)


def family(name: str, signature: type[Signature], config: type[Config] = Config) -> FamilyBuilder:
    """Starts a family. Add its `kernel`, `candidate` and `reference`, and export its `hooks`."""
    return FamilyBuilder(name, signature, config)


def hooks(*builders: FamilyBuilder) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """A plugin's `rocke_families` and `rocke_candidates`, for these families."""

    @hookimpl
    def rocke_families() -> list[Family]:
        return [builder.family for builder in builders]

    @hookimpl
    def rocke_candidates() -> list[Candidate]:
        return [candidate for builder in builders for candidate in builder.candidates]

    return rocke_families, rocke_candidates
