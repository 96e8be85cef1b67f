"""gfx942 (CDNA 3): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field, where
from rocke.ir import bf16, f16, i8
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    bf16_by_addition,
    cdna_target,
    float8_conversions,
    float8_mfmas,
    load_to_lds,
    mfma,
    shared_advice,
)

_TARGET = cdna_target(
    "gfx942",
    description="AMD Instinct MI300 series (CDNA 3)",
    lds_bytes=65536,
    compute_units=304,
    dies=8,
    banks=BankRule(
        banks=32,
        read={4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 20)},
        # Not documented. Assumed: as many consecutive lanes as fill the banks once.
        write={4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)},
    ),
    instructions=(
        mfma(16, 16, f16, "f32.16x16x16f16"),
        mfma(32, 8, f16, "f32.32x32x8f16"),
        mfma(16, 16, bf16, "f32.16x16x16bf16.1k"),
        mfma(32, 8, bf16, "f32.32x32x8bf16.1k"),
        mfma(16, 32, i8, "i32.16x16x32.i8"),
        mfma(32, 16, i8, "i32.32x32x16.i8"),
        *float8_mfmas("fnuz"),
        *float8_conversions("fnuz"),
        load_to_lds(4),
        bf16_by_addition(),
    ),
)


def _backward(name: str, when: Term, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"gfx942.attention_backward.{name}",
        family="attention_backward",
        candidate="tiled",
        targets=("gfx942",),
        when=when,
        spec=spec,
    )


def _attention(name: str, when: Term = True, priority: int = 0, /, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"gfx942.attention.{name}",
        family="attention",
        candidate=name.partition(".")[0],
        targets=("gfx942",),
        when=when,
        spec=spec,
        priority=priority,
    )


_FIRST, _LAST = -1, 1
_IS_FP8 = field("products") == "fp8"
_IS_TURNED = (field("order_a") == "C") | (field("order_b") == "R")
_IS_CROWDED = (field("bytes_ab") == 1) & _IS_TURNED
"""Transposing bytes takes registers."""
_IS_PAGED = field("page_size") > 0
_IS_SMALL = field("spec.tile_d") + field("spec.tile_dv") <= 128
_IS_NARROW = field("spec.tile_d") + field("spec.tile_dv") <= 256
_IS_DECODED = field("kv_dtype") != field("dtype")
_IS_LEAN = field("spec.near") & (field("spec.vector") >= 8) & field("spec.plain") & ~_IS_DECODED
_HAS_FAR_MASK = (field("inputs.mask") != "") & (field("spec.mask_run") == 0)
_HAS_LARGE_BLOCKS = (field("spec.tile_q") == 128) & (field("spec.tile_k") == 64)
_IS_LONG = field("seqlen_q") * field("spec.group") >= 1024
_ROWS = 1.0 * field("batch") * field("nhead_q") * field("seqlen_q")
_FILLS = field("target.compute_units") * 256 <= _ROWS

# Direct copies move only 4 bytes a lane here, so tiles go through registers. Two buffers of the
# largest tile fill the LDS, and the next tile waits in those registers.
_HEURISTICS = (
    Heuristic(
        name="gfx942.gemm.large",
        family="gemm",
        candidate="large",
        targets=("gfx942",),
        spec={
            "pipeline": "pingpong",
            "tile_m": 256,
            "tile_n": where(_IS_CROWDED, 128, 256),
            "tile_k": 64 // field("bytes_ab"),
            "warp_m": where(_IS_CROWDED, 4, 2),
            "warp_n": where(_IS_CROWDED, 2, 4),
        },
    ),
    # Block scales need a second set of sums, and are best applied only once to each block.
    Heuristic(
        name="gfx942.gemm.large.blocks",
        family="gemm",
        candidate="large",
        targets=("gfx942",),
        when=field("block_k") == 128,
        spec={
            "tile_m": 128,
            "tile_n": 128,
            "tile_k": where((field("order_a") == "C") & (field("order_b") == "R"), 64, 128),
            "warp_m": 2,
            "warp_n": 4,
        },
    ),
    # Within a page, K and V are near. The other advice builds on that.
    *(
        _attention(f"{name}.pages", _IS_PAGED, _FIRST, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    *(_attention(f"{name}.lazy", lazy=True) for name in ("tiled", "wide", "sparse")),
    # Two workgroups of four waves share a compute unit. Half of K waits in half the registers.
    _attention("tiled", _IS_NARROW, atom=32, waves=4, k_slices=2, k_buffers=2),
    # One workgroup of eight stages each tile once for them all.
    _attention("tiled.long", _IS_NARROW & _IS_LEAN & _IS_LONG & _FILLS, tile_q=256, waves=8),
    _attention("sparse", _IS_NARROW & _HAS_LARGE_BLOCKS, atom=32, waves=4, k_slices=2, k_buffers=2),
    _attention(
        "wide", ~_IS_DECODED & (field("inputs.qq_bias") == ""), tile_k=64, k_slices=2, k_buffers=2
    ),
    # Decoding fp8 takes more registers than two waves of a SIMD can each have.
    _attention("wide.fp8", _IS_DECODED, tile_q=64, waves=4),
    # So does transposing a long tile of it.
    *(_attention(f"{name}.bytes", _IS_FP8, _LAST, tile_k=32) for name in ("tiled", "wide")),
    # Each element of such a mask has a 64-bit address of its own.
    _attention("wide.with-any-mask", _HAS_FAR_MASK, _LAST, tile_k=32),
    _attention("wide.dropout", _IS_FP8 & field("spec.dropout"), tile_q=64, waves=4),
    _backward("long-steps", _IS_SMALL & _IS_LEAN & ~field("spec.dropout"), dq_step=64),
    # A wave's 32 rows share each read of LDS. For dk and dv at D128, it has its SIMD to itself.
    _backward(
        "32x32",
        _IS_NARROW
        & field("spec.near")
        & (field("spec.vector") == 8)
        & (field("inputs.mask") == ""),
        atom=32,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
