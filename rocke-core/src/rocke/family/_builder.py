"""Makes a `Family` from a signature: whole from a kernel and a reference, or from its parts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

from rocke._errors import PluginError
from rocke._registry import registry
from rocke.expr import Expr, Term, field
from rocke.family._binding import binder
from rocke.family._config import Config
from rocke.family._reference import conformance_of
from rocke.family._signature import Signature
from rocke.plugin import Candidate, Conformance, Family, Space, hookimpl
from rocke.target import Target

if TYPE_CHECKING:
    from rocke.family._specs import Specs

F = TypeVar("F", bound=Callable[..., Any])

ArrayLike: TypeAlias = Any
"""In a family's functions, a NumPy array or a tensor on a GPU."""

DTypeLike: TypeAlias = Any
"""In a family's functions, an element type in any spelling."""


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


class _TargetFacts:
    """Gives a candidate each fact of the target as an expression."""

    def __getattr__(self, name: str) -> Expr:
        return field(f"target.{name}")


class FamilyBuilder:
    """A family in `rocke.dsl`. Its decorators add the parts, and calling it runs the operator."""

    def __init__(
        self, name: str, signature: type[Signature], config: type[Config], *, is_pure: bool = False
    ) -> None:
        self.name, self.signature, self.config = name, signature, config
        if "alignment" in {*signature.declared.fields, *signature.declared.facts}:
            raise PluginError(f"{name}'s problem has its own 'alignment'; use another name")
        self.candidates: list[Candidate] = []
        self._functions: list[Callable[..., Any]] = []
        self._is_pure = is_pure
        self.conformance: Conformance | None = None

    def __call__(self, /, *arrays: Any, **options: Any) -> Any:
        """Dispatches, compiles and launches, as `rocke.run` does."""
        from rocke._dispatch._run import run  # Dispatch alone should not pay for all that.

        registry().require_own(self.name, self.signature)
        return run(self.name, *arrays, **options)

    def kernel(self, function: F) -> F:
        """Adds a kernel: a function in `rocke.dsl`, as for `@rocke.kernel`.

        It takes, by their names, whichever of the tensors, the fields and the config's choices it
        wants, or the whole `config`. A choice named `waves` states how many waves do the math.
        Several kernels run in the order in which they are added. One that stores nothing for some
        constants is then not launched.
        """
        from rocke._trace._rewrite import inline  # A family with no such kernel need not load it.

        self._functions.append(inline(function))
        return function

    @functools.cached_property
    def specs(self) -> Specs:
        from rocke.family._specs import Specs

        if not self._functions:
            raise PluginError(f"the family {self.name} needs a kernel")
        return Specs(self.name, self.signature, self.config, self._functions)

    @overload
    def candidate(self, function: F, *, rank: Term = 10) -> F: ...
    @overload
    def candidate(self, *, rank: Term) -> Callable[[F], F]: ...
    def candidate(self, function: Any = None, *, rank: Term = 10) -> Any:
        """Adds a candidate: a function from the signature and the target to a config.

        It runs once, on expressions, and its docstring describes it. The lowest rank wins.
        """
        if function is None:
            return functools.partial(self.candidate, rank=rank)
        config = function(self.signature, _TargetFacts())
        if not isinstance(config, self.config):
            wanted = self.config.__name__
            raise PluginError(f"the candidate {function.__name__} gave {config!r}, not a {wanted}")
        description = (inspect.getdoc(function) or function.__name__).rstrip(".")
        spec = {name: getattr(config, name) for name in config.choices()}
        self.add_candidate(function.__name__, description[:1].lower() + description[1:], spec, rank)
        return function

    def add_candidate(
        self, name: str, description: str, spec: Mapping[str, Term], rank: Term
    ) -> None:
        own = Candidate(name=name, family=self.name, description=description, spec=spec, rank=rank)
        self.candidates.append(own)

    def reference(
        self,
        *,
        sizes: Mapping[str, Sequence[Any]] = {},
        cases: Sequence[Signature] = (),
        ulps: float = 1,
        tolerance: float = 0,
    ) -> Callable[[F], F]:
        """Adds the reference: a function of inputs in float64 and of fields, by their names.

        It returns every output, the optional ones too. 4-bit tensors come and go unpacked.

        Args:
            sizes: Values to test for each size, and for any other field. The commands take their
                defaults from the last ones.
            cases: In place of `sizes`, just the requests to test, where every combination of the
                words, flags and optional tensors would be too many.
            ulps: How many units in the last place of its type a result may be off.
            tolerance: By what share of the largest result it may be off too, if that is more than
                arithmetic in fp32 allows.
        """

        def add(function: F) -> F:
            self.conformance = conformance_of(
                self.signature, function, sizes, ulps, tolerance, requests=cases
            )
            return function

        return add

    @functools.cached_property
    def family(self) -> Family:
        if not (self._functions and self.conformance and self.candidates):
            raise PluginError(f"the family {self.name} needs a kernel, a candidate and a reference")
        return self.family_with(self.conformance)

    def family_with(self, conformance: Any) -> Family:
        return family_from(
            self.name,
            self.signature,
            spec_fields=self.specs.fields_of,
            inferred=self.specs,
            validate=self.specs.validate,
            program=self.specs.program,
            conformance=conformance,
            space=Space(self._space),
            is_pure=self._is_pure,
        )

    def _space(self, request: Any, target: Target) -> Iterator[tuple[str, Mapping[str, Term]]]:
        return ((self.candidates[0].name, fields) for fields in self.config.space())


def family(
    name: str, signature: type[Signature], config: type[Config] = Config, *, is_pure: bool = False
) -> FamilyBuilder:
    """Starts a family. Add its `kernel`, `candidate` and `reference`, and export its `hooks`.

    Args:
        is_pure: As for `rocke.plugin.Family`: the cache on disk may serve its kernels untraced.
    """
    return FamilyBuilder(name, signature, config, is_pure=is_pure)


def hooks(*builders: FamilyBuilder) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """A plugin's `rocke_families` and `rocke_candidates`, for these families."""

    @hookimpl
    def rocke_families() -> list[Family]:
        return [builder.family for builder in builders]

    @hookimpl
    def rocke_candidates() -> list[Candidate]:
        return [candidate for builder in builders for candidate in builder.candidates]

    return rocke_families, rocke_candidates
