"""gfx1201 (RDNA 4): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field, maximum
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


_IS_TURNED = (field("order_a") == "C") | (field("order_b") == "R")
_HAS_BLOCKS, _IS_GATED = field("block_k") == 128, field("activation") == "gated_silu"
_READS_MATRICES = (field("inputs.residual") != "") | (field("epilogue") != "")
"""Beside A and B, as a formula may."""
_IS_PAGED = field("page_size") > 0
_IS_DECODED = field("kv_dtype") != field("dtype")
_IS_SIMPLE = field("spec.plain") & ~_IS_DECODED & (field("spec.vector") == 8)
_IS_LARGE = maximum(field("spec.tile_d"), field("spec.tile_dv")) > 64
_IS_WIDE = maximum(field("spec.tile_d"), field("spec.tile_dv")) > 128
_HAS_FAR_MASK = (field("inputs.mask") != "") & (field("spec.mask_run") == 0)
"""Each of its elements has a 64-bit address of its own."""
_WIDE: dict[str, Term] = {
    "tile_k": 16,
    "queries": "lds",
    "lazy": True,
    "mask_free": ~_IS_DECODED,
    "lean": (field("products") != "") | ~field("spec.plain") | field("spec.dropout"),
}

# A lane has 256 registers. Where more is done to each score or key, Q stays in LDS.
_HEURISTICS = (
    *(
        _advice(f"attention.{name}.pages", _IS_PAGED, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    _advice("attention.tiled", lazy=True),
    _advice(
        "attention.tiled.crowded", ~_IS_SIMPLE | field("spec.dropout"), tile_k=32, queries="lds"
    ),
    _advice("attention.tiled.decoded", _IS_DECODED, mask_free=False),
    _advice("attention.tiled.with-any-mask", _IS_LARGE & _IS_DECODED & _HAS_FAR_MASK, lean=True),
    _advice("attention.split.crowded", ~_IS_SIMPLE, queries="lds"),
    _advice("attention.split.wide", field("spec.tile_dv") > 128, tile_k=16, queries="lds"),
    _advice(
        "attention.split.wide-crowded",
        _IS_WIDE & (_IS_DECODED | _HAS_FAR_MASK | (field("page_size") % 8 != 0)),
        lazy=True,
        lean=True,
    ),
    _advice("attention.sparse", lazy=True),
    _advice("attention.sparse.short-steps", field("spec.tile_k") > 32, tile_k=32),
    _advice("attention.sparse.crowded", ~_IS_SIMPLE | field("spec.dropout"), queries="lds"),
    _advice(
        "attention.sparse.few-waves",
        _IS_LARGE & (field("spec.waves") < 4),
        tile_k=16,
        queries="lds",
    ),
    _advice("attention.sparse.decoded", _IS_DECODED, mask_free=False),
    _advice("attention.wide", tile_q=64, waves=4, **_WIDE),
    _advice("attention.sparse.wide", _IS_WIDE, **_WIDE),
    _advice("attention.sparse.wide-few-waves", _IS_WIDE & (field("spec.waves") < 4), lean=True),
    _advice("attention.sparse.wide-tall", _IS_WIDE & (field("spec.tile_q") > 64), tile_q=64),
    # A lane holds each of its columns' block scales, so a wave takes few columns.
    _advice("gemm.large.blocks", _HAS_BLOCKS, warp_m=2, warp_n=4),
    _advice(
        "gemm.large.crowded-blocks",
        (field("inputs.scale_b") == "fp32_128x1") | (_HAS_BLOCKS & _READS_MATRICES),
        tile_m=64,
    ),
    # An odd C's inputs are read an element at a time, and each takes a whole register.
    _advice("gemm.large.odd", _READS_MATRICES & (field("spec.vector_c") == 1), warp_m=2, warp_n=4),
    _advice(
        "gemm.large.bytes",
        (field("bytes_ab") == 1) & (_IS_TURNED | (field("out_dtype") == "fp32")),
        tile_k=64,
    ),
    # Only two waves stage a gated tile.
    _advice("gemm.skinny.gated", _IS_GATED & (field("M") > 32), tile_k=64),
    _advice("gemm.skinny.gated-blocks", _IS_GATED & _HAS_BLOCKS & (field("M") > 32), tile_m=32),
    _advice("gemm.medium", warp_n=4),
    _advice(
        "attention_backward.tiled.crowded",
        field("spec.tile_d") + field("spec.tile_dv") > 128,
        held="lds",
        dkv_step=16,
    ),
    _advice("attention_backward.tiled.with-any-mask", _HAS_FAR_MASK, lean=True),
    _advice(
        "attention_backward.tiled.wide",
        field("spec.tile_d") + field("spec.tile_dv") > 256,
        dq_step=16,
        dq_waves=2,
        dkv_waves=2,
        lean=field("spec.tile_d") + field("spec.tile_dv") > 384,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
