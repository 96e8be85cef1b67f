"""The backward pass's candidates, and how they change with a target's capabilities."""

from __future__ import annotations

from rocke.expr import Term, ceil_div, field, where
from rocke.plugin import Candidate, RuleSet
from rocke_family_attention._tuning._facts import (
    BOTH_HEADS,
    HAS_DROPOUT,
    HAS_FAR_MASK,
    HAS_FEW_REGISTERS,
    HAS_LARGE_ATOMS,
    HAS_RINGS,
    HAS_WARPGROUPS,
    HEAD,
    IS_ALIGNED,
    IS_PLAIN,
    OPERAND_COPIES,
    SEEN,
    UNITS,
)

_FAMILY = "attention_backward"
_DQ_TILES, _DKV_TILES = (
    field("batch") * field(f"nhead_{x}") * ceil_div(field(f"seqlen_{x}"), 128) for x in "qk"
)
_IS_SIMPLE = IS_PLAIN & ~HAS_DROPOUT


def _splits() -> Term:
    """Splits that leave a compute unit a few tiles of 128 keys. Causal ones differ in length."""
    most = UNITS * where(field("is_banded"), 4, 2)
    splits: Term = 1
    for n in (2, 3, 4, 5, 6, 7, 8, 16):
        splits = where((field("spec.group") % n == 0) & (_DKV_TILES * n <= most), n, splits)
    return where(field("seqlen_q") >= 512, splits, 1)


CANDIDATES = (
    Candidate(
        name="tiled",
        family=_FAMILY,
        description="on the matrix units",
        spec={"together": BOTH_HEADS <= 256, "splits": _splits(), "mask_free": IS_PLAIN},
        rank=20,
    ),
    Candidate(
        name="scalar",
        family=_FAMILY,
        description="slow, but takes fp32 and any head size",
        spec={
            "kernel": "scalar",
            "tile_d": 1,
            "tile_dv": 1,
            "vector": 1,
            "near": False,
            "mask_run": 0,
        },
        rank=90,
    ),
)

RULES = RuleSet()

# A wave's 32 rows share each read of LDS. For dk and dv at D128, it has its SIMD to itself.
rule = RULES.on(_FAMILY, HAS_LARGE_ATOMS)
_HAS_ROOM = (BOTH_HEADS <= 128) & IS_ALIGNED & _IS_SIMPLE
rule("tiled", "32x32", (BOTH_HEADS <= 256) & IS_ALIGNED & (field("inputs.mask") == ""), atom=32)
rule("tiled", "long-steps", _HAS_ROOM, dq_step=64, dkv_step=where(HAS_RINGS, 64, 32))
rule("tiled", "rings", HAS_RINGS & IS_ALIGNED, direct=True, dq_buffers=3, dkv_buffers=3)

# With few registers, steps are short, and the held tiles stay in LDS.
rule = RULES.on(_FAMILY, HAS_FEW_REGISTERS)
rule("tiled", "crowded", BOTH_HEADS > 128, held="lds", dkv_step=16)
rule("tiled", "wide", BOTH_HEADS > 256, dq_step=16, dq_waves=2, dkv_waves=2)
rule("tiled", "lean", (BOTH_HEADS > 384) | HAS_FAR_MASK & (OPERAND_COPIES == 1), lean=True)

# Where two lanes hold each element of an operand, the operands take twice the registers.
rule = RULES.on(_FAMILY, HAS_FEW_REGISTERS & (OPERAND_COPIES > 1))
rule("tiled", "short-steps", dq_step=16, dkv_step=16)
rule("tiled", "apart", HEAD > 64, held="lds", together=False)
rule("tiled", "far-mask", HAS_FAR_MASK, held="lds")
rule("tiled", "one-loop", BOTH_HEADS > 256, lean=True, mask_free=False)

# Without TMA, tiles are staged in registers, which only short steps leave room for.
rule = RULES.on(_FAMILY, HAS_WARPGROUPS)
_HAS_TMA = field("is_mappable") & (field("vector") == 8)
_STEP = where(HEAD <= 64, 32, 16)
rule("tiled", "staged", ~_HAS_TMA, held="lds", dq_waves=8, dkv_waves=8)
rule("tiled", "staged-steps", ~_HAS_TMA, dq_step=_STEP, dkv_step=_STEP)
# wgmma reads its operands in panels of 64 features.
_D, _DV = (ceil_div(field(head), 64) * 64 for head in ("hdim_q", "hdim_v"))
rule("tiled", "wgmma", _HAS_TMA, atom=64, tile_d=_D, tile_dv=_DV, held="lds", together=HEAD <= 128)
_RINGS = {"dq_step": 64, "dkv_step": 64, "dq_buffers": 2, "dkv_buffers": 2}
rule("tiled", "producer", _HAS_TMA, producer=True, direct=True, **_RINGS)
# With 64 rows, two workgroups share a compute unit, and each starts while the other works.
_IS_LONG = _HAS_TMA & (HEAD == 128) & (SEEN > 1024) & (_DQ_TILES >= UNITS)
rule("tiled", "dq-128", _IS_LONG, dq_waves=8, dq_step=where(_IS_SIMPLE, 128, 64))
# Under a causal mask, the longest work tile takes twice the mean.
_FILLS = UNITS * where(field("is_banded"), 1.5, 0.75) <= _DKV_TILES * field("spec.splits")
rule("tiled", "dkv-128", _HAS_TMA & (HEAD <= 128) & _FILLS, dkv_waves=8, pingpong=True)
# Persistent workgroups take two work tiles at a time, and cannot know which sequences are long.
_PAIRS_FILL = ceil_div(_DKV_TILES, 2 * UNITS) * 2 * UNITS * 0.92 <= _DKV_TILES
_IS_EVEN = (field("spec.splits") == 1) & (field("inputs.cu_seqlens_k") == "") & _PAIRS_FILL
rule("tiled", "persistent", _HAS_TMA & (HEAD == 128) & _IS_SIMPLE & _IS_EVEN, persistent=True)
