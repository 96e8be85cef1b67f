"""The candidates. They suit any target with 64 KiB of LDS; the rules tune them for it."""

from __future__ import annotations

import functools
import operator

from attrs import evolve

from rocke.expr import Condition, Expr, Term, field, minimum, where
from rocke.plugin import Candidate
from rocke_family_gemm._formats import FLOAT4, FLOAT8
from rocke_family_gemm._program._dense import tiles
from rocke_family_gemm._signature._matrices import IS_GATED

BOTH = "gemm grouped_gemm"

_M, _N, _K = field("M"), field("N"), field("K")
BYTES = field("bytes_ab")
HAS_BLOCKS = field("block_k") == 128
UNITS = field("target.compute_units")
IS_K_MAJOR = (field("order_a") == "R") & (field("order_b") == "C")
_TILES = tiles(field("spec.tile_m"), field("spec.tile_n"))
_FEW_ROWS = where(_M <= 16, 16, where(_M <= 32, 32, 64))


def _is_foreign(fact: str) -> Expr:
    lacks = ((field(fact) == name) & ~field(f"target.multiplies_{name}") for name in FLOAT8)
    return functools.reduce(operator.or_, lacks)


_IS_MIXED = field("dtype") != field("dtype_b")
IS_WIDENED = (BYTES == 1) & (
    _is_foreign("dtype") | _IS_MIXED & (_is_foreign("dtype_b") | ~field("target.mixes_formats"))
)


def _split(least_depth: int) -> Term:
    """The most parts of K that idle compute units can take, none of them too shallow."""
    split: Term = 1
    for parts in (2, 4, 8, 16):
        split = where((_TILES * parts <= UNITS) & (parts * least_depth <= _K), parts, split)
    return split


def _aligned(size: int) -> tuple[Condition, ...]:
    def vectors(operand: str) -> Expr:
        return field(f"spec.vector_{operand}") * BYTES >= size

    return (
        Condition(vectors("a"), f"the rows of A are not aligned to {size} bytes"),
        Condition(vectors("b"), f"the rows of B are not aligned to {size} bytes"),
        Condition(~field("spec.wide"), "a stride is negative or huge"),
    )


def _depth(size: int) -> Term:
    """The K that fills that many bytes of registers, or at most that of one block of scales."""
    depth = size // where(IS_WIDENED, 2, BYTES)
    return where(HAS_BLOCKS, minimum(depth, 128), depth)


# Half of a gated tile fits only the smaller scaled atom, whose K is 128.
_GENERAL_DEPTH = where(
    IS_GATED & (field("block_k") == 32) & (field("dtype") != FLOAT4), 128, _depth(64)
)


def _spec(name: str, tile: tuple[Term, Term, Term], warps: tuple[int, Term]) -> dict[str, Term]:
    return {
        "name": f"gemm_{name}",
        **dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True)),
        **dict(zip(("warp_m", "warp_n"), warps, strict=True)),
    }


_DENSE = (
    Candidate(
        name="producer",
        family="gemm",
        description="best where TMA can load the tiles",
        spec={**_spec("producer", (128, 128, _depth(128)), (2, 2)), "pipeline": "producer"},
        rank=5,
        conditions=_aligned(16),
    ),
    Candidate(
        name="large",
        family="gemm",
        description="best when its tiles fill three quarters of the GPU",
        spec={
            # Block scales need a second accumulator.
            **_spec("large", (where(HAS_BLOCKS, 128, 256), 128, _depth(128)), (4, 2)),
            "chiplet_swizzle": True,
        },
        rank=where((_M > 128) & (_N > 128) & (_TILES * 4 >= UNITS * 3), 10, 50),
        conditions=(
            *_aligned(16),
            Condition(~IS_WIDENED, "its tiles leave no registers to widen {dtype} in"),
        ),
    ),
    Candidate(
        name="skinny",
        family="gemm",
        description="best when M is at most 64",
        spec={
            **_spec("skinny", (_FEW_ROWS, 64, _depth(256)), (1, where(IS_GATED, 2, 4))),
            "pipeline": "compv4",
            "split_k": _split(512),
        },
        rank=where(_M <= 64, 20, 60),
        conditions=_aligned(8),
    ),
    Candidate(
        name="medium",
        family="gemm",
        description="for other aligned problems",
        spec={
            **_spec("medium", (128, 128, _depth(128)), (2, 2)),
            "split_k": _split(1024),
        },
        rank=30,
        conditions=_aligned(8),
    ),
    Candidate(
        name="general",
        family="gemm",
        description="takes any alignment and any strides",
        spec={**_spec("general", (64, 64, _GENERAL_DEPTH), (2, 2)), "persistent": _TILES > 2**20},
        rank=40,
    ),
)
CANDIDATES = (
    *_DENSE,
    *(evolve(each, family="grouped_gemm", spec={**each.spec, "split_k": 1}) for each in _DENSE),
)
