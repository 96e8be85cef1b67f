"""Run-time counts: the fields of a spec that its kernels take as arguments, and so can share."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from rocke.expr import Condition, field, maximum
from rocke.plugin import Family, Program
from rocke.target import Target

SHARED = 2
"""The count that stands for all those above 1."""


def shared_fields(fields: Mapping[str, Any], counts: Mapping[str, int]) -> dict[str, Any]:
    """The fields, with each of these counts lowered to `SHARED`."""
    above = (name for name in counts if type(fields.get(name)) is int and fields[name] > SHARED)
    return {**fields, **dict.fromkeys(above, SHARED)}


@functools.lru_cache(maxsize=1024)
def shared_spec(family: Family, spec: Any, target: Target) -> Any:
    """The one spec that stands for all those that have this one's kernels."""
    fields = family.spec_fields(spec)
    shared = shared_fields(fields, family.run_time_counts)
    return spec if shared == fields else family.validate(shared, target)


def shared_program(family: Family, spec: Any, target: Target) -> Program:
    """The program of all the specs that have this one's kernels. It reads counts as `spec.NAME`."""
    fields = family.spec_fields(spec)
    limits = {name: most for name, most in family.run_time_counts.items() if fields[name] > 1}
    # In a bundle it may stand in for a spec whose count is 1.
    counts = {name: maximum(field(f"spec.{name}"), SHARED) for name in limits}
    program = family.program(spec, target, **counts)
    within = (
        Condition(counts[name] <= most, f"{name} is {{spec.{name}}}; it must be 1 to {most}")
        for name, most in limits.items()
    )
    return evolve(program, conditions=(*within, *program.conditions))
