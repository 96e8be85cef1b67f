"""Which matrix instructions can multiply a spec's operands, best first."""

from __future__ import annotations

import math

from rocke import SpecError
from rocke.target import MmaAtom, SharedMmaAtom, Target
from rocke_family_gemm._formats import FLOAT4, FLOAT8
from rocke_family_gemm._inputs import E8M0, read_inputs
from rocke_family_gemm._spec._fields import UniversalGemmSpec

Atom = MmaAtom | SharedMmaAtom

WIDENED_DTYPE = "fp16"
"""The type that 8-bit floats are widened to where no atom takes them. It holds each exactly."""


def atoms_for(
    spec: UniversalGemmSpec, dtypes: tuple[str, str], target: Target
) -> tuple[list[Atom], tuple[str, str]]:
    """The atoms, and the types that they take A and B as. A square atom may swap those two."""

    def taking(formats: tuple[str, str], atoms: tuple[Atom, ...]) -> list[Atom]:
        return [atom for atom in atoms if sorted(atom.formats) == sorted(formats)]

    if _is_microscaled(spec, dtypes):
        if not (scaled := taking(dtypes, target.scaled_mma_atoms)):
            raise SpecError(_lack_of_scaled(dtypes, target))
        return sorted(scaled, key=_cost), dtypes
    if not (own := taking(dtypes, target.mma_atoms)) and dtypes[0] in FLOAT8:
        return sorted(taking((WIDENED_DTYPE, WIDENED_DTYPE), target.mma_atoms), key=_cost), (
            WIDENED_DTYPE,
            WIDENED_DTYPE,
        )
    shared = taking(dtypes, target.shared_mma_atoms) if spec.pipeline == "producer" else []
    return [*sorted(shared, key=lambda x: -math.prod(x.shape)), *sorted(own, key=_cost)], dtypes


def _cost(atom: Atom) -> tuple[int, ...]:
    """Puts the smallest atom first, then the deepest. Slow 8-bit ones from older chips go last."""
    rows, columns, depth = atom.shape
    return -rows * depth * (atom.dtype.bytes == 1), rows * columns, -depth


def _is_microscaled(spec: UniversalGemmSpec, dtypes: tuple[str, str]) -> bool:
    blocks = {kind.dtype for kind in read_inputs(spec.inputs).values() if kind.block}
    if (needs_it := E8M0 in blocks or FLOAT4 in dtypes) and blocks - {E8M0}:
        raise SpecError(
            "fp32 block scales do not go with e8m0 scales or with fp4; use e8m0 for both"
        )
    return needs_it


def _lack_of_scaled(dtypes: tuple[str, str], target: Target) -> str:
    known = dict.fromkeys(name for atom in target.scaled_mma_atoms for name in atom.formats)
    if not known:
        return (
            f"e8m0 scales and fp4 need a scaled matrix instruction, and {target.name} has none; "
            "use 8-bit operands with fp32 scales"
        )
    return (
        f"the scaled matrix instruction of {target.name} takes {', '.join(known)}, "
        f"not {' and '.join(dict.fromkeys(dtypes))}"
    )
