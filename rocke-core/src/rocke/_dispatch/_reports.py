"""What is wrong with the plugins' selection rules, for `rocke status` and the families' suites."""

from __future__ import annotations

from collections.abc import Iterator

from rocke._dispatch._choice import family_of
from rocke._dispatch._selector import homeless_entries, stray_heuristics
from rocke._dispatch._verdicts import heuristics_of, judge
from rocke._registry import registry
from rocke.plugin import Candidate, Family, Request


def plugin_problems() -> list[str]:
    """The registry's, and the rules that fail for a family's example on some target."""
    plugins = registry()
    problems = [*plugins.problems, *homeless_entries(plugins)]
    for family in plugins.all("families"):
        problems += stray_heuristics(plugins, family)
        example = family.conformance.example
        try:
            family_of(example)
            for candidate in plugins.all("candidates"):
                if candidate.family == family.name:
                    problems += _rule_faults(family, candidate, example)
        except Exception as error:  # this reports on plugins, whatever they raise
            problems.append(f"{plugins.owner('families', family.name)}'s example fails: {error!r}")
    return list(dict.fromkeys(problems))


def _rule_faults(family: Family, candidate: Candidate, request: Request) -> Iterator[str]:
    for target in registry().all("targets"):
        heuristics = heuristics_of(registry(), candidate, target)
        verdict = judge(family, candidate, heuristics, request, target, {})
        if verdict.reason and verdict.is_faulty:
            yield verdict.reason
