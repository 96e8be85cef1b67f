"""How the candidates change with a target's capabilities. Later rules override earlier ones."""

from __future__ import annotations

from rocke.expr import field, minimum, where
from rocke.plugin import RuleSet
from rocke_family_gemm._formats import FLOAT4
from rocke_family_gemm._signature._matrices import IS_GATED
from rocke_family_gemm._tuning._candidates import BOTH, BYTES, HAS_BLOCKS, IS_K_MAJOR
from rocke_family_gemm._tuning._warpgroups import HAS_WARPGROUPS

_HAS_LARGE_ATOMS = field("target.atom_rows") >= 32
_HAS_RINGS = (field("target.copy_bytes") >= 16) & (field("target.shared_bytes") >= 144 * 1024)
_HAS_FEW_REGISTERS = (field("target.max_registers") <= 256) & ~_HAS_LARGE_ATOMS & ~HAS_WARPGROUPS
_COPIES = field("target.operand_copies")

_VECTORS = field("spec.vector_a"), field("spec.vector_b")
_READS_MATRICES = (field("inputs.residual") != "") | (field("epilogue") != "")
"""Whether the epilogue reads a matrix beside A and B, or has a formula that may."""
_WIDENS_BYTES = (BYTES == 1) & (field("out_dtype") == "fp32")

RULES = RuleSet()

# With 32 lanes, eight waves keep each thread's share of a tile small.
RULES.on(BOTH, field("target.wave_size") == 32)("medium", "eight-waves", warp_n=4)

# With large atoms, the largest accumulator fits in eight waves, whose halves take turns.
rule = RULES.on(BOTH, _HAS_LARGE_ATOMS)
rule("large", "256x256", tile_m=256, tile_n=256, tile_k=64 // BYTES, warp_m=2, warp_n=4)
rule("large", "pingpong", pipeline="pingpong")

# Two buffers of that tile fill a small LDS, and the next one waits in registers. Transposing bytes
# takes registers too. Block scales need a second accumulator, and are applied once to each block.
rule = RULES.on(BOTH, _HAS_LARGE_ATOMS & ~_HAS_RINGS)
rule("large", "transposed-bytes", (BYTES == 1) & ~IS_K_MAJOR, tile_n=128, warp_m=4, warp_n=2)
_DEPTH = where((field("order_a") == "C") & (field("order_b") == "R"), 64, 128)
rule("large", "blocks", HAS_BLOCKS, tile_m=128, tile_n=128, tile_k=_DEPTH, warp_m=2, warp_n=4)

# Copies of 16 bytes a lane go straight to a ring of buffers. Four shallow steps fit where two deep
# ones would, so two stay in flight across each wait.
rule = RULES.on(BOTH, _HAS_LARGE_ATOMS & _HAS_RINGS)
_RING = {"pipeline": "compv4", "direct_to_lds": True, "stages": 3}
rule("medium skinny", "ring", minimum(*_VECTORS) * BYTES == 16, **_RING)
rule("large", "ring", direct_to_lds=True, stages=4)
_ONE_BLOCK = {"tile_n": 128, "tile_k": 128 // BYTES, "warp_m": 4, "warp_n": 2}
rule("large", "ring-blocks", HAS_BLOCKS, **_RING, **_ONE_BLOCK)
# The larger atom needs half as many scales.
rule("large", "fp4", field("dtype") == FLOAT4, pipeline="compv4", warp_tile_m=32)

# A large register file holds the largest tile in sixteen waves, and staging it there takes fewer
# instructions than copying. But each then has too few registers for some epilogues.
rule = RULES.on(BOTH, (field("target.max_registers") >= 1024) & ~_HAS_LARGE_ATOMS)
rule("large", "sixteen-waves", field("block_k") == 0, tile_m=256, tile_n=256, warp_m=4, warp_n=4)
_IS_CROWDED = _WIDENS_BYTES | IS_GATED & ~IS_K_MAJOR | _READS_MATRICES
rule("large", "crowded", _IS_CROWDED, tile_n=128, warp_n=2)
_CAN_COPY = _HAS_RINGS & (_VECTORS[0] == 8) & (_VECTORS[1] == 8)
rule("medium skinny", "direct", _CAN_COPY, pipeline="compv4", direct_to_lds=True)

# With few registers: an odd C's inputs take a register for each element, and only two waves stage
# a gated tile.
rule = RULES.on(BOTH, _HAS_FEW_REGISTERS)
rule("large", "odd", _READS_MATRICES & (field("spec.vector_c") == 1), warp_m=2, warp_n=4)
rule("skinny", "gated", IS_GATED & (field("M") * _COPIES > 32), tile_k=64)
rule("skinny", "gated-blocks", IS_GATED & HAS_BLOCKS & (field("M") > 32), tile_m=32)

# A lane holds each of its columns' block scales, so a wave takes few columns.
rule = RULES.on(BOTH, _HAS_FEW_REGISTERS & (_COPIES == 1))
rule("large", "few-columns", HAS_BLOCKS, warp_m=2, warp_n=4)
_HAS_MANY_SCALES = (field("inputs.scale_b") == "fp32_128x1") | HAS_BLOCKS & _READS_MATRICES
rule("large", "many-scales", _HAS_MANY_SCALES, tile_m=64)
rule("large", "bytes", (BYTES == 1) & ~IS_K_MAJOR | _WIDENS_BYTES, tile_k=64)

# Where two lanes hold each element of an operand, the operands take twice the registers.
rule = RULES.on(BOTH, _HAS_FEW_REGISTERS & (_COPIES > 1))
rule("large", "transposed", field("layout") != "RCR", tile_k=where(IS_GATED & (BYTES == 2), 16, 32))
rule("large medium", "short-blocks", HAS_BLOCKS, tile_m=64)
