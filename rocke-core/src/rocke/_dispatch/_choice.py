"""Dispatch: from a request to the spec that serves it, with the reasons."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attrs import define, field

from rocke._dispatch._selector import Selector, given_candidate, selector_for
from rocke._dispatch._verdicts import Verdict, heuristics_of, judge, program_of
from rocke._errors import PluginError, SpecError, UnsupportedError
from rocke._fork import no_fork
from rocke._registry import Registry, registry, using, warn_once
from rocke._runtime._devices import get_target, usual_target, with_compute_units
from rocke.ir import KernelDef
from rocke.plugin import Family, Launch, Program, Request
from rocke.target import Target

if TYPE_CHECKING:
    from rocke._runtime._plan import Plan

RECORD_SHAPES = "ROCKE_RECORD_SHAPES"


@define(eq=False, repr=False)
class Choice:
    """What dispatch chose. It cannot be changed, and works out its reasons when they are read."""

    _selector: Selector
    _request: Request
    _candidate: str
    _spec: Any
    _verdicts: tuple[Verdict, ...] = ()
    _is_pinned: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"Choice(request={self.request!r}, target={self.target!r})"

    @property
    def request(self) -> Request:
        return self._request

    @property
    def target(self) -> Target:
        return self._selector.target

    @property
    def candidate(self) -> str:
        return self._candidate

    @property
    def spec(self) -> Any:
        return self._spec

    @property
    def is_pinned(self) -> bool:
        """Whether the caller gave the spec, so that no similar kernel of a bundle may stand in."""
        return self._is_pinned

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """How each candidate fared, with the winner first."""
        if not self._verdicts:
            plugins = self._selector.plugins
            with no_fork(), contextlib.nullcontext() if plugins is registry() else using(plugins):
                self._verdicts = tuple(self._selector.verdicts(self.request))
        return self._verdicts

    @property
    def kernel_id(self) -> str:
        """The same for all the requests that one set of compiled kernels serves."""
        return kernel_id(self._program, self.target)

    @property
    def explanation(self) -> str:
        """What won, and why each other candidate lost."""
        lines = [f"{self._family.name} on {self.target.name}: {self.kernel_id}"]
        for verdict in self.verdicts:
            if verdict is self.verdicts[0]:
                outcome = f"chosen with rank {verdict.rank}"
            elif verdict.reason:
                outcome = f"declined: {verdict.reason}"
            else:
                outcome = f"lost with rank {verdict.rank}"
            advice = f"; tuned by {', '.join(verdict.heuristics)}" if verdict.heuristics else ""
            lines.append(f"  {verdict.candidate}: {outcome} ({verdict.description}{advice})")
        lines += (f"  note: {note}" for note in self._program.notes)
        return "\n".join([*lines, *(f"  warning: {problem}" for problem in self._problems)])

    @property
    def _problems(self) -> tuple[str, ...]:
        selector, skipped = self._selector, _skipped(self._selector, self.verdicts)
        return *selector.plugins.problems, *selector.rules.faults.values(), *skipped

    @property
    def _family(self) -> Family:
        return self._selector.family

    @property
    def _program(self) -> Program:
        return program_of(self._family, self.spec, self.target)

    @property
    @no_fork()
    def shape_line(self) -> str:
        """The request as a line of a file of shapes, for `rocke bundle` or `rocke warm`."""
        from rocke._dispatch._shapes import exact_line

        return exact_line(self._selector, self.request)

    @no_fork()
    def build(self) -> tuple[KernelDef, ...]:
        """The IR of the kernels, in launch order."""
        return tuple(launch.build() for launch in self._program.launches)

    @no_fork()
    def compile(self, *, compiler: str | None = None) -> Plan:
        """Find the kernels in a bundle that is served, in memory or on disk; or compile them."""
        from rocke._compile._kernels import plan_for  # Dispatch alone should not pay for all that.

        return plan_for(self, self._family, self._program, compiler)


def main_launch(program: Program) -> Launch:
    """The others are named after it."""
    return min(program.launches, key=lambda launch: len(launch.name))


def kernel_id(program: Program, target: Target) -> str:
    return f"{target.name}/{main_launch(program).name}"


def families() -> dict[str, Family]:
    """The installed ones, by name."""
    return {family.name: family for family in registry().all("families")}


def family_of(request: object) -> Family:
    """The installed family that takes the request's class, or else its nearest ancestor."""
    kind: type = type(request)
    return _family_for(registry(), kind)


