"""gfx1201 (RDNA 4): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    bf16_by_addition,
    float8_conversions,
    shared_advice,
    wmma,
    wmma_target,
)

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}

_TARGET = wmma_target(
    "gfx1201",
    generation="gfx12",
    description="AMD Radeon RX 9070 series (RDNA 4)",
    lds_bytes=65536,
    compute_units=64,
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx12", terms) for terms in ("f16", "bf16", "iu8", "fp8", "bf8")),
        *float8_conversions("ocp"),
        bf16_by_addition(),
    ),
)


def _advice(name: str, when: Term = True, **spec: Term) -> Heuristic:
    family, candidate, *_ = name.split(".")
    return Heuristic(
        name=f"gfx1201.{name}",
        family=family,
        candidate=candidate,
        targets=("gfx1201",),
        when=when,
        spec=spec,
    )


_IS_PAGED = field("page_size") > 0
_IS_DECODED = field("kv_dtype") != field("dtype")
_IS_SIMPLE = field("spec.plain") & ~_IS_DECODED & (field("spec.vector") == 8)

# A lane has 256 registers. Where more is done to each score or key, Q stays in LDS.
_HEURISTICS = (
    *(
        _advice(f"attention.{name}.pages", _IS_PAGED, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    _advice("attention.tiled", lazy=~_IS_DECODED),
    _advice(
        "attention.tiled.crowded", ~_IS_SIMPLE | field("spec.dropout"), tile_k=32, queries="lds"
    ),
    _advice("attention.tiled.decoded", _IS_DECODED, mask_free=False),
    _advice("attention.split.crowded", ~_IS_SIMPLE, queries="lds"),
    _advice("attention.split.wide", field("spec.tile_dv") > 128, tile_k=16, queries="lds"),
    _advice("attention.sparse", field("spec.tile_k") > 32, tile_k=32),
    _advice("attention.wide", tile_q=64, tile_k=16, waves=4, queries="lds"),
    _advice("gemm.medium", warp_n=4),
    _advice(
        "attention_backward.tiled.crowded",
        field("spec.tile_d") + field("spec.tile_dv") > 128,
        held="lds",
        dkv_step=16,
    ),
    _advice(
        "attention_backward.tiled.wide",
        field("spec.tile_d") + field("spec.tile_dv") > 256,
        dq_step=16,
        dq_waves=2,
        dkv_waves=2,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
