"""Which spec suits attention's backward pass on Hopper."""

from __future__ import annotations

from rocke.expr import Term, ceil_div, field, maximum, minimum, where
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
_HEAD = maximum(_TILE_D, _TILE_DV)
_HAS_PRODUCER = field("is_mappable") & (field("vector") == 8)
_IS_SIMPLE = field("is_plain") & (field("dropout_p") == 0)
_SEEN = minimum(field("seqlen_k"), field("left") + field("right") + field("seqlen_q"))

_UNITS = field("target.compute_units")
_DQ_JOBS, _DKV_JOBS = (
    field("batch") * field(f"nhead_{x}") * ceil_div(field(f"seqlen_{x}"), 128) for x in "qk"
)
_FILLS = _UNITS * where(field("is_banded"), 1.5, 0.75) <= _DKV_JOBS * field("spec.splits")
"""Under a causal mask, the longest job takes twice the mean."""


def _pairs_fill() -> Term:
    """Persistent workgroups take two jobs at a time, and cannot know which sequences are long."""
    places = ceil_div(_DKV_JOBS, 2 * _UNITS) * 2 * _UNITS
    return (field("inputs.cu_seqlens_k") == "") & (places * 0.92 <= _DKV_JOBS)


_SHORT_STEP = where(_HEAD == 64, 32, 16)

HEURISTICS = (
    # Without the engine, tiles are staged in registers, which only short steps leave room for.
    _advice(
        "staged",
        ~_HAS_PRODUCER,
        held="lds",
        dq_waves=8,
        dkv_waves=8,
        dq_step=_SHORT_STEP,
        dkv_step=_SHORT_STEP,
    ),
    _advice(
        "producer",
        _HAS_PRODUCER,
        atom=64,
        tile_d=_TILE_D,
        tile_dv=_TILE_DV,
        together=_HEAD <= 128,
        held="lds",
        producer=True,
        direct=True,
        dq_step=64,
        dkv_step=64,
        dq_buffers=2,
        dkv_buffers=2,
    ),
    # With 64 rows, two workgroups share a multiprocessor, and each starts while the other works.
    _advice(
        "producer.dq-128",
        _HAS_PRODUCER & (_HEAD == 128) & (_SEEN > 1024) & (_DQ_JOBS >= _UNITS),
        dq_waves=8,
        dq_step=where(_IS_SIMPLE, 128, 64),
    ),
    _advice(
        "producer.dkv-128", _HAS_PRODUCER & (_HEAD <= 128) & _FILLS, dkv_waves=8, pingpong=True
    ),
    _advice(
        "producer.persistent",
        _HAS_PRODUCER & (_HEAD == 128) & _IS_SIMPLE & (field("spec.splits") == 1) & _pairs_fill(),
        persistent=True,
    ),
)
