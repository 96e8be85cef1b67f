"""A function that is called like an operator: checked, specialised, tuned, compiled and cached."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from attrs import evolve

from rocke._compile._kernels import compiled_kernels
from rocke._dispatch._compiled import add_selection
from rocke._dispatch._selector import given_candidate
from rocke._dispatch._table_index import TableIndex
from rocke._dispatch._verdicts import judge, program_of
from rocke._errors import ArgumentError, PluginError, SpecError, choices
from rocke._fork import no_fork
from rocke._kernel import _check
from rocke._kernel._annotations import constants_of, signature_of
from rocke._kernel._tuning import Tuner
from rocke._registry import add_own_family, registry
from rocke._runtime._devices import compute_units_of, get_target, with_compute_units
from rocke._runtime._launch import require_device
from rocke._runtime._plan import Arguments, Plan
from rocke._runtime._replay import Outcome, Replayer
from rocke._runtime._serving import require_compiling
from rocke.family import Choice, Config, FamilyBuilder, hooks
from rocke.family._specs import WAVES
from rocke.plugin import Call, Family
from rocke.target import Target

_Space = Mapping[str, Sequence[Any]]


class Kernel:
    """What `@rocke.kernel` makes of a function. Call it as the function is declared.

    A call takes NumPy arrays, or any library's tensors on a GPU, with any strides. It checks their
    types and sizes, allocates the outputs that are not passed, and returns all the outputs. It also
    takes `waves=` to state the workgroup's size, and `arch=`, `stream=` and `workspace=`.

    The function is compiled for its constants, the arrays' types, and how the arrays lie.
    """

    def __init__(
        self, function: Callable[..., Any], tune: _Space | Sequence[Mapping[str, Any]]
    ) -> None:
        if not inspect.isfunction(function):
            raise PluginError(f"a kernel is a function, not {function!r:.60}; pass `tune` by name")
        self._function, self.signature = function, signature_of(function)
        self._constants = constants_of(function)
        self._space = self._configurations(tune)
        self._positional = [
            x for x in inspect.signature(function).parameters if x not in self._constants
        ]
        self._tuner, self._replayer = Tuner(function), Replayer()
        self._family: Family | None = None
        functools.update_wrapper(self, function)

    def __repr__(self) -> str:
        return f"<Kernel {self._function.__name__}>"

    def _configurations(self, tune: _Space | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        if isinstance(tune, Mapping):
            if not all(
                isinstance(x, Sequence) and x and not isinstance(x, str) for x in tune.values()
            ):
                raise PluginError(f"`tune` has a list of values for each constant, not {tune!r}")
            tune = [dict(zip(tune, x, strict=True)) for x in itertools.product(*tune.values())]
        known = [*self._constants, WAVES]
        for name in (name for each in tune for name in each if name not in known):
            raise PluginError(f"`tune` has {name!r}, which follows no `*`; {choices(name, known)}")
        return [dict(each) for each in tune] or [{}]

    def _choices(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The constants to choose from: the call's, or else the tuned ones, or the defaults."""
        every = (self._constants | each | dict(given) for each in self._space)
        found = list({repr(each): each for each in every}.values())
        for name in (x for each in found for x in each if each[x] is inspect.Parameter.empty):
            raise ArgumentError(
                f"{self!r} needs the constant {name}; pass it, or give it a default"
            )
        return found

    def _builder(self, name: str, options: Sequence[Mapping[str, Any]]) -> FamilyBuilder:
        names = dict.fromkeys(name for each in options for name in each)
        values = {x: tuple(dict.fromkeys(each.get(x, 0) for each in options)) for x in names}
        body = {name: Choice(each, is_open=True) for name, each in values.items()}
        builder = FamilyBuilder(name, self.signature, type("Constants", (Config,), body))
        builder.kernel(self._function)
        return builder

    def _private(self, options: Sequence[Mapping[str, Any]]) -> Family:
        """The family behind its calls, which no registry has."""
        if not self._family:
            self._family = self._builder(self._function.__name__, options).family_with(None)
        return self._family

    def _named(
        self, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's arguments by name, and apart from them its constants."""
        if len(arguments) > len(self._positional):
            raise ArgumentError(
                f"{self!r} takes {self._positional}, not {len(arguments)} arguments"
            )
        given, constants = dict(zip(self._positional, arguments, strict=False)), dict[str, Any]()
        for name, value in named.items():
            if name in given:
                raise ArgumentError(f"{self!r} is given {name} twice")
            (constants if name in self._constants or name == WAVES else given)[name] = value
        return given, constants

    def __call__(
        self,
        *arguments: Any,
        arch: str | None = None,
        stream: object = None,
        workspace: Any = None,
        **named: Any,
    ) -> Any:
        def run() -> Outcome:
            plan, call, bound, is_tuned = self._prepare(arguments, named, arch, stream, workspace)
            outcome = plan._execute(call, bound, None)
            if is_tuned or not outcome.recipe:  # Another shape may have another winner.
                return evolve(outcome, recipe=None)
            family, constants = plan._family, self._choices(self._named(arguments, named)[1])[0]
            advice = {given_candidate(family): TableIndex(())}
            choose = functools.partial(
                add_selection, family=family, target=plan.target, advice=advice, given=constants
            )
            return evolve(outcome, recipe=evolve(outcome.recipe, add_choice=choose, conditions=()))

        given, constants = self._named(arguments, named)
        context = registry(), arch, *given, *map(repr, constants.items())
        return self._replayer(context, (*given.values(), workspace), stream, run)

    def plan(self, *arguments: Any, arch: str | None = None, **named: Any) -> Plan:
        """What a call would run. It has the `spec`, and the `kernels` with their assembly."""
        return self._prepare(arguments, named, arch, None, None)[0]

    def explain(self, *arguments: Any, arch: str | None = None, **named: Any) -> str:
        """What a call would run, and all that was inferred for it."""
        plan = self.plan(*arguments, arch=arch, **named)
        fields = plan._family.spec_fields(plan.spec)
        chosen = ", ".join(f"{name}={fields[name]!r}" for name in self._constants)
        notes = "".join(f"\n  {note}" for note in plan._program.notes)
        return f"{self._function.__name__}({chosen}) on {plan.target.name}:{notes}"

    @no_fork()
    def _prepare(
        self,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        arch: str | None,
        stream: object,
        workspace: Any,
    ) -> tuple[Plan, Call, Arguments, bool]:
        given, constants = self._named(arguments, named)
        family = self._private(options := self._choices(constants))
        bound = Arguments.of(family, (), given, workspace, stream)
        device = bound.place.device
        target = get_target(device.arch if arch is None and device else arch)
        require_device(bound.place, target)
        target = with_compute_units(target, compute_units_of(target, device))
        call = next(iter(family.bind(None, target.name, **bound.named)))
        plan = self._tuner.best(
            options, functools.partial(plan_of, family, call.request, target), call, bound, target
        )
        return plan, call, bound, len(options) > 1

    def check(
        self,
        reference: Callable[..., Any],
        *arguments: Any,
        archs: str | Sequence[str] = "all",
        sizes: _Space | None = None,
        ulps: float = 1,
        tolerance: float | None = None,
        tuned: bool = False,
        **named: Any,
    ) -> _check.Report:
        """Compiles it for each arch, and compares it with a reference. It needs no GPU.

        It runs on the emulator with the checker on, or on a GPU for an arch that has no emulator.
        The report also has each kernel's registers, spills and bank conflicts.

        Args:
            reference: A NumPy function that takes inputs and scalars by their names, with floats
                in float64, and returns the outputs.
            arguments, named: As for a call. With no arrays, it makes random ones of each type that
                the tensors may have, in sizes that fill the tiles, cut them, and allow no vectors.
            sizes: Values for each axis in place of those. The n-th case has the n-th of each.
            ulps: By how many units in the last place of its type a result may be off.
            tolerance: By what share of the largest result it may be off too. By default, the
                rounding error of the narrowest float that the kernel computes in.
            tuned: Checks every choice of `tune`, and not only the first that each arch can run.

        Raises:
            CheckError: A result is wrong, or the checker found a fault. Its text is the report.
        """
        given, constants = self._named(arguments, named)
        family = self._private(options := self._choices(constants))
        outline = self._builder(family.name, options).specs.outline
        suite = _check.Suite(family, outline, reference, given, sizes or {}, ulps, tolerance)
        return suite.run(_check.targets_named(archs), options, plan_of, is_each=tuned)

    def family(
        self,
        reference: Callable[..., Any],
        *,
        name: str | None = None,
        sizes: _Space | None = None,
        ulps: float = 1,
        tolerance: float | None = None,
    ) -> FamilyBuilder:
        """Makes it a family, which dispatch, tuning tables, bundles and torch ops can serve.

        This process knows the family from now on. So do the commands, if `ROCKE_KERNELS` names the
        file, or if a plugin exports `rocke.family.hooks` of it. The arguments are as for `check`.
        """
        options = self._choices({})
        builder = self._builder(name or self._function.__name__, options)
        if sizes is None or tolerance is None:
            outline = builder.specs.outline
            sizes = _check.sizes_for(self.signature, outline, sizes or {})
            tolerance = _check.tolerance_for(outline) if tolerance is None else tolerance
        builder.reference(sizes=sizes, ulps=ulps, tolerance=tolerance)(reference)
        smallest = min(
            options, key=lambda each: math.prod(x for x in each.values() if type(x) is int and x)
        )
        builder.add_candidate("first", "its first constants", options[0], 10)
        if smallest is not options[0]:
            builder.add_candidate("smallest", "its smallest constants", smallest, 20)
        families, candidates = hooks(builder)
        plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
        add_own_family(builder.name, plugin)
        return builder


def plan_of(family: Family, request: Any, target: Target, constants: Mapping[str, Any]) -> Plan:
    """Raises `SpecError` if those constants cannot serve the request on that target."""
    verdict = judge(family, given_candidate(family), [], request, target, constants)
    if verdict.reason:
        raise SpecError(f"{family.name} on {target.name}: {verdict.reason}")
    require_compiling(family.name)
    return Plan(
        request=request,
        spec=verdict.spec,
        target=target,
        kernels=compiled_kernels(family, verdict.spec, target, None),
        family=family,
        program=program_of(family, verdict.spec, target),
    )


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, tune: _Space | Sequence[Mapping[str, Any]] = ()
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = None, /, *, tune: Any = ()) -> Any:
    """Makes a `Kernel` of a function that is written in `rocke.dsl`.

    Its parameters are tensors, such as `x: In["row col", f16]`; scalars, which are an `int`, an
    `i64`, a `float` or a `bool`; and after a `*`, constants that it is compiled for.

    Args:
        tune: Values to try for some constants, and for `waves`; or a list of whole choices. On a
            GPU, the first call of each size times them all, and the winner is kept on disk.
            Elsewhere the first that the arch can run is used.
    """
    return functools.partial(Kernel, tune=tune) if function is None else Kernel(function, tune)
