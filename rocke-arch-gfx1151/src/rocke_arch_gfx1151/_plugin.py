"""gfx1151 (RDNA 3.5): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field, maximum, where
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import bf16_by_addition, shared_advice, wmma, wmma_target

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}

_TARGET = wmma_target(
    "gfx1151",
    generation="gfx11",
    description="AMD Ryzen AI Max (RDNA 3.5)",
    lds_bytes=65536,
    compute_units=40,
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx11", terms) for terms in ("f16", "bf16", "iu8")),
        bf16_by_addition(),
    ),
)


def _advice(name: str, when: Term = True, **spec: Term) -> Heuristic:
    family, candidate, *_ = name.split(".")
    return Heuristic(
        name=f"gfx1151.{name}",
        family=family,
        candidate=candidate,
        targets=("gfx1151",),
        when=when,
        spec=spec,
    )


_ROWS = field("seqlen_q") * field("spec.group")
_HAS_BLOCKS, _IS_GATED = field("block_k") == 128, field("activation") == "gated_silu"
_READS_MATRICES = (field("inputs.residual") != "") | (field("epilogue") != "")
"""Beside A and B, as a formula may."""
_IS_PAGED = field("page_size") > 0
_IS_DECODED = field("kv_dtype") != field("dtype")
_IS_ALIGNED = (field("spec.vector") == 8) & (field("page_size") % 8 == 0)
_IS_LARGE = maximum(field("spec.tile_d"), field("spec.tile_dv")) > 64
_IS_SIMPLE = field("spec.plain") & ~_IS_DECODED & _IS_ALIGNED
_SHARED: dict[str, Term] = {
    "waves": where(_ROWS > 32, 4, 2),
    "tile_q": where(_ROWS > 32, 64, 32),
    "tile_k": 16,
    "k_buffers": 1,
    "queries": "lds",
}
_IS_WIDE = maximum(field("spec.tile_d"), field("spec.tile_dv")) > 128
_WIDE: dict[str, Term] = {
    "tile_k": 16,
    "queries": "lds",
    "lazy": True,
    "lean": True,
}

# A lane has 256 registers, and holds all 16 terms of each operand: twice what other chips need.
_HEURISTICS = (
    *(
        _advice(f"attention.{name}.pages", _IS_PAGED, near=field("is_near"))
        for name in ("tiled", "wide", "split")
    ),
    _advice("attention.tiled", lazy=~_IS_DECODED, tile_k=where(_IS_SIMPLE & ~_IS_LARGE, 64, 32)),
    _advice("attention.tiled.crowded", _IS_LARGE & ~_IS_SIMPLE, tile_k=16, queries="lds"),
    _advice("attention.tiled.decoded", _IS_LARGE & _IS_DECODED, mask_free=False),
    _advice("attention.split.shared", _IS_LARGE, **_SHARED),
    _advice("attention.sparse", _IS_LARGE, tile_k=16, queries="lds", lazy=True),
    _advice("attention.sparse.crowded", ~_IS_SIMPLE & (field("spec.tile_k") > 32), tile_k=32),
    _advice("attention.sparse.dropout", field("spec.dropout"), queries="lds"),
    _advice("attention.sparse.few-waves", _IS_LARGE & (field("spec.waves") < 4), lean=True),
    _advice("attention.wide", tile_q=64, waves=4, **_WIDE),
    _advice("attention.sparse.wide", _IS_WIDE, **_WIDE),
    _advice("attention.sparse.wide-alone", _IS_WIDE & (field("spec.waves") == 1), banks="padded"),
    _advice("attention.sparse.wide-tall", _IS_WIDE & (field("spec.tile_q") > 64), tile_q=64),
    _advice("attention.split.wide", _IS_WIDE, lean=True, lazy=True),
    _advice(
        "gemm.large",
        field("layout") != "RCR",
        tile_k=where(_IS_GATED & (field("bytes_ab") == 2), 16, 32),
    ),
    # An odd C's inputs are read an element at a time, and each takes a whole register.
    _advice("gemm.large.odd", _READS_MATRICES & (field("spec.vector_c") == 1), warp_m=2, warp_n=4),
    _advice("gemm.medium", warp_n=4),
    *(_advice(f"gemm.{name}.blocks", _HAS_BLOCKS, tile_m=64) for name in ("large", "medium")),
    # Only two waves stage a gated tile.
    _advice("gemm.skinny.gated", _IS_GATED & (field("M") > 16), tile_k=64),
    _advice("gemm.skinny.gated-blocks", _IS_GATED & _HAS_BLOCKS & (field("M") > 32), tile_m=32),
    _advice("attention_backward.tiled", dq_step=16, dkv_step=16),
    _advice("attention_backward.tiled.crowded", _IS_LARGE, held="lds", together=False),
    # Each element of such a mask has a 64-bit address of its own.
    _advice(
        "attention_backward.tiled.with-any-mask",
        (field("inputs.mask") != "") & (field("spec.mask_run") == 0),
        held="lds",
    ),
    _advice(
        "attention_backward.tiled.wide",
        field("spec.tile_d") + field("spec.tile_dv") > 256,
        dq_waves=2,
        dkv_waves=2,
        lean=True,
        mask_free=False,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
