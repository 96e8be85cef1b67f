"""Scores specs with no GPU, by the work that the busiest compute unit has. That is not a time.

The emulator runs the first workgroup of each kernel on the real shape, and its plugin weighs what
it counted: instructions, bytes, bank conflicts and spills. That is multiplied by the workgroups
that a compute unit gets, rounded up, so ragged tiles and idle units cost what they do.

That one workgroup's result cannot be compared. Each spec is first run whole on a smaller request,
with the race checker on, and compared with the reference.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from attrs import evolve

from rocke import ArgumentError, LaunchError, Plan, emulate
from rocke.expr import evaluate
from rocke.plugin import Array, Emulator, Program, Request
from rocke.testing import run_plan
from rocke.tuning import Point, family_of
from rocke_tune._building import Workshop
from rocke_tune._trial import Trial, ranked

_MARGIN = 1.05
"""Counts miss what overlaps, which a heuristic may know. A smaller gain does not unseat one."""


class Tally:
    basis, unit = "counted", "work"

    def __init__(self, emulator: Emulator, jobs: int) -> None:
        assert emulator.work
        self.device, self._work, self._jobs = emulator.name, emulator.work, jobs
        self._failures: dict[tuple[Any, Request], str | None] = {}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        family = family_of(request)
        make = (family.space and family.space.stand_ins) or family.conformance.inputs
        return make(request, np.random.default_rng(0))

    def trials(
        self,
        workshop: Workshop,
        request: Request,
        points: Sequence[Point],
        prepared: Mapping[str, Any],
    ) -> list[Trial]:
        space = workshop.family.space
        small = space.smaller(request) if space and space.smaller else request
        conformance = workshop.family.conformance

        def checked() -> Mapping[str, Any]:
            return conformance.inputs(small, np.random.default_rng(0))

        if any((point.spec, small) not in self._failures for point in points):
            expected = conformance.expect(small, checked())

        def trial(point: Point) -> Trial:
            try:
                if (point.spec, small) not in self._failures:
                    plan, inputs = workshop.plan(point, small), checked()
                    with emulate(check=True):
                        self._failures[point.spec, small] = run_plan(plan, inputs, expected)[2]
                if failure := self._failures[point.spec, small]:
                    return Trial(point, failure=failure, is_wrong=True)
                figures = self._figures(workshop, point, request, prepared)
            except ArgumentError as error:
                return Trial(point, failure=f"it cannot be checked: {error}")
            except LaunchError as error:
                return Trial(point, failure=str(error), is_wrong=True)
            return Trial(point, figures.pop("total"), figures=figures)

        pool = ThreadPoolExecutor(self._jobs)
        try:
            trials = list(pool.map(trial, points))
        finally:
            pool.shutdown(cancel_futures=True)
        first, best = trials[0], ranked(trials)[0]
        if first.score and best.score and first.score <= best.score * _MARGIN:
            return [first, *ranked(trials[1:])]
        return ranked(trials)

    def _figures(
        self, workshop: Workshop, point: Point, request: Request, inputs: Mapping[str, Array]
    ) -> dict[str, float]:
        target, plan = workshop.target, workshop.plan(point, request)
        facts = {**request.facts(), **target.facts}
        workspace = np.zeros(plan.workspace_bytes, np.int8) if plan.workspace_bytes else None
        parts: dict[str, float] = {}
        counts: Counter[str] = Counter()
        for index, binary in enumerate(workshop.binaries(point)):
            launch = point.program.launches[index]
            if not (workgroups := math.prod(evaluate(n, facts) for n in launch.grid)):
                continue
            with emulate(check=True) as emulation:
                _first_workgroup(plan, point.program, index)(**inputs, workspace=workspace)
            turns = -(-workgroups // target.compute_units)
            atoms = [atom for atom in target.mma_atoms if atom.op in binary.ops]
            spills = emulation.counters["spills"] = plan.kernels[index].resources.spills or 0
            for part, work in self._work(emulation.counters, atoms).items():
                parts[part] = parts.get(part, 0) + work * turns
            counts.update(workgroups=workgroups, turns=turns, spills=spills)
        return {"total": sum(parts.values()), **parts, **counts}


def _first_workgroup(plan: Plan, program: Program, index: int) -> Plan:
    """A plan that runs only the first workgroup of one of its kernels."""
    program = evolve(program, launches=(evolve(program.launches[index], grid=(1,)),))
    return evolve(plan, kernels=plan.kernels[index : index + 1], program=program)
