"""What `rocke tune` tries: changes to the spec that the tiled candidate has on the target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from rocke.expr import Term
from rocke.target import Target
from rocke_family_attention._backward._request import AttentionBackwardRequest
from rocke_family_attention._design import MAX_HEAD


def specs(
    request: AttentionBackwardRequest, target: Target
) -> Iterator[tuple[str, Mapping[str, Term]]]:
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


def smaller(request: AttentionBackwardRequest) -> AttentionBackwardRequest:
    """One KV head with its queries, over ragged tiles."""
    is_scalar = request.dtype == "fp32" or max(request.hdim_q, request.hdim_v or 0) > MAX_HEAD
    most = 9 if is_scalar else 300
    return request.replace(
        batch=min(request.batch, 2),
        nhead_q=request.nhead_q // request.nhead_k,
        nhead_k=1,
        seqlen_q=min(request.seqlen_q, most),
        seqlen_k=min(request.seqlen_k, most),
    )
