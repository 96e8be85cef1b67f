"""gfx950 (CDNA 4): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field, minimum, where
from rocke.ir import bf16, f16, i8
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    cdna_target,
    f8f6f4_mfmas,
    float8_conversions,
    float8_mfmas,
    load_to_lds,
    mfma,
    shared_advice,
    transposing_read,
)

_FLOAT8_SUM_ERROR = 32.5
"""What AMD's rocRoller allows for this chip's fp8 sums. Its usual 5 fails on the card."""

_TARGET = cdna_target(
    "gfx950",
    description="AMD Instinct MI350 series (CDNA 4)",
    is_default=True,
    lds_bytes=163840,
    compute_units=256,
    dies=8,
    banks=BankRule(
        banks=64,
        # Transposing reads are assumed to have the phases of other reads of 8 bytes.
        read={4: (1, 2, 4, 8, 16, 32), 8: (1, 2, 4, 8, 16), 16: (1, 2, 12, 20)},
        # Not documented. Assumed: as many consecutive lanes as fill the banks once, and that
        # writes wider than 4 bytes have 32 banks.
        write={4: (1, 2, 4, 8, 16, 32), 8: (1, 2, 4, 8), 16: (1, 2, 4)},
    ),
    instructions=(
        mfma(16, 16, f16, "f32.16x16x16f16"),
        mfma(32, 8, f16, "f32.32x32x8f16"),
        mfma(16, 32, f16, "f32.16x16x32.f16"),
        mfma(32, 16, f16, "f32.32x32x16.f16"),
        mfma(16, 16, bf16, "f32.16x16x16bf16.1k"),
        mfma(32, 8, bf16, "f32.32x32x8bf16.1k"),
        mfma(16, 32, bf16, "f32.16x16x32.bf16"),
        mfma(32, 16, bf16, "f32.32x32x16.bf16"),
        mfma(16, 32, i8, "i32.16x16x32.i8"),
        mfma(32, 16, i8, "i32.32x32x16.i8"),
        mfma(16, 64, i8, "i32.16x16x64.i8"),
        mfma(32, 32, i8, "i32.32x32x32.i8"),
        *float8_mfmas("ocp", _FLOAT8_SUM_ERROR),
        *f8f6f4_mfmas(_FLOAT8_SUM_ERROR),
        *float8_conversions("ocp", to_halves=True),
        load_to_lds(4),
        load_to_lds(16),
        transposing_read(16),
        transposing_read(8),
    ),
)


_BYTES = field("bytes_ab")


def _direct(name: str, when: Term = True, **spec: Term) -> Heuristic:
    """Copies of 16 bytes a lane go straight to a ring of buffers, and spare the registers."""
    return Heuristic(
        name=f"gfx950.gemm.{name}",
        family="gemm",
        candidate=name.partition(".")[0],
        targets=("gfx950",),
        when=(minimum(field("spec.vector_a"), field("spec.vector_b")) * _BYTES == 16) & when,
        spec={"pipeline": "compv4", "direct_to_lds": True, **spec},
    )


def _backward(name: str, when: Term, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"gfx950.attention_backward.{name}",
        family="attention_backward",
        candidate="tiled",
        targets=("gfx950",),
        when=when,
        spec=spec,
    )


def _attention(name: str, when: Term = True, priority: int = 0, /, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"gfx950.attention.{name}",
        family="attention",
        candidate=name.partition(".")[0],
        targets=("gfx950",),
        when=when,
        spec=spec,
        priority=priority,
    )


_FIRST = -1
_IS_PAGED = field("page_size") > 0
_IS_DECODED = field("kv_dtype") != field("dtype")
_IS_LEAN = field("spec.near") & (field("spec.vector") >= 8) & ~_IS_DECODED
_CAN_COPY = _IS_LEAN & ~_IS_PAGED
_IS_SMALL = field("spec.tile_d") + field("spec.tile_dv") <= 128
_IS_NARROW = field("spec.tile_d") + field("spec.tile_dv") <= 256
_HAS_LARGE_BLOCKS = (field("spec.tile_q") == 128) & (field("spec.tile_k") == 64)
_IS_LONG = field("seqlen_q") * field("spec.group") >= 1024
_LARGE_TILE: dict[str, Term] = {
    "tile_m": 256,
    "tile_n": 256,
    "tile_k": 64 // _BYTES,
    "warp_m": 2,
    "warp_n": 4,
}
# K is fetched before the scores and V after them, so each wait leaves the other in flight.
_TWO_RINGS: dict[str, Term] = {"direct": True, "k_buffers": 2, "v_buffers": 2, "early_v": False}

_HEURISTICS = (
    # Within a page, K and V are near. The other advice builds on that.
    *(
        _attention(f"{name}.pages", _IS_PAGED, _FIRST, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    *(_attention(f"{name}.lazy", lazy=True) for name in ("tiled", "wide", "sparse")),
    # A wave's 32 rows share each read of LDS, and a long tile of keys shares the barriers.
    _attention("tiled.32x32", _IS_NARROW, atom=32, waves=4),
    _attention("tiled.direct", _CAN_COPY, **_TWO_RINGS),
    _attention(
        "tiled.long",
        _IS_LEAN & _IS_NARROW & _IS_LONG & field("spec.plain"),
        tile_q=256,
        tile_k=where(_IS_PAGED | field("spec.dropout"), 64, 128),
        waves=8,
    ),
    _attention("sparse.32x32", _IS_NARROW & _HAS_LARGE_BLOCKS, atom=32, waves=4),
    _attention("sparse.direct", _CAN_COPY & _IS_NARROW & _HAS_LARGE_BLOCKS, **_TWO_RINGS),
    # A wave has its SIMD's 512 registers to itself.
    _attention("wide.direct", _CAN_COPY, atom=32, waves=4, tile_k=64, **_TWO_RINGS),
    # Decoding fp8 takes more registers than two waves of a SIMD can each have.
    _attention("wide.fp8", _IS_DECODED, tile_q=64, waves=4),
    # Four shallow steps fit where two deep ones would, so two stay in flight across each wait.
    _direct("large", **_LARGE_TILE, pipeline="pingpong", stages=4),
    # Block scales need a second set of sums, and are best applied only once to each block.
    _direct(
        "large.blocks",
        field("block_k") == 128,
        tile_n=128,
        tile_k=128 // _BYTES,
        warp_m=4,
        warp_n=2,
        stages=3,
    ),
    # The larger atom needs half as many scales.
    _direct("large.fp4", field("dtype") == "float4_e2m1fn_x2", warp_tile_m=32),
    _direct("medium", stages=3),
    _direct("skinny", stages=3),
    _backward("direct", _CAN_COPY, direct=True, dq_buffers=3, dkv_buffers=3),
    _backward(
        "long-steps",
        _IS_SMALL & _IS_LEAN & field("spec.plain") & ~field("spec.dropout"),
        dq_step=64,
        dkv_step=64,
    ),
    # A wave's 32 rows share each read of LDS. For dk and dv at D128, it has its SIMD to itself.
    _backward("32x32", _IS_NARROW & _IS_LEAN & (field("inputs.mask") == ""), atom=32),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
