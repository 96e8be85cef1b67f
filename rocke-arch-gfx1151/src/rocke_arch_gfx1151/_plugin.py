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
    _advice("attention.wide", tile_q=64, tile_k=16, waves=4, queries="lds"),
    _advice("gemm.large", field("layout") != "RCR", tile_k=32),
    _advice("gemm.medium", warp_n=4),
    _advice("attention_backward.tiled", dq_step=16, dkv_step=16),
    _advice("attention_backward.tiled.crowded", _IS_LARGE, held="lds", together=False),
    _advice(
        "attention_backward.tiled.wide",
        field("spec.tile_d") + field("spec.tile_dv") > 256,
        dq_waves=2,
        dkv_waves=2,
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return shared_advice(_HEURISTICS, of="gemm", to="grouped_gemm")