@functools.lru_cache(maxsize=256)
def _family_for(plugins: Registry, kind: type) -> Family:
    installed: list[Family] = plugins.so_far("families")
    if not any(family.request is kind for family in installed):
        installed = plugins.all("families")
    for ancestor in kind.__mro__:
        found = [family for family in installed if family.request is ancestor]
        if len(found) > 1:
            both = " and ".join(plugins.owner("families", family.name) for family in found)
            raise PluginError(f"{both} both have a family for {ancestor.__name__}; uninstall one")
        if found:
            return found[0]
    known = ", ".join(family.request.__name__ for family in installed) or "none"
    lines = [f"no installed family takes a {kind.__name__}; the known requests: {known}"]
    raise UnsupportedError("\n".join(lines + plugins.problems))


def dispatch(
    request: Request,
    *,
    candidate: str | None = None,
    spec: object = None,
    compute_units: int | None = None,
) -> Choice:
    """Choose the kernels for a request. This needs no GPU and compiles nothing.

    Args:
        candidate: Consider this one alone.
        spec: A spec, or a mapping of its fields, to use in place of the candidates. With
            `candidate`, fields to replace in that one's spec.
        compute_units: Choose for a card or a partition with so many. By default it is the count
            of the local GPU of that arch, or if there is none, the target's.

    Raises:
        UnsupportedError: Every candidate declined.
        SpecError: `spec` is not legal on the target, or not for this request.
    """
    kind: type = type(request)
    family = _family_for(plugins := registry(), kind)
    if compute_units is None:
        target = usual_target(plugins, request.arch)
    else:
        target = with_compute_units(get_target(request.arch), compute_units)
    if candidate is None and spec is None:
        return _best(plugins, family, target, request)
    return _given(selector_for(plugins, family, target), request, candidate, spec)


@no_fork()
def _given(selector: Selector, request: Request, candidate: str | None, spec: object) -> Choice:
    plugins, family, target = selector.plugins, selector.family, selector.target
    if candidate is None:
        only, heuristics = given_candidate(family), []
    else:
        only = plugins.get("candidates", f"{family.name}.{candidate}", "candidate")
        if only not in selector.rules.candidates:
            raise PluginError(selector.rules.faults[only])
        heuristics = heuristics_of(plugins, only, target)
    given = {} if spec is None else family.spec_fields(spec)
    verdict = judge(family, only, heuristics, request, target, given)
    if verdict.reason and spec is not None:
        raise SpecError(verdict.reason)
    return _choose(selector, request, [verdict], is_pinned=spec is not None)


@functools.lru_cache(maxsize=4096)
def _best(plugins: Registry, family: Family, target: Target, request: Request) -> Choice:
    selector = selector_for(plugins, family, target)
    if path := os.environ.get(RECORD_SHAPES):
        with no_fork():
            from rocke._dispatch._shapes import exact_line, record  # Few processes record.

            record(path, exact_line(selector, request))
    if winner := selector.winner(request):
        return Choice(selector, request, winner[1], winner[2])
    with no_fork():
        return _choose(selector, request, selector.verdicts(request))


def _choose(
    selector: Selector, request: Request, verdicts: Sequence[Verdict], *, is_pinned: bool = False
) -> Choice:
    if not verdicts or verdicts[0].reason:
        reasons = {verdict.candidate: verdict.reason or "" for verdict in verdicts}
        name, arch = selector.family.name, selector.target.name
        lines = [f"no {name} candidate serves this request on {arch}:"]
        lines += [*map(": ".join, reasons.items()), *selector.plugins.problems]
        lines += selector.rules.faults.values()
        raise UnsupportedError("\n  ".join(lines), reasons)
    for why in _skipped(selector, verdicts):
        warn_once(why)
    best = verdicts[0]
    return Choice(selector, request, best.candidate, best.spec, (*verdicts,), is_pinned=is_pinned)


def _skipped(selector: Selector, verdicts: Sequence[Verdict]) -> tuple[str, ...]:
    """Why each tuned entry that is not followed is not."""
    return *selector.homeless, *(why for verdict in verdicts for why in verdict.skipped)
