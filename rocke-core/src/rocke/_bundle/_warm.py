"""Warming up: compiles ahead every kernel that some requests, ranges and files of shapes reach."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rocke._compile._counts import shared_spec
from rocke._compile._workers import load, precompile
from rocke._dispatch._choice import Choice, dispatch, family_of
from rocke._dispatch._ranges import RequestRange
from rocke._runtime._serving import served_plan
from rocke._shape_files import read_shapes
from rocke.plugin import Request

_Source = Request | RequestRange | str | os.PathLike[str]
Requests = Iterable[_Source] | RequestRange | os.PathLike[str]
"""Requests, ranges of them, and paths of files of shapes; or one range or path."""

_log = logging.getLogger("rocke")


def warm_up(
    requests: Requests,
    *,
    jobs: int | None = None,
    compute_units: int | Sequence[int] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[str, ...]:
    """Compile every kernel that these requests can reach, so that no later call has to.

    The kernels go to the cache on disk, and are loaded on the local GPU if there is one. What a
    bundle that is being served has is not compiled.

    Args:
        requests: Requests, `RequestRange`s, and paths of files of shapes.
        jobs: The processes that compile, by default one for each core.
        compute_units: The counts of the cards or partitions to choose for. By default it is the
            local GPU's, or if there is none, the target's.
        progress: It is told how many programs are done, of how many.

    Returns:
        The `kernel_id` of each program.

    Raises:
        UnsupportedError: No candidate serves a request, or a range is beyond the search's limits.
            Nothing has been compiled then.
    """
    choices = choices_for(requests, compute_units, lambda arch: None)
    distinct = {(c._family, shared_spec(c._family, c.spec, c.target), c.target): c for c in choices}
    lacking = [key for key, each in distinct.items() if not served_plan(each)]
    done = 0

    def count() -> None:
        nonlocal done
        progress(done := done + 1, len(distinct))

    precompile(lacking, jobs=jobs, loads=True, progress=count)
    for number, choice in enumerate(distinct.values(), 1):
        load(choice.compile().kernels)
        if number > done:
            count()
    return tuple(dict.fromkeys(choice.kernel_id for choice in distinct.values()))


def choices_for(
    requests: Requests, counts: int | Sequence[int], default: Callable[[str | None], int | None]
) -> list[Choice]:
    """Those of the requests, and for each set of kernels that a range reaches, one.

    They are for those counts of compute units, or with none for `default` of an arch's name.
    """
    choices: list[Choice] = []
    listed = [*counts] if isinstance(counts, Iterable) else [counts]
    for each in dict.fromkeys(_read(requests)):
        own: Sequence[int | None] = listed or [default(each.arch)]
        if isinstance(each, RequestRange):
            choices += (x for n in own for x in each.choices(compute_units=n))
        else:
            choices += (dispatch(each, compute_units=n) for n in own)
    return choices


def _read(requests: Requests) -> Iterator[Request | RequestRange]:
    if isinstance(requests, str | os.PathLike) or not isinstance(requests, Iterable):
        requests = [requests]
    for each in requests:
        if isinstance(each, str | os.PathLike):
            yield from read_shapes(Path(each), note=_log.warning, keeps_hidden=True)
        else:
            if not isinstance(each, RequestRange):
                family_of(each)  # refuses what is no request
            yield each
