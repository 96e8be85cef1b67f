"""Runs a family's conformance cases, and tries plugins uninstalled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from attrs import frozen

from rocke._dispatch._choice import Choice, dispatch, family_of
from rocke._plugins import Source
from rocke._registry import Registry, installed_sources, registry, using
from rocke._runtime._comparison import run_plan
from rocke._runtime._devices import get_target
from rocke.plugin import Case


@frozen(kw_only=True)
class Outcome:
    """How a case went.

    Attributes:
        error: The largest difference from the float64 result.
        scale: The largest finite value in the float64 result.
        worst: The largest difference as a share of that element's tolerance.
        seconds: The kernels' time in each repeat.
        failure: What was wrong, if anything.
    """

    choice: Choice
    error: float
    scale: float
    worst: float
    seconds: tuple[float, ...]
    failure: str | None


def cases(family: str, arch: str | None = None) -> list[Case]:
    """An installed family's conformance cases for one target."""
    return list(registry().get("families", family, "family").conformance.cases(get_target(arch)))


def run_case(
    case: Case, *, seed: int = 0, compiler: str | None = None, repeats: int = 0
) -> Outcome:
    """Dispatch, compile and run a case, and compare its results with the family's reference.

    A change to the arrays' buffers anywhere outside the results is a failure too. A right
    kernel is then timed `repeats` times.
    """
    conformance, random = family_of(case.request).conformance, np.random.default_rng(seed)
    choice = dispatch(case.request, candidate=case.candidate, spec=case.spec)
    plan = choice.compile(compiler=compiler)
    inputs = case.inputs(random) if case.inputs else conformance.inputs(case.request, random)
    expected = conformance.expect(case.request, inputs)
    error, worst, failure = run_plan(plan, inputs, expected)
    seconds = tuple(plan.time(**inputs, repeats=repeats)) if repeats and not failure else ()
    scale = max(np.abs(e.values[np.isfinite(e.values)]).max(initial=0) for e in expected)
    return Outcome(
        choice=choice,
        error=error,
        scale=float(scale),
        worst=worst,
        seconds=seconds,
        failure=failure,
    )


@contextlib.contextmanager
def use_plugins(plugins: Mapping[str, Any], *, installed: bool = True) -> Iterator[None]:
    """Add plugins, by made-up distribution name, to the installed ones or in their place.

    A plugin is a module or any other object with hooks. This affects every thread.
    """

    def source(name: str) -> Source:
        return Source(name, lambda: plugins[name])

    with using(Registry([*(installed_sources() if installed else ()), *map(source, plugins)])):
        yield


def seed_hypothesis() -> None:
    """Makes Hypothesis draw the same examples in every run. Call it from a `conftest.py`.

    It also stops Hypothesis from shrinking a failure, which would compile kernels for minutes.
    """
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "rocke",
        derandomize=True,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=[
            HealthCheck.function_scoped_fixture,
            HealthCheck.too_slow,
            HealthCheck.filter_too_much,
        ],
    )
    settings.load_profile("rocke")
