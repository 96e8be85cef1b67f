"""Sweeps shapes: compiles each distinct spec once, and then scores one shape after another."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import attrs
from attrs import frozen

import rocke
from rocke import ArgumentError, LaunchError, UnsupportedError, get_target
from rocke.plugin import Family, Request
from rocke.target import Target
from rocke.tuning import (
    Point,
    emulator_for,
    family_of,
    key_of,
    local_target,
    matching_gpu,
    points_for,
    shape_of,
)
from rocke_tune._benchmark import preload_torch
from rocke_tune._building import Built, Workshop, build_all
from rocke_tune._counting import Tally
from rocke_tune._timing import Timer
from rocke_tune._trial import Scorer, Trial

_MOST_AHEAD = 6
"""Shapes whose inputs and references are made, and held, before their turn."""
_BATCH = 256
"""Shapes whose specs are listed and compiled together, before the first of them is scored."""


@frozen(kw_only=True)
class Settings:
    """`finished` has the `sweep` of each entry that need not be made again."""

    jobs: int | None
    rounds: int
    graph: bool
    counted: bool
    finished: Collection[str]


@frozen
class Compiled:
    """Progress: so many more specs are to be compiled, or have been."""

    planned: int = 0
    done: int = 0


@frozen(kw_only=True)
class Swept:
    """One shape's outcome: a new entry, or the `sweep` of a finished one, or a failure."""

    family: str
    arch: str
    shape: dict[str, Any]
    sweep: str | None = None
    entry: dict[str, Any] | None = None
    failure: str | None = None
    trials: Sequence[dict[str, Any]] = ()


def sweep(requests: Sequence[Any], settings: Settings) -> Iterator[Compiled | Swept]:
    if not settings.counted:
        preload_torch()
    groups: dict[tuple[Family, Target], list[Request]] = {}
    for request in requests:
        target = get_target(request.arch)
        on_target = attrs.evolve(request, arch=target.name)
        groups.setdefault((family_of(request), target), []).append(on_target)
    jobs = settings.jobs or len(os.sched_getaffinity(0))
    scorers = {target: _scorer(target, settings, jobs) for _, target in groups}
    for (family, target), own in groups.items():
        local = local_target(target.name)
        sweeping = _Sweep(family, local, scorers[target], settings, jobs)
        for start in range(0, len(own), _BATCH):
            yield from sweeping.run(own[start : start + _BATCH])


def _scorer(target: Target, settings: Settings, jobs: int) -> Scorer:
    if not settings.counted and (device := matching_gpu(target)):
        return Timer(device, settings.rounds, settings.graph)
    with contextlib.suppress(LaunchError):
        if (emulator := emulator_for(target)).work:
            return Tally(emulator, jobs)
    remedy = "leave --counted out" if matching_gpu(target) else "use such a GPU, or --slurm"
    raise LaunchError(f"nothing here times or counts {target.name}'s kernels; {remedy}")


@frozen
class _Sweep:
    family: Family
    target: Target
    scorer: Scorer
    settings: Settings
    jobs: int
    built: dict[Any, Built] = attrs.Factory(dict)

    def run(self, requests: Sequence[Request]) -> Iterator[Compiled | Swept]:
        pending: dict[Request, list[Point]] = {}
        specs: dict[Any, None] = {}
        for request in requests:
            try:
                points = points_for(request, self.target)
            except UnsupportedError as error:
                yield self._outcome(request, failure=str(error))
                continue
            if (digest := self._digest(request, points)) in self.settings.finished:
                yield self._outcome(request, sweep=digest)
            else:
                pending[request], known = points, len(specs)
                specs.update(dict.fromkeys(p.spec for p in points if p.spec not in self.built))
                yield Compiled(planned=len(specs) - known)
        if not pending:
            return

        workshop = Workshop(self.family, self.target, self.built)
        is_timed = self.scorer.basis == "timed"
        ahead = min(_MOST_AHEAD, -(-self.jobs // 3))
        pool = ThreadPoolExecutor(ahead)
        try:
            prepared = _Ahead(pool, self.scorer.prepare, list(pending), ahead)
            for spec, made in build_all(
                self.family, self.target, list(specs), self.jobs, is_timed=is_timed
            ):
                self.built[spec] = made
                yield Compiled(done=1)
            for request, points in pending.items():
                yield self._swept(workshop, request, points, prepared.take())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _swept(
        self, workshop: Workshop, request: Request, points: list[Point], prepared: Future[Any]
    ) -> Swept:
        trials = [Trial(p, failure=why) for p in points if (why := workshop.failure(p))]
        try:
            if usable := [point for point in points if not workshop.failure(point)]:
                trials[:0] = self.scorer.trials(workshop, request, usable, prepared.result())
        except MemoryError as error:
            return self._outcome(request, failure=f"it is too large for the memory: {error}")
        except (ArgumentError, ValueError) as error:  # NumPy's, for sizes beyond any memory
            return self._outcome(request, failure=f"it has no inputs to run on: {error}")
        rows = [self._row(trial) for trial in trials]
        if (best := trials[0]).failure:
            return self._outcome(request, failure=f"every spec failed: {best.failure}", trials=rows)
        untuned, unit = next(t for t in trials if t.point is points[0]), self.scorer.unit
        entry = {
            "family": self.family.name,
            "arch": self.target.name,
            "request": shape_of(request),
            "facts": key_of(request),
            "candidate": best.point.candidate,
            "spec": dict(best.point.fields),
            "kernel_id": best.point.kernel_id,
            "basis": self.scorer.basis,
            "device": self.scorer.device,
            unit: best.score,
            "untuned": {"kernel_id": untuned.point.kernel_id, unit: untuned.score},
            "specs": len(trials),
            "wrong": sum(trial.is_wrong for trial in trials),
            "rocke": rocke.__version__,
            "sweep": self._digest(request, points),
        }
        return self._outcome(request, entry=entry, trials=rows)

    def _row(self, trial: Trial) -> dict[str, Any]:
        point = trial.point
        row = {"kernel_id": point.kernel_id, "candidate": point.candidate, "spec": point.fields}
        if trial.failure:
            return {**row, "failure": trial.failure, "is_wrong": trial.is_wrong}
        return {**row, self.scorer.unit: trial.score, **trial.figures}

    def _outcome(self, request: Request, **fields: Any) -> Swept:
        shape = shape_of(request)
        return Swept(family=self.family.name, arch=self.target.name, shape=shape, **fields)

    def _digest(self, request: Request, points: Sequence[Point]) -> str:
        """It differs if the sweep would: in its shape, its specs, its device or its method."""
        scorer, settings = self.scorer, self.settings
        method = (settings.rounds, settings.graph) if scorer.basis == "timed" else ()
        specs = [(point.kernel_id, point.fields) for point in points]
        parts = self.family.name, key_of(request), specs, scorer.device, method, rocke.__version__
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Ahead:
    """Gives `make(item)` for each item in turn, with only a few under way or held."""

    def __init__(
        self, pool: ThreadPoolExecutor, make: Callable[[Any], Any], items: list[Any], depth: int
    ) -> None:
        self._later = (pool.submit(make, item) for item in items[depth:])
        self._begun = collections.deque(pool.submit(make, item) for item in items[:depth])

    def take(self) -> Future[Any]:
        if following := next(self._later, None):
            self._begun.append(following)
        return self._begun.popleft()
