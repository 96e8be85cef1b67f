"""Embedding, transposes and permutations, with their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

import rocke_family_elementwise as family
from rocke_torch._derived import with_destination
from rocke_torch._op import Gradient, Named


def _save_indices(tensors: Named, options: Named, result: Tensor) -> None:
    options["entries"] = tensors.pop("weight").shape[0]


def _embedding_backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    """It is torch's own, with a spare entry for the indices that lie outside the table."""
    indices, entries, padding = saved["input"], saved["entries"], saved["padding_idx"]
    indices = torch.where((indices >= 0) & (indices < entries), indices, entries)
    padding = -1 if padding is None else padding + entries * (padding < 0)
    backward = torch.ops.aten.embedding_dense_backward
    sums = backward(grad, indices, entries + 1, padding, saved["scale_grad_by_freq"])
    return {"weight": sums[:entries]}


def _save_nothing(tensors: Named, options: Named, result: Tensor) -> None:
    tensors.clear()


def _permute_backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    dims = [axis % grad.dim() for axis in saved.pop("dims")]
    return {"input": permute(grad, tuple(map(dims.index, range(len(dims)))), **saved)}


def _transpose_backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    return {"input": transpose(grad, **saved)}


embedding = with_destination(
    family.embedding, "out", gradient=Gradient(_save_indices, _embedding_backward)
)
permute = with_destination(
    family.permute, "out", gradient=Gradient(_save_nothing, _permute_backward)
)
transpose = with_destination(
    family.transpose, "out", gradient=Gradient(_save_nothing, _transpose_backward)
)
