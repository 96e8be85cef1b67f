"""The entries of the tuning tables in use, as requests."""

from __future__ import annotations

from collections.abc import Iterator

from rocke._dispatch._names import whose
from rocke._dispatch._verdicts import heuristics_of, judge
from rocke._registry import registry
from rocke.plugin import Family, Heuristic, Request
from rocke.target import Target


def tuned_requests(family: Family, target: Target) -> Iterator[Request]:
    for each in registry().all("heuristics"):
        is_own = each.family == family.name and target.name in each.target_names
        if is_own and each.tuned_for is not None:
            request = _request_of(each, family, target)
            if not isinstance(request, str):
                yield request


def entry_problems() -> Iterator[str]:
    """Why dispatch would skip each entry that it would, before any request meets one."""
    plugins = registry()
    families = {family.name: family for family in plugins.all("families")}
    for target in (plugins.target(each.name) for each in plugins.all("targets")):
        for candidate in (c for c in plugins.all("candidates") if c.family in families):
            family, every = families[candidate.family], heuristics_of(plugins, candidate, target)
            usual = [each for each in every if each.tuned_for is None]
            for entry in (each for each in every if each.tuned_for is not None):
                request = _request_of(entry, family, target)
                if isinstance(request, str):
                    yield f"{whose(plugins, entry)} is for no request of {family.name}: {request}"
                else:
                    verdict = judge(family, candidate, [*usual, entry], request, target, {})
                    yield from verdict.skipped


def _request_of(entry: Heuristic, family: Family, target: Target) -> Request | str:
    """Or why there is none."""
    try:
        request: Request = family.request(**entry.tuned_for or {}, arch=target.name)
    except (TypeError, ValueError) as error:
        return str(error)
    return request
