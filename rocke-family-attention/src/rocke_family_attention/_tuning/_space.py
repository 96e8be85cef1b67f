"""What `rocke tune` tries: changes to the spec that each candidate has on the target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rocke.expr import Term
from rocke.plugin import Space
from rocke.target import Target
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._forward import AttentionRequest
from rocke_family_attention._spec._common import MAX_HEAD

_Fields = Mapping[str, Term]

_FEW_ROWS = 64
"""With no more rows than this in a KV head, the keys are split."""
_LEAST_KEYS = 128
"""The fewest keys in a split."""


def _specs(request: AttentionRequest, target: Target) -> Iterator[tuple[str, _Fields]]:
    rows = request.seqlen_q * request.nhead_q // request.nhead_k
    yield from ((candidate, {}) for candidate in ("tiled", "wide", "split", "sparse"))
    if request.block_q:
        yield from (("sparse", fields) for fields in _prefill(request, target, request.seqlen_q))
    elif rows <= _FEW_ROWS:
        yield from (("split", fields) for fields in _decode(request, target))
    else:
        is_wide = max(request.hdim_q, request.hdim_v or 0) > 128
        candidate = "wide" if is_wide else "tiled"
        yield from ((candidate, fields) for fields in _prefill(request, target, rows))


def _decode(request: AttentionRequest, target: Target) -> Iterator[_Fields]:
    """Splits that give each compute unit from half a workgroup to sixteen."""
    heads, units = request.batch * request.nhead_k, target.compute_units
    possible = [1 << n for n in range(8) if not n or _LEAST_KEYS << n <= request.seqlen_k]
    useful = [n for n in possible if units <= 2 * n * heads <= 32 * units]
    nearest = possible[:1] if heads > units else possible[-2:]
    depths = ((64, 128), (2, 3)) if target.tensor_copy else ((), ())
    for splits, tile_k, buffers in itertools.product(useful or nearest, *depths):
        yield {"splits": splits, "tile_k": tile_k, "k_buffers": buffers, "v_buffers": buffers}
    for splits, tile_k, k_buffers in itertools.product(useful or nearest, (16, 32, 64), (0, 1)):
        yield {"splits": splits, "tile_k": tile_k, "k_buffers": k_buffers}


def _prefill(request: AttentionRequest, target: Target, rows: int) -> Iterator[_Fields]:
    # An atom of several waves gives each of them 16 rows, as does the smallest of one wave.
    shared = sorted({atom.shape[0] for atom in target.shared_mma_atoms})
    own = sorted({atom.shape[0] for atom in target.mma_atoms})
    is_direct = request.kv_dtype in (None, request.dtype)
    atoms = [(atom, 16) for atom in shared] if shared and is_direct else [(a, a) for a in own]
    for (atom, each), tile_q, tile_k in itertools.product(atoms, (64, 128, 256), (64, 128)):
        if not 4 <= (waves := tile_q // each) <= 8 or tile_q >= 2 * rows:
            continue
        tile = {"atom": atom, "tile_q": tile_q, "tile_k": tile_k, "waves": waves}
        for interleave in (False, True):
            yield {**tile, "interleave": interleave}
        if atom in shared and target.tensor_copy:
            for pingpong, persistent in itertools.product((False, True), repeat=2):
                yield {**tile, "pingpong": pingpong, "persistent": persistent}
        blocks = request.batch * request.nhead_k * -(-rows // tile_q)
        for splits in (2, 4, 8):
            is_idle = target.compute_units < 4 * blocks * splits <= 8 * target.compute_units
            if is_idle and splits * 4 * _LEAST_KEYS <= request.seqlen_k:
                yield {**tile, "splits": splits}


def _backward(request: AttentionBackwardRequest, target: Target) -> Iterator[tuple[str, _Fields]]:
    """The two kernels' times add up, so each one's fields are varied with the other's fixed."""
    yield "tiled", {}
    steps = (64, 128) if target.shared_mma_atoms else (32, 64)
    for kernel, waves, step, buffers in itertools.product(("dq", "dkv"), (4, 8), steps, (1, 2, 3)):
        fields = {"waves": waves, "step": step, "buffers": buffers}
        yield "tiled", {f"{kernel}_{name}": value for name, value in fields.items()}
    yield from (("tiled", {"together": together}) for together in (False, True))
    if request.batch * request.nhead_k * request.seqlen_k <= 512 * target.compute_units:
        yield from (("tiled", {"splits": splits}) for splits in (1, 2, 4, 8))
    if target.tensor_copy:
        for pingpong, persistent in itertools.product((False, True), repeat=2):
            yield "tiled", {"pingpong": pingpong, "persistent": persistent}
    else:
        for atom, held in itertools.product((16, 32), ("registers", "lds")):
            yield "tiled", {"atom": atom, "held": held}


def _smaller(request: Any, queries: int, keys: int) -> Any:
    """The request for one KV head and its queries, cut to lengths that leave ragged tiles."""
    return request.replace(
        batch=min(request.batch, 2),
        nhead_q=request.nhead_q // request.nhead_k,
        nhead_k=1,
        seqlen_q=min(request.seqlen_q, queries),
        seqlen_k=min(request.seqlen_k, keys),
    )


def _is_scalar(request: Any) -> bool:
    return request.dtype == "fp32" or max(request.hdim_q, request.hdim_v or 0) > MAX_HEAD


def _smaller_forward(request: AttentionRequest) -> Any:
    rows, keys = (8, 100) if _is_scalar(request) else (300, 700)
    # Under a top-left mask, few queries would see few keys.
    heads = 1 if request.causal == "top_left" else request.nhead_q // request.nhead_k
    return _smaller(request, -(-rows // heads), keys)


def _smaller_backward(request: AttentionBackwardRequest) -> Any:
    return _smaller(request, 9, 9) if _is_scalar(request) else _smaller(request, 300, 300)


SPACE = Space(specs=_specs, smaller=_smaller_forward)
BACKWARD_SPACE = Space(specs=_backward, smaller=_smaller_backward)
