"""How the forward candidates change with a target's capabilities. Later rules override earlier."""

from __future__ import annotations

from rocke.expr import field, where
from rocke.plugin import RuleSet
from rocke_family_attention._signature._tensors import IS_PAGED
from rocke_family_attention._spec._grids import ROWS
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
    IS_DECODED,
    IS_FP8,
    IS_PLAIN,
    OPERAND_COPIES,
    UNITS,
)

_WAVES, _TILE_Q, _TILE_K = map(field, ("spec.waves", "spec.tile_q", "spec.tile_k"))
_IS_LARGE, _IS_WIDE, _IS_NARROW = HEAD > 64, HEAD > 128, BOTH_HEADS <= 256
_HAS_LARGE_BLOCKS = _IS_NARROW & (_TILE_Q == 128) & (_TILE_K == 64)
_IS_LONG = _IS_NARROW & IS_ALIGNED & IS_PLAIN & (ROWS >= 1024)
_MASKS = field("target.masks_copies")
_CAN_COPY = IS_ALIGNED & ~IS_PAGED & (_MASKS | (field("spec.vector") == 8))
"""Staging fp8 takes fewer instructions than copies that cannot mask their lanes."""
_IS_BUSY = ~IS_PLAIN | IS_DECODED | (field("spec.vector") != 8)
"""More than the usual is done to each score or to each key."""
_HAS_ODD_PAGES = field("page_size") % 8 != 0

RULES = RuleSet()

# Within a page, K and V are near. The other rules build on that.
rule = RULES.on("attention", ~HAS_WARPGROUPS)
rule("tiled wide split", "pages", IS_PAGED, near=field("is_near"))
rule("tiled", "lazy", lazy=True)
# With the largest register file, lazy rescaling costs these more instructions than it saves.
rule("wide sparse", "lazy", field("target.max_registers") < 1024, lazy=True)

# A wave's 32 rows share each read of LDS, and a workgroup of eight waves fetches each tile once for
# them all. Decoding fp8 takes more registers than two waves of a SIMD can each have.
rule = RULES.on("attention", HAS_LARGE_ATOMS)
_FILLS = 1.0 * field("batch") * field("nhead_q") * field("seqlen_q") >= UNITS * 256
rule("tiled", "32x32", _IS_NARROW, atom=32, waves=4)
rule("sparse", "32x32", _HAS_LARGE_BLOCKS, atom=32, waves=4)
rule("tiled", "long", _IS_LONG & (HAS_RINGS | _FILLS), tile_q=256, waves=8)
rule("wide", "decoded", IS_DECODED, tile_q=64, waves=4)

# Without rings, tiles are staged in registers, and half of K waits in half of those. Transposing a
# long tile of fp8 takes too many of them.
rule = RULES.on("attention", HAS_LARGE_ATOMS & ~HAS_RINGS)
_SLICES = {"k_slices": 2, "k_buffers": 2}
rule("tiled", "slices", _IS_NARROW, **_SLICES)
rule("sparse", "slices", _HAS_LARGE_BLOCKS, **_SLICES)
rule("wide", "slices", ~IS_DECODED & (field("inputs.qq_bias") == ""), **_SLICES, tile_k=64)
rule("tiled wide", "bytes", IS_FP8, tile_k=32)
rule("wide", "far-mask", HAS_FAR_MASK, tile_k=32)
rule("wide", "dropout", IS_FP8 & HAS_DROPOUT, tile_q=64, waves=4)

# K is fetched before the scores and V after them, so each wait leaves the other in flight. Every
# wait for a copy that cannot mask its lanes is a full one, so there the two come together.
rule = RULES.on("attention", HAS_RINGS & ~HAS_WARPGROUPS)
_RINGS = {"direct": True, "k_buffers": 2, "v_buffers": 2, "early_v": ~_MASKS, "staggered": _MASKS}
rule("tiled", "rings", _CAN_COPY, **_RINGS)
rule("wide", "rings", _CAN_COPY, **_RINGS, tile_k=64)

