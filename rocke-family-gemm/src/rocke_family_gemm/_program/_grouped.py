"""What a spec launches for a grouped request. It is GEMM's spec, traits and kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from rocke import SpecError
from rocke.expr import Term, ceil_div, field, maximum, where
from rocke.plugin import Program
from rocke.target import Target
from rocke_family_gemm._program import _dense as gemm
from rocke_family_gemm._signature._grouped import FILLED, LAYOUTS
from rocke_family_gemm._spec._fields import UniversalGemmSpec
from rocke_family_gemm._spec._legality import resolve

INFERRED: Mapping[str, Term] = {**gemm.INFERRED, "batched": True}


def validate(fields: Mapping[str, Any], target: Target) -> UniversalGemmSpec:
    spec = (traits := resolve(fields, target)).spec
    if "scale_a" in traits.block_scales and traits.block_of("scale_a")["m"] > 1:
        raise SpecError("a group can begin inside a block of scale_a's rows; give each row its own")
    if spec.split_k > 1:
        raise SpecError(f"split_k is {spec.split_k}, but a grouped GEMM is one launch; leave it 1")
    if spec.layout not in LAYOUTS:  # or a vector would run over from one group into the next
        raise SpecError(f"layout is {spec.layout}; a grouped GEMM's is {' or '.join(LAYOUTS)}")
    return spec


def program(spec: UniversalGemmSpec, target: Target) -> Program:
    """One launch, with a grid for the most work tiles that any sizes of the groups can give."""
    # At worst, each group's last tile has one row. With no groups, there may be zeros to write.
    ragged = maximum(FILLED, field("zero_ungrouped"))
    rows = where(ragged > 0, (field("total") + ragged * (spec.tile_m - 1)) // spec.tile_m, 0)
    work_tiles = rows * ceil_div(field("N"), spec.tile_n)
    size = where(field("sizes_dtype") == "int64", 8, 4)
    arguments: dict[str, Term] = {
        "M": field("total"),
        "groups": field("groups"),
        "group_sizes": "group_sizes",
        "stride_group_sizes": field("inc_group_sizes") * size,
        "to_high_word": size - 4,
        "zero_until": field("total") * field("zero_ungrouped"),
    }
    traits = evolve(resolve(spec.to_dict(), target), is_grouped=True)
    return gemm.main_program(traits, work_tiles, arguments)
