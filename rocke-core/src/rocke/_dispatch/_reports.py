"""What is wrong with the plugins' selection rules, for `rocke status` and the families' suites."""

from __future__ import annotations

from collections.abc import Iterator

from rocke._dispatch._choice import family_of
from rocke._dispatch._names import checked_rules
from rocke._dispatch._selector import homeless_entries
from rocke._dispatch._verdicts import heuristics_of, judge
from rocke._registry import registry
from rocke.plugin import Candidate, Family, Request


def plugin_problems(only: str | None = None) -> list[str]:
    """The registry's problems, wrong names in rules, and the rules that fail for an example.

    Args:
        only: The one family whose rules are tried, and then on every target.
    """
    plugins = registry()
    families = [each for each in plugins.all("families") if only in (None, each.name)]
    problems = [*plugins.problems, *homeless_entries(plugins)]
    for family in families:
        rules, example = checked_rules(plugins, family.name), family.conformance.example
        try:
            family_of(example)
            for candidate in rules.candidates:
                problems += _rule_faults(family, candidate, example, is_thorough=bool(only))
        except Exception as error:  # this reports on plugins, whatever they raise
            problems.append(f"{plugins.owner('families', family.name)}'s example fails: {error!r}")
        problems += rules.faults.values()
    return list(dict.fromkeys(problems))


def _rule_faults(
    family: Family, candidate: Candidate, request: Request, *, is_thorough: bool
) -> Iterator[str]:
    """Each try takes a trace, so unless it `is_thorough`, a candidate alone gets just one."""
    for number, target in enumerate(registry().all("targets")):
        heuristics = heuristics_of(registry(), candidate, target)
        if number and not (heuristics or is_thorough):
            continue
        verdict = judge(family, candidate, heuristics, request, target, {})
        if verdict.reason and verdict.is_faulty:
            yield verdict.reason
