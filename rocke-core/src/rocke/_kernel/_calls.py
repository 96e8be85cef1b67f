"""From a kernel's call to its plan: binding, choosing among the constants, and compiling."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from rocke._compile._kernels import compiled_kernels
from rocke._dispatch._compiled import add_selection
from rocke._dispatch._selector import given_candidate
from rocke._dispatch._table_index import TableIndex
from rocke._dispatch._verdicts import judge, program_of
from rocke._errors import CapacityError, SpecError
from rocke._fork import no_fork
from rocke._kernel._constants import Fields
from rocke._kernel._tuning import Tuner, first_legal, size_class
from rocke._registry import registry
from rocke._runtime._devices import (
    compute_units_of,
    get_target,
    is_on_gpu,
    with_compute_units,
)
from rocke._runtime._launch import require_device
from rocke._runtime._plan import Arguments, Plan
from rocke._runtime._replay import Outcome, Replayer
from rocke._runtime._serving import require_compiling
from rocke.family import FamilyBuilder
from rocke.plugin import Call
from rocke.target import Target


class Prepared(NamedTuple):
    plan: Plan
    constants: Fields
    call: Call
    arguments: Arguments


class Caller:
    """Serves the calls that give the same constants, by a family that no registry has.

    Attributes:
        options: What those calls leave to choose from.
    """

    def __init__(
        self, builder: FamilyBuilder, options: Sequence[Fields], function: Callable[..., Any]
    ) -> None:
        self.builder, self.options, self.family = builder, options, builder.family_with(None)
        self._tuner, self._replayer = Tuner(function, options), Replayer()
        self._tensors = builder.signature.declared.keywords
        self._too_large: dict[tuple[Any, Target], str] = {}

    def __call__(
        self, given: Mapping[str, Any], arch: str | None, stream: object, workspace: Any
    ) -> Any:
        # The replayer tells by the first value whether they are torch's.
        if (first := next(iter(given), "")) not in self._tensors or given[first] is None:
            given = {**{x: given[x] for x in self._tensors if given.get(x) is not None}, **given}
        context: tuple[Any, ...] = registry(), arch, *given
        if len(self.options) > 1 and (torch := sys.modules.get("torch")):
            forms = [(x.shape, x.stride()) for x in given.values() if isinstance(x, torch.Tensor)]
            context += (_size_classes(*forms),)
        run = functools.partial(self._run, given, arch, stream, workspace)
        return self._replayer(context, (*given.values(), workspace), stream, run)

    def _run(self, *arguments: Any) -> Outcome:
        plan, constants, call, bound = self.prepare(*arguments)
        outcome = plan._execute(call, bound, None)
        assert outcome.recipe
        advice = {given_candidate(self.family): TableIndex(())}
        choose = functools.partial(
            add_selection, family=self.family, target=plan.target, advice=advice, given=constants
        )
        return evolve(outcome, recipe=evolve(outcome.recipe, add_choice=choose, conditions=()))

    @no_fork()
    def prepare(
        self, given: Mapping[str, Any], arch: str | None, stream: object, workspace: Any
    ) -> Prepared:
        bound = Arguments.of(self.family, (), given, workspace, stream)
        device = bound.place.device
        target = get_target(device.arch if arch is None and device else arch)
        require_device(bound.place, target)
        target = with_compute_units(target, compute_units_of(target, device))
        call = next(iter(self.family.bind(None, target.name, **bound.named)))
        planner = functools.partial(self.plan, call.request, target)
        if len(self.options) > 1 and is_on_gpu(target):
            constants, plan = self._tuner.best(planner, call, bound, target)
        else:
            constants, plan = first_legal(self.options, planner)
        return Prepared(plan, constants, call, bound)

    def plan(self, request: Any, target: Target, constants: Fields) -> Plan:
        """Raises `SpecError` if those constants cannot serve the request on that target."""
        family = self.family
        verdict = judge(family, given_candidate(family), [], request, target, constants)
        if not (reason := verdict.reason or self._too_large.get((verdict.spec, target))):
            require_compiling(family.name)
            try:
                kernels = compiled_kernels(family, verdict.spec, target, None)
            except CapacityError as error:
                reason = self._too_large[verdict.spec, target] = str(error)
        if reason:
            raise SpecError(f"{family.name} on {target.name}: {reason}")
        return Plan(
            request=request,
            spec=verdict.spec,
            target=target,
            kernels=kernels,
            family=family,
            program=program_of(family, verdict.spec, target),
        )


@functools.lru_cache(maxsize=1024)
def _size_classes(*forms: tuple[Sequence[int], Sequence[int]]) -> str:
    """It keeps a template, which has one winner, from serving sizes that may have another."""
    return repr([size_class(*form) for form in forms])
