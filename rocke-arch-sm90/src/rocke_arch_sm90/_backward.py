"""Which spec suits attention's backward pass on Hopper."""

from __future__ import annotations

from rocke.expr import Term, ceil_div, field, maximum, where
from rocke.plugin import Heuristic


def _advice(name: str, when: Term, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"sm90.attention_backward.{name}",
        family="attention_backward",
        candidate="tiled",
        targets=("sm90",),
        when=when,
        spec=spec,
    )


# wgmma reads its operands in panels of 64 features.
_TILE_D, _TILE_DV = (ceil_div(field(head), 64) * 64 for head in ("hdim_q", "hdim_v"))
_HAS_PRODUCER = field("is_mappable") & (field("vector") == 8)
_IS_NARROW = maximum(_TILE_D, _TILE_DV) <= 128
_IS_SIMPLE = field("is_plain") & (field("dropout_p") == 0)

HEURISTICS = (
    _advice(
        "1-warpgroup",
        True,
        atom=64,
        held="lds",
        tile_d=_TILE_D,
        tile_dv=_TILE_DV,
        together=_IS_NARROW,
        dq_step=64,
        dkv_step=64,
    ),
    _advice("2-producer", _HAS_PRODUCER, producer=True, direct=True, dq_buffers=2, dkv_buffers=2),
    _advice(
        "3-two-warpgroups",
        _HAS_PRODUCER & _IS_NARROW,
        dq_waves=8,
        dkv_waves=8,
        dq_step=where(_IS_SIMPLE, 128, 64),
        pingpong=True,
    ),
)