# A long tile of keys shares the barriers. With wide heads, a wave has its SIMD to itself.
rule = RULES.on("attention", HAS_RINGS & HAS_LARGE_ATOMS)
rule("tiled", "long-steps", _IS_LONG, tile_k=where(IS_PAGED | HAS_DROPOUT, 64, 128))
rule("wide", "32x32", _CAN_COPY, atom=32, waves=4)
rule("sparse", "rings", _CAN_COPY & _HAS_LARGE_BLOCKS, **_RINGS)

# With small atoms, only narrow heads and the largest register file leave room for such a tile.
rule = RULES.on("attention", HAS_RINGS & (field("target.max_registers") >= 1024))
rule("tiled", "narrow-long-steps", _IS_LONG & ~_IS_LARGE & ~IS_PAGED & ~HAS_DROPOUT, tile_k=128)

# A step has at least the atom's keys, and two waves or more share the work of bringing them.
rule = RULES.on("attention", field("target.atom_depth") >= 32)
_MANY = (ROWS > 32) | (field("spec.tile_dv") > 128)
rule("split", "deep-atom", waves=where(_MANY, 4, 2), tile_k=32, k_buffers=1)

# With few registers, steps are short and Q stays in LDS, as soon as there is more to hold.
rule = RULES.on("attention", HAS_FEW_REGISTERS)
_SHORTEST = {"tile_k": 16, "queries": "lds"}
_IS_FULL = HEAD * OPERAND_COPIES > 128
_NEEDS_MORE = (OPERAND_COPIES > 1) | (field("products") != "") | ~IS_PLAIN | HAS_DROPOUT
rule("wide", "four-waves", tile_q=64, waves=4)
rule("wide sparse", "full", _IS_FULL, **_SHORTEST)
rule("wide sparse", "lean", _IS_WIDE & _NEEDS_MORE, lean=True)
rule("sparse", "few-waves", _IS_LARGE & (_WAVES < 4), **_SHORTEST)
rule("sparse", "full-few-waves", _IS_FULL & (_WAVES < 4), lean=True)
rule("sparse", "dropout", HAS_DROPOUT, queries="lds")
rule("sparse", "wide-tall", _IS_WIDE & (_TILE_Q > 64), tile_q=64)

rule = RULES.on("attention", HAS_FEW_REGISTERS & (OPERAND_COPIES == 1))
rule("tiled", "busy", _IS_BUSY | HAS_DROPOUT, tile_k=32, queries="lds")
rule("tiled", "decoded-far-mask", _IS_LARGE & IS_DECODED & HAS_FAR_MASK, lean=True)
rule("tiled wide sparse", "one-loop", IS_DECODED, mask_free=False)
rule("split sparse", "busy", _IS_BUSY, queries="lds")
rule("split", "wide", field("spec.tile_dv") > 128, **_SHORTEST)
_IS_SCATTERED = IS_DECODED | HAS_FAR_MASK | _HAS_ODD_PAGES
rule("split", "wide-busy", _IS_WIDE & _IS_SCATTERED, lazy=True, lean=True)
rule("sparse", "short-steps", _TILE_K > 32, tile_k=32)

# Where two lanes hold each element of an operand, the operands take twice the registers.
rule = RULES.on("attention", HAS_FEW_REGISTERS & (OPERAND_COPIES > 1))
_IS_CROWDED = _IS_BUSY | _HAS_ODD_PAGES
rule("tiled sparse", "halved-steps", (_IS_LARGE | _IS_CROWDED) & (_TILE_K > 32), tile_k=32)
rule("tiled", "crowded", _IS_LARGE & _IS_CROWDED, **_SHORTEST)
rule("tiled", "large-decoded", _IS_LARGE & IS_DECODED, mask_free=False)
rule("split", "shared", _IS_LARGE, **_SHORTEST, waves=where(ROWS > 32, 4, 2), k_buffers=1)
rule("split", "lean", _IS_WIDE, lean=True, lazy=True)
_HAS_TABLES = (field("inputs.qq_bias") != "") | (field("inputs.mask") != "")
rule("split", "tables", _IS_LARGE & _HAS_TABLES, lazy=True)
rule("sparse", "padded", _IS_WIDE & (_WAVES == 1), banks="padded")
