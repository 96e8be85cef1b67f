"""The reductions, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_norm as norm
from rocke_torch._arguments import namesake
from rocke_torch._derived import derived, op_of
from rocke_torch._op import Gradient, Named, Op

_Formula = Callable[[Named, list[int], Tensor], Tensor]
"""From what was saved, the reduced axes and the result's gradient with those kept, the input's."""


def _gradient(formula: _Formula, *, needs_values: bool) -> Gradient:
    def save(tensors: Named, options: Named, result: Tensor) -> None:
        options["shape"] = tensors["input"].shape
        tensors |= {"result": result} if needs_values else {"input": None}

    def backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
        shape = saved["shape"]
        dims = [n % len(shape) for n in saved.get("dim") or range(len(shape)) if shape]
        kept = [1 if n in dims else size for n, size in enumerate(shape)]
        saved["result"] = saved["result"].reshape(kept) if needs_values else None
        return {"input": formula(saved, dims, grad.reshape(kept)).expand(shape)}

    return Gradient(save, backward)


def _of_mean(saved: Named, dims: list[int], grad: Tensor) -> Tensor:
    count = functools.reduce(lambda total, n: total * saved["shape"][n], dims, 1)
    return grad / count


def _of_prod(saved: Named, dims: list[int], grad: Tensor) -> Tensor:
    """The product of the others, also where some are 0."""
    x, ends = saved["input"].float(), list(range(-len(dims), 0))
    if not (dims and x.numel()):
        return grad
    rows = (moved := x.movedim(dims, ends)).flatten(ends[0])

    def before(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values[..., :-1], (1, 0), value=1).cumprod(-1)

    others = before(rows) * before(rows.flip(-1)).flip(-1)
    return grad * others.reshape(moved.shape).movedim(ends, dims)


def _of_extreme(saved: Named, dims: list[int], grad: Tensor) -> Tensor:
    """Ties share it evenly."""
    is_best = (saved["input"] == saved["result"]) | saved["input"].isnan()
    shares: Tensor = is_best * (grad.float() / is_best.sum(dims, keepdim=True))
    return shares


def _save_indices(tensors: Named, options: Named, results: tuple[Tensor, Tensor]) -> None:
    options["shape"] = tensors.pop("input").shape
    tensors["indices"] = results[1]


def _to_indices(saved: Named, needed: set[str], grad: Tensor | None, _: Any) -> Named:
    shape, dim, indices = saved["shape"], saved["dim"], saved["indices"]
    if grad is None or not shape:
        return {"input": grad}
    if not saved["keepdim"]:
        grad, indices = grad.unsqueeze(dim), indices.unsqueeze(dim)
    return {"input": grad.new_zeros(shape).scatter(dim, indices, grad)}


def _along_axes(function: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    op = op_of(function, gradient=gradient)

    def body(dim: Any, **named: Any) -> Any:
        dims = None if dim is None else tuple(dim) if isinstance(dim, list | tuple) else (dim,)
        if dims and any(isinstance(n, bool) or not isinstance(n, int | torch.SymInt) for n in dims):
            raise rocke.ArgumentError(f"dim is {dim!r}; pass an integer, or several")
        return op(dim=dims, **named)

    return namesake(function, body)


def _with_indices(function: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    parameters = "Tensor input, SymInt dim, bool keepdim, str? arch, str? emulate"
    gradient, pair = (
        Gradient(_save_indices, _to_indices),
        getattr(torch.return_types, function.__name__),
    )
    op = Op(
        function.__name__, lambda **named: tuple(function(**named)), parameters, "(Tensor, Tensor)",
        gradient=gradient,
    )  # fmt: skip
    return namesake(
        function, lambda **named: whole(**named) if named["dim"] is None else pair(op(**named))
    )


_EXTREME = _gradient(_of_extreme, needs_values=True)
sum = _along_axes(norm.sum, _gradient(lambda saved, dims, grad: grad, needs_values=False))
mean = _along_axes(norm.mean, _gradient(_of_mean, needs_values=False))
prod = _along_axes(norm.prod, _gradient(_of_prod, needs_values=True))
amax, amin = _along_axes(norm.amax, _EXTREME), _along_axes(norm.amin, _EXTREME)
argmax, argmin = derived(norm.argmax), derived(norm.argmin)
max, min = _with_indices(norm.max, amax), _with_indices(norm.min, amin)
