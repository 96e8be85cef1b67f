"""gfx1250: its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field, where
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    async_load_to_lds,
    float8_conversions,
    shared_advice,
    transposing_load,
    wmma,
    wmma_target,
)

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8, 16), 16: (1, 2, 4, 8)}

_TARGET = wmma_target(
    "gfx1250",
    generation="gfx12.5",
    description="AMD Instinct MI450 series",
    lds_bytes=327680,
    compute_units=256,
    dies=8,
    banks=BankRule(banks=64, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx12.5", terms) for terms in ("f16", "bf16", "iu8", "fp8", "bf8")),
        *float8_conversions("ocp"),
        *map(async_load_to_lds, (4, 8, 16)),
        transposing_load(),
    ),
)


def _advice(name: str, when: Term = True, **spec: Term) -> Heuristic:
    family, candidate, *_ = name.split(".")
    return Heuristic(
        name=f"gfx1250.{name}",
        family=family,
        candidate=candidate,
        targets=("gfx1250",),
        when=when,
        spec=spec,
    )


_READS_MATRICES = (field("inputs.residual") != "") | (field("epilogue") != "")
"""Beside A and B, as a formula may."""
_IS_TURNED = (field("order_a") == "C") | (field("order_b") == "R")
_IS_PAGED = field("page_size") > 0
_IS_DECODED = field("kv_dtype") != field("dtype")
_CAN_COPY = field("spec.near") & (field("spec.vector") == 8) & ~_IS_DECODED & ~_IS_PAGED
_HAS_MANY_ROWS = (field("seqlen_q") * field("spec.group") > 32) | (field("spec.tile_dv") > 128)
_IS_ALIGNED = (field("spec.vector_a") == 8) & (field("spec.vector_b") == 8)
_RINGS: dict[str, Term] = {"direct": True, "k_buffers": 2, "v_buffers": 2, "staggered": False}

_HEURISTICS = (
    # Staging in registers takes fewer instructions than copying, whose addresses have 64 bits.
    _advice("gemm.large", field("block_k") == 0, tile_m=256, tile_n=256, warp_m=4, warp_n=4),
    # Sixteen waves have only 256 registers each, too few for these ways to finish the sums.
    _advice(
        "gemm.large.crowded",
        ((field("bytes_ab") == 1) & (field("out_dtype") == "fp32"))
        | ((field("activation") == "gated_silu") & _IS_TURNED)
        | _READS_MATRICES,
        tile_n=128,
        warp_n=2,
    ),
    _advice("gemm.medium", warp_n=4),
    _advice("gemm.medium.direct", _IS_ALIGNED, pipeline="compv4", direct_to_lds=True),
    _advice("gemm.skinny", _IS_ALIGNED, direct_to_lds=True),
    *(
        _advice(f"attention.{name}.pages", _IS_PAGED, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    _advice("attention.tiled", lazy=~_IS_DECODED),
    _advice("attention.tiled.direct", _CAN_COPY, **_RINGS),
    _advice("attention.wide.direct", _CAN_COPY, tile_k=64, **_RINGS),
    # A step has the atom's 32 keys, and two waves share the work of bringing them.
    _advice(
        "attention.split",
        waves=where(_HAS_MANY_ROWS, 4, 2),
        tile_q=where(_HAS_MANY_ROWS, 64, 32),
        tile_k=32,
        k_buffers=1,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
