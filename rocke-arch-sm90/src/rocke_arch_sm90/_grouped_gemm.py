"""Which tile suits a grouped GEMM on Hopper: of a few, the one that should take least time.

The groups' sizes are not known, so each is taken to end anywhere in its last tile.
"""

from __future__ import annotations

from attrs import evolve

from rocke.expr import Expr, Term, ceil_div, field, maximum, minimum
from rocke.plugin import Heuristic
from rocke_arch_sm90 import _gemm

_TOTAL, _N = field("total"), field("N")
_K = field("K") * field("bytes_ab") // 2
"""In 16-bit terms."""
_FILLED = minimum(field("groups"), _TOTAL)

_FIRST, *_OTHERS = (64, 128, 8), (64, 256, 4), (128, 128, 6), (128, 256, 4)
"""Rows, columns and stages. All suit a gate, which halves them."""


def _estimate(m: Expr | int, n: Expr | int) -> Expr:
    """In microseconds, with the factors of GEMM's estimate."""
    tiles = maximum(_TOTAL // m + _FILLED // 2, _FILLED) * ceil_div(_N, n)
    each = _K * (0.157e-6 * m * n + 12.1e-6 * (m + n)) + 0.5
    busy = ceil_div(tiles, field("target.compute_units")) * each
    memory = 0.81e-6 * (_TOTAL * (_K + _N) + _FILLED * _N * _K)
    return (busy**3 + memory**3) ** (1 / 3)


def _advice(name: str, when: Term, **spec: Term) -> Heuristic:
    """They apply in the order of their names, so the tiles come first."""
    return Heuristic(
        name=f"sm90.grouped_gemm.{name}",
        family="grouped_gemm",
        candidate=name.partition(".")[0],
        targets=("sm90",),
        when=when,
        spec=spec,
    )


def _tile(m: int, n: int, stages: int) -> dict[str, Term]:
    return {"tile_m": m, "tile_n": n, "warp_m": m // 16, "warp_n": 1, "stages": stages}


def _is_better(m: int, n: int) -> Expr:
    """The sums of a wide tile leave too few registers for block scales."""
    is_faster = _estimate(m, n) < _estimate(field("spec.tile_m"), field("spec.tile_n"))
    return is_faster & (field("block_k") == 0) if n > 128 else is_faster


_SHARED = ("producer.engine", "producer.shuffled", "producer.unfit")
"""What is said of a GEMM's producer that holds whatever its tile is."""

HEURISTICS = (
    _advice("producer", True, **_tile(*_FIRST), persistent=True, chiplet_swizzle=True),
    *(
        _advice(f"producer.{m}x{n}", _is_better(m, n), **_tile(m, n, stages))
        for m, n, stages in _OTHERS
    ),
    *(
        evolve(each, name=each.name.replace("gemm", "grouped_gemm"), family="grouped_gemm")
        for each in _gemm.HEURISTICS
        if each.candidate != "producer" or each.name.endswith(_SHARED)
    ),
)
