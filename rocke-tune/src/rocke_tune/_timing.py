"""Scores specs by their time on a GPU.

Each is checked on the whole shape, and timed for a few rounds. The least of many noisy times is
too low, so the best few and dispatch's own choice are then timed afresh, and that decides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocke import ArgumentError, LaunchError
from rocke.plugin import Device, Expected, Request
from rocke.tuning import Point, family_of
from rocke_tune._benchmark import Testbed, import_torch, interleaved
from rocke_tune._building import Workshop
from rocke_tune._trial import Trial, ranked

_HEATS, _FINALISTS = 3, 5

_Prepared = tuple[Mapping[str, Any], Sequence[Expected]]


class Timer:
    basis, unit = "timed", "seconds"

    def __init__(self, device: Device, rounds: int, graph: bool) -> None:
        self.device, self._ordinal, self._rounds = device.name, device.ordinal, rounds
        self._torch = import_torch()
        self._time = functools.partial(interleaved, self._torch, graph=graph)

    def prepare(self, request: Request) -> _Prepared:
        conformance = family_of(request).conformance
        inputs = conformance.inputs(request, np.random.default_rng(0))
        return inputs, conformance.expect(request, inputs)

    def trials(
        self, workshop: Workshop, request: Request, points: Sequence[Point], prepared: _Prepared
    ) -> list[Trial]:
        try:
            with self._torch.cuda.device(self._ordinal):
                sides, failed = self._checked(workshop, request, points, prepared)
                return [*self._race(points, sides), *failed]
        except self._torch.cuda.OutOfMemoryError as error:
            raise MemoryError(f"on the GPU: {str(error).partition('. ')[2][:60]}") from None

    def _checked(
        self, workshop: Workshop, request: Request, points: Sequence[Point], prepared: _Prepared
    ) -> tuple[dict[str, Callable[[], Any]], list[Trial]]:
        """The calls that are right, by their point's index; and the trials of the others."""
        torch, testbed = self._torch, Testbed(self._torch, *prepared)
        plans = [workshop.plan(point, request) for point in points]
        size = max(plan.workspace_bytes for plan in plans)
        workspace = torch.empty(size, dtype=torch.int8, device="cuda") if size else None
        sides: dict[str, Callable[[], Any]] = {}
        failed = []
        for index, (point, plan) in enumerate(zip(points, plans, strict=True)):
            if workspace is not None:
                workspace.fill_(-1)
            try:
                worst = testbed.check(plan, workspace=workspace)
            except (ArgumentError, LaunchError) as error:  # such as for too many registers
                failed.append(Trial(point, failure=f"it does not launch: {error}"))
                continue
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:  # the process cannot use the GPU after a fault
                raise LaunchError(f"{point.kernel_id} failed on {request}: {error}") from None
            if worst > 1:
                failure = f"an error is {worst:.3g} times its tolerance"
                failed.append(Trial(point, failure=failure, is_wrong=True))
            else:
                sides[str(index)] = functools.partial(plan, **testbed.inputs, workspace=workspace)
        return sides, failed

    def _race(self, points: Sequence[Point], sides: Mapping[str, Callable[[], Any]]) -> list[Trial]:
        heats = self._time(sides, _HEATS, warm_up=1)
        fastest = sorted(heats, key=heats.__getitem__)[:_FINALISTS]
        final = self._time({i: s for i, s in sides.items() if i in (*fastest, "0")}, self._rounds)
        others = {index: seconds for index, seconds in heats.items() if index not in final}
        return [
            trial
            for times, rounds in ((final, self._rounds), (others, _HEATS))
            for trial in ranked(
                [Trial(points[int(i)], t, figures={"rounds": rounds}) for i, t in times.items()]
            )
        ]
