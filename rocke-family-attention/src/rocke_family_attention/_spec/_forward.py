"""The spec of the forward kernels."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import attrs
from attrs import frozen

from rocke_family_attention._signature._access import MASK_RUNS
from rocke_family_attention._signature._forward import canonical_inputs, read_inputs
from rocke_family_attention._signature._tensors import DATA, MAX_SIZE, PRODUCTS
from rocke_family_attention._spec._common import Allowed, checked_fields

MAX_SPLITS = 128

_RANGES = {
    "tile_q": (1, 256),
    "tile_k": (1, 256),
    "waves": (1, 16),
    "atom": (0, 64),
    "splits": (1, MAX_SPLITS),
    "k_buffers": (0, 3),
    "v_buffers": (0, 3),
    "k_slices": (1, 8),
    **dict.fromkeys(("tile_d", "tile_dv", "group"), (1, MAX_SIZE)),
    "page_size": (0, MAX_SIZE),
}
_CHOICES: Allowed = {
    **{name: range(least, most + 1) for name, (least, most) in _RANGES.items()},
    "kernel": ("tiled", "scalar"),
    "queries": ("direct", "registers", "lds"),
    "banks": ("swizzled", "padded"),
    "vector": (1, 2, 4, 8, 16),
    "mask_run": MASK_RUNS,
    "products": PRODUCTS,
    **dict.fromkeys(("dtype", "kv_dtype", "out_dtype"), DATA),
}


@frozen(kw_only=True)
class AttentionSpec:
    """The first fields are choices, and those from `dtype` on follow from the request.

    Attributes:
        kernel: `tiled` runs on the matrix units. `scalar` has a thread for each result.
        tile_q, tile_k: The rows, and the keys, of one step. Rows are the queries of all the heads
            that share a KV head.
        waves: They divide the rows.
        atom: The rows of the matrix instruction, or 0 for the fewest.
        splits: Divide the keys among this many workgroups. A second kernel merges their results.
            All counts above 1 share their kernels.
        k_buffers, v_buffers: The tiles that LDS holds. With 0, each wave reads global memory.
        k_slices: K comes in this many slices of the head, and a buffer holds one.
        direct: K and V are copied straight to LDS, not staged in registers.
        lean: No staged tile, and no address of one, stays in registers during the math.
        early_v: V is loaded ahead of K, at the start of a step. Otherwise after the scores.
        staggered: V is waited for when it is needed, and not together with K.
        queries: Q is loaded `direct` to the registers that multiply it, gets to those `registers`
            through LDS, or is read from `lds` at each step.
        banks: LDS is `swizzled` or `padded` against bank conflicts.
        interleave: A step's softmax runs beside the product with the values of the step before.
        mask_free: The tiles that lie wholly inside the band get a loop of their own.
        lazy: The output is rescaled only when a score far exceeds its row's maximum so far.
        producer: A wave of its own brings Q, K and V by TMA.
        pingpong: With a producer, the warpgroups take turns at the matrix unit.
        persistent: One workgroup for each compute unit loops over the tiles of rows.
        tile_d, tile_dv: The head sizes, rounded up.
        group: The query heads of one KV head.
        vector: The elements in one access to q, k, v or out, as far as 16 bytes hold them.
        near: K and V can be reached with 32-bit offsets.
        plain: A score is its product times a positive number, so it can be scaled late.
        mask_run: The keys in one access to a mask that is near and has its keys together; else 0.
    """

    kernel: str = "tiled"
    tile_q: int = 64
    tile_k: int = 64
    waves: int = 4
    atom: int = 0
    splits: int = 1
    k_buffers: int = 1
    v_buffers: int = 1
    k_slices: int = 1
    direct: bool = False
    lean: bool = False
    early_v: bool = True
    staggered: bool = True
    queries: str = "direct"
    banks: str = "swizzled"
    interleave: bool = False
    mask_free: bool = True
    lazy: bool = False
    producer: bool = False
    pingpong: bool = False
    persistent: bool = False
    dtype: str = "fp16"
    kv_dtype: str = "fp16"
    out_dtype: str = "fp16"
    products: str = ""
    tile_d: int = 128
    tile_dv: int = 128
    group: int = 1
    vector: int = 8
    near: bool = True
    capped: bool = False
    dropout: bool = False
    plain: bool = False
    mask_run: int = 0
    page_size: int = 0
    inputs: str = attrs.field(default="", converter=canonical_inputs)

    def __attrs_post_init__(self) -> None:
        spec_fields(attrs.asdict(self))

    @property
    def dtypes(self) -> dict[str, str]:
        """The type of every tensor that the kernels are given."""
        main = {"q": self.dtype, "k": self.kv_dtype, "v": self.kv_dtype, "out": self.out_dtype}
        return main | read_inputs(self.inputs)

    @property
    def is_sparse(self) -> bool:
        return not self.dtypes.keys().isdisjoint(("block_mask", "block_indices"))

    @property
    def transposes_values(self) -> bool:
        """Whether a kernel first transposes V. An 8-bit atom needs that, and TMA cannot do it."""
        return self.producer and self.products == "fp8"

    @property
    def packed(self) -> int:
        """The heads in a tile of rows. TMA's boxes, of 16 rows or more, hold whole packs."""
        if self.is_sparse:  # each head has blocks of its own
            return 1
        return math.gcd(self.group, 16) if self.producer else self.group

    @property
    def page_rows(self) -> int:
        """The keys of a tile that are sure to be neighbours, if it starts on a page."""
        return math.gcd(self.page_size, self.tile_k)

    @property
    def page_parts(self) -> int:
        return self.tile_k // self.page_rows

    @property
    def name(self) -> str:
        shared = attrs.evolve(self, splits=2) if self.splits > 2 else self
        digest = hashlib.sha256(repr(shared).encode()).hexdigest()[:12]
        tile = f"_d{self.tile_d}_t{self.tile_q}x{self.tile_k}" * (self.kernel == "tiled")
        return f"attention_{self.kernel}_{self.dtype}{tile}_{digest}"


def spec_fields(spec: object) -> dict[str, Any]:
    return checked_fields(spec, AttentionSpec, "an attention spec", _CHOICES)
