"""The spec of the backward kernels."""

from __future__ import annotations

import hashlib
from typing import Any

import attrs
from attrs import frozen

from rocke_family_attention._signature._access import MASK_RUNS
from rocke_family_attention._signature._forward import canonical_inputs
from rocke_family_attention._signature._tensors import FLOATS, MAX_SIZE
from rocke_family_attention._spec._common import Allowed, checked_fields
from rocke_family_attention._spec._forward import AttentionSpec

_CHOICES: Allowed = {
    "kernel": ("tiled", "scalar"),
    "atom": range(1, 65),
    **dict.fromkeys(("dq_waves", "dkv_waves"), (1, 2, 4, 8, 16)),
    **dict.fromkeys(("dq_step", "dkv_step"), (16, 32, 64, 128, 256)),
    **dict.fromkeys(("dq_buffers", "dkv_buffers"), range(1, 5)),
    "splits": range(1, 65),
    "held": ("registers", "lds"),
    "dtype": FLOATS,
    **dict.fromkeys(("tile_d", "tile_dv", "group"), range(1, MAX_SIZE + 1)),
    "vector": (1, 2, 4, 8),
    "mask_run": MASK_RUNS,
}


@frozen(kw_only=True)
class BackwardSpec:
    """The first fields are choices, and those from `dtype` on follow from the request.

    In the kernel for dq, a workgroup holds some queries and loops over the keys. In that for dk and
    dv, it holds some keys and loops over the queries of all the heads that share them.

    Attributes:
        kernel: `tiled` runs on the matrix units. `scalar` has a thread for each result.
        atom: The rows of the matrix instruction. Each wave, or warpgroup, holds so many.
        dq_step, dkv_step: The keys, or the queries, of one step.
        dq_buffers, dkv_buffers: The steps that LDS holds.
        together: One kernel gives both dk and dv. Otherwise each has its own, with half the
            accumulators.
        splits: For dk and dv, divide the heads of a group among this many workgroups. More kernels
            add up their results.
        held: What a workgroup holds stays in `registers`, or is read from `lds` at each step.
        direct: Tiles are copied straight to LDS, not staged in registers.
        lean: No staged tile, and no address of one, stays in registers during the math.
        mask_free: The tiles that lie wholly inside the band get a loop of their own.
        producer: A wave of its own brings the tiles by TMA.
        pingpong: With a producer, the warpgroups take turns at the matrix unit.
        persistent: For dk and dv, one workgroup for each compute unit loops over the work tiles.
        near: Every tile can be reached with 32-bit offsets.
    """

    kernel: str = "tiled"
    atom: int = 16
    dq_waves: int = 4
    dq_step: int = 32
    dq_buffers: int = 1
    dkv_waves: int = 4
    dkv_step: int = 32
    dkv_buffers: int = 1
    together: bool = True
    splits: int = 1
    held: str = "registers"
    direct: bool = False
    lean: bool = False
    mask_free: bool = True
    producer: bool = False
    pingpong: bool = False
    persistent: bool = False
    dtype: str = "fp16"
    tile_d: int = 128
    tile_dv: int = 128
    group: int = 1
    vector: int = 8
    near: bool = True
    capped: bool = False
    dropout: bool = False
    plain: bool = False
    mask_run: int = 0
    inputs: str = attrs.field(default="", converter=canonical_inputs)

    def __attrs_post_init__(self) -> None:
        backward_spec_fields(attrs.asdict(self))

    @property
    def forward(self) -> AttentionSpec:
        """What the parts that both directions share need to know."""
        shared = ("group", "vector", "near", "capped", "dropout", "plain", "mask_run")
        return AttentionSpec(
            **{name: getattr(self, name) for name in shared},
            dtype=self.dtype,
            kv_dtype=self.dtype,
            out_dtype=self.dtype,
            inputs=f"{self.inputs},lse",
        )

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        head = f"_d{self.tile_d}" * (self.kernel == "tiled")
        return f"attention_backward_{self.kernel}_{self.dtype}{head}_{digest}"


def backward_spec_fields(spec: object) -> dict[str, Any]:
    return checked_fields(spec, BackwardSpec, "a backward spec", _CHOICES)
