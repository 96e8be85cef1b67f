"""The facts about a target and about a request that the rules of both passes read."""

from __future__ import annotations

from rocke.expr import field, maximum, minimum

UNITS = field("target.compute_units")
OPERAND_COPIES = field("target.operand_copies")
HAS_WARPGROUPS = field("target.tensor_copy") & (field("target.shared_atom_rows") == 64)
HAS_LARGE_ATOMS = (field("target.atom_rows") >= 32) & ~HAS_WARPGROUPS
HAS_FEW_REGISTERS = (field("target.max_registers") <= 256) & ~HAS_LARGE_ATOMS & ~HAS_WARPGROUPS
HAS_RINGS = (field("target.copy_bytes") >= 16) & (field("target.shared_bytes") >= 128 * 1024)
"""Wide copies go straight to LDS, which has room for several tiles of K and of V."""

SEEN = minimum(field("seqlen_k"), field("left") + field("right") + field("seqlen_q"))
"""The most keys that a sequence's queries see between them."""
HEAD = maximum(field("spec.tile_d"), field("spec.tile_dv"))
BOTH_HEADS = field("spec.tile_d") + field("spec.tile_dv")
IS_PLAIN, HAS_DROPOUT = field("spec.plain"), field("spec.dropout")
IS_FP8 = field("products") == "fp8"
IS_DECODED = field("kv_dtype") != field("dtype")
"""The cache is in fp8, and is widened in registers."""
IS_ALIGNED = field("spec.near") & (field("spec.vector") >= 8) & ~IS_DECODED
"""K and V move in whole vectors, with 32-bit offsets, just as they lie."""
HAS_FAR_MASK = (field("inputs.mask") != "") & (field("spec.mask_run") == 0)
"""Each element of the mask has a 64-bit address of its own."""
