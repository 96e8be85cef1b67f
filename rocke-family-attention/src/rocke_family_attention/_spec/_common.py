"""What the specs and the traits of the two passes share: their checks, and the choice of atoms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from rocke import SpecError
from rocke.layout import Layout
from rocke.plugin import choices, dtype_name
from rocke.target import MmaAtom, SharedMmaAtom, Target

Allowed = Mapping[str, tuple[object, ...] | range]

MAX_HEAD = 256
"""The most features that a head has in a tiled kernel."""

_MAX_ACCUMULATORS = 256


def best_atom(
    target: Target, dtype: object, rows: int, columns: int, terms: int
) -> MmaAtom | SharedMmaAtom:
    """The deepest and widest atom that divides the product, of so many rows (0 for the fewest).

    If none does, it is the shallowest, so that the product's error names the least remedy.
    """
    every: list[MmaAtom | SharedMmaAtom] = [*target.mma_atoms, *target.shared_mma_atoms]
    name, known = dtype_name(dtype), sorted({atom.formats[0] for atom in every})
    every = [x for x in every if x.formats == (name, name) and x.shape[1].bit_count() == 1]
    if not every:
        raise SpecError(f"{target.name} cannot multiply {name}, only {', '.join(known)}")
    if not (atoms := [atom for atom in every if rows in (0, atom.shape[0])]):
        sizes = sorted({atom.shape[0] for atom in every})
        raise SpecError(f"{target.name} has no {name} atom of {rows} rows, only {sizes}")

    def misfit(atom: MmaAtom | SharedMmaAtom) -> tuple[int, ...]:
        m, n, k = atom.shape
        return m, k if terms % k else -k, columns % n > 0, -n

    return min(atoms, key=misfit)


def along(layout: Layout, axis: str) -> Layout:
    """One axis of a layout of two, with each index in every thread that has an element of it."""
    (other,) = layout.shape.keys() - {axis}
    lane, wave = ([x.without(other) for x in bases] for bases in (layout.lane, layout.wave))
    register = [basis for basis in layout.register if other not in basis]
    return Layout({axis: layout.shape[axis]}, register, lane, wave)


def checked_fields(spec: object, kind: type[Any], noun: str, allowed: Allowed) -> dict[str, Any]:
    """The fields of a spec of that kind, or a mapping of some of them once it is checked."""
    if isinstance(spec, kind):
        return attrs.asdict(spec)
    if not isinstance(spec, Mapping):
        raise SpecError(f"{noun} is a mapping of its fields, not {spec!r:.60}")
    types = {field.name: type(field.default) for field in attrs.fields(kind)}
    for name, value in spec.items():
        if name not in types:
            raise SpecError(f"{noun} has no field {name!r}; {choices(name, types)}")
        if type(value) is not types[name]:
            raise SpecError(f"{name} is {value!r}; pass a value of type {types[name].__name__}")
        if value not in (known := allowed.get(name, (value,))):
            if isinstance(known, range):
                raise SpecError(f"{name} is {value}; it must be {known[0]} to {known[-1]}")
            raise SpecError(f"{name} {value!r} is not supported; {choices(value, known)}")
    return dict(spec)


def check_heads(*features: int) -> None:
    if max(features) > MAX_HEAD:
        raise SpecError(f"a head of more than {MAX_HEAD} features does not fit in the registers")


def check_registers(target: Target, threads: int, accumulators: int, remedy: str) -> None:
    """Refuses a workgroup with too many threads, or with too many accumulators in each."""
    if threads > target.max_threads:
        raise SpecError(f"{threads} threads > {target.max_threads} cap on {target.name}")
    if accumulators > _MAX_ACCUMULATORS:
        raise SpecError(f"{accumulators} accumulators a thread > {_MAX_ACCUMULATORS} cap; {remedy}")


def check_lds(target: Target, size: int, remedy: str) -> None:
    if size > target.shared_bytes:
        raise SpecError(f"LDS budget {size} > {target.shared_bytes} cap on {target.name}; {remedy}")
