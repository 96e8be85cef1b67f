"""Which GEMM spec suits a problem on Hopper."""

from __future__ import annotations

from rocke.expr import Term, field, where
from rocke.plugin import Heuristic

_HAS_PRODUCER = field("spec.pipeline") == "producer"


def _gemm(name: str, when: Term, **spec: Term) -> Heuristic:
    candidate = name.partition(".")[0]
    return Heuristic(
        name=f"sm90.gemm.{name}",
        family="gemm",
        candidate=candidate,
        targets=("sm90",),
        when=when,
        spec=spec,
    )


# wgmma takes four waves along M. Two such groups share a tile, so one multiplies while the other
# waits. Its sums lie in pairs, so whole rows go out through shared memory if they fit there.
_WGMMA: dict[str, Term] = {"warp_m": 8, "warp_n": 1, "persistent": True, "epilogue": "cshuffle"}
_IS_FP32 = field("out_dtype") == "fp32"
# Without a producer, eight waves and cp.async keep mma.sync's operands within the registers.
_CP_ASYNC: dict[str, Term] = {"pipeline": "compv4", "direct_to_lds": True, "warp_n": 4}


HEURISTICS = (
    _gemm(
        "large.wgmma",
        _HAS_PRODUCER,
        tile_m=128,
        tile_n=256,
        stages=4,
        **_WGMMA
        | {
            "epilogue": where(
                (field("order_c") == "R") & (field("spec.vector_c") * where(_IS_FP32, 4, 2) == 16),
                "engine",
                "default",
            )
        },
    ),
    _gemm("large.wgmma-fp32", _HAS_PRODUCER & _IS_FP32, stages=4, epilogue="default"),
    _gemm("large.cp-async", ~_HAS_PRODUCER, tile_m=128, warp_m=2, **_CP_ASYNC),
    _gemm("medium.wgmma", _HAS_PRODUCER, stages=5, **_WGMMA),
    _gemm("medium.cp-async", ~_HAS_PRODUCER, **_CP_ASYNC),
    _gemm("skinny.producer", _HAS_PRODUCER, stages=where(field("M") <= 32, 4, 3)),
    _gemm("skinny.cp-async", ~_HAS_PRODUCER, tile_k=64, **_CP_ASYNC),
)
