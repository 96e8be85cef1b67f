"""FlexAttention's `BlockMask` as a table of the blocks that are kept, and a mask of the scores.

It lists full blocks, which are seen whole, and partial ones, inside which its `mask_mod` decides.
Whoever has one has imported torch, so its functions are taken from there.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rocke import ArgumentError

_FLEX = "torch.nn.attention.flex_attention"


def is_flex_mask(value: object) -> bool:
    return hasattr(value, "kv_num_blocks") and isinstance(value, sys.modules[_FLEX].BlockMask)


def read_flex_mask(blocks: Any, query: Any, key: Any) -> tuple[Any, Any]:
    """The table and the mask, on the host if the query is. With no `mask_mod` there is no mask."""
    batch, heads, queries, keys = _sizes(blocks, query, key)
    (rows, columns), flex = blocks.BLOCK_SIZE, sys.modules[_FLEX]
    width, full, mask = -(-keys // columns), None, None
    kept = _table(blocks.kv_num_blocks, blocks.kv_indices, width)
    if blocks.full_kv_indices is not None:
        full = _table(blocks.full_kv_num_blocks, blocks.full_kv_indices, width)
        kept = kept | full
    if blocks.mask_mod is not flex.noop_mask:
        # A table that the batch or the heads share still has its mask_mod called for each of them.
        mask = flex.create_mask(blocks.mask_mod, batch, heads, queries, keys, kept.device)
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].bool()
        if full is not None:
            full = full.repeat_interleave(columns, -1)[..., :keys]
            mask = mask | full.repeat_interleave(rows, -2)[..., :queries, :]
    if isinstance(query, np.ndarray):
        return kept.numpy(force=True), None if mask is None else mask.numpy(force=True)
    return kept, mask


def _sizes(blocks: Any, query: Any, key: Any) -> tuple[int, int, int, int]:
    """The batch, the heads, the queries and the keys, if the `BlockMask` is for those."""
    of_q, of_k = (tuple(getattr(array, "shape", ())) for array in (query, key))
    if len(of_q) != 4 or len(of_k) != 4:
        raise ArgumentError(
            f"query and key have the shapes {of_q} and {of_k}; with a BlockMask, pass "
            "[batch, heads, positions, features]"
        )
    sizes = max(of_q[0], of_k[0]), max(of_q[1], of_k[1]), of_q[2], of_k[2]
    *lead, rows = blocks.kv_num_blocks.shape
    if (
        tuple(blocks.seq_lengths) != sizes[2:]
        or rows != -(-sizes[2] // blocks.BLOCK_SIZE[0])
        or any(has not in (1, want) for has, want in zip(lead[::-1], sizes[1::-1], strict=False))
    ):
        raise ArgumentError(
            f"the BlockMask is for the shape {tuple(blocks.shape)}, in {rows} rows of blocks, but "
            f"the scores have the shape {sizes}; create one for that"
        )
    return sizes


def _table(counts: Any, indices: Any, width: int) -> Any:
    """Lists of blocks as a table. `to_dense` would take their length for the number of blocks."""
    torch = sys.modules["torch"]
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    spots = torch.where(is_listed & (indices >= 0) & (indices < width), indices, width)
    table = spots.new_zeros((*spots.shape[:-1], width + 1), dtype=torch.bool)
    return table.scatter(-1, spots.long(), True)[..., :width]
