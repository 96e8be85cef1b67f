"""Norms and softmax, and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

import rocke_family_norm as ours
from memory_bound import Arrays, Work


def _normal(torch: Any, x: Any, *, is_centred: bool = False) -> Any:
    x = x - x.mean(-1, keepdim=True) if is_centred else x
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def rms_norm(new: Arrays, rows: int, width: int) -> Work:
    x, weight = new.normal(rows, width), new.normal(width)
    call = partial(ours.rms_norm, x, weight)
    return Work(call, x.nbytes, x.nbytes, lambda torch: _normal(torch, x.float()) * weight)


def layer_norm(new: Arrays, rows: int, width: int) -> Work:
    x, weight, bias = new.normal(rows, width), new.normal(width), new.normal(width)

    def expected(torch: Any) -> Any:
        return _normal(torch, x.float(), is_centred=True) * weight + bias

    return Work(partial(ours.layer_norm, x, weight, bias), x.nbytes, x.nbytes, expected)


def add_rms_norm(new: Arrays, rows: int, width: int) -> Work:
    x, residual, weight = new.normal(rows, width), new.normal(rows, width), new.normal(width)

    def call(**more: Any) -> Any:
        ours.fused_add_rms_norm(x, residual, weight, **more)
        return x

    def expected(torch: Any) -> Any:
        return _normal(torch, x.float() + residual) * weight

    return Work(call, 2 * x.nbytes, 2 * x.nbytes, expected)


def gated_rms_norm(new: Arrays, rows: int, width: int) -> Work:
    x, gate, weight = new.normal(rows, width), new.normal(rows, width), new.normal(width)

    def expected(torch: Any) -> Any:
        return _normal(torch, x.float()) * weight * torch.nn.functional.silu(gate.float())

    return Work(partial(ours.fused_norm, x, weight, gate=gate), 2 * x.nbytes, x.nbytes, expected)


def add_rms_norm_fp8(new: Arrays, rows: int, width: int) -> Work:
    x, residual, weight = new.normal(rows, width), new.normal(rows, width), new.normal(width)

    def call(**more: Any) -> Any:
        return ours.fused_norm(x, weight, residual=residual, out_dtype="fp8", **more)[0]

    def expected(torch: Any) -> Any:
        y = _normal(torch, x.float() + residual) * weight
        return y * (448 / y.abs().amax(-1, keepdim=True))

    return Work(call, 2 * x.nbytes, x.nbytes * 3 // 2 + 4 * rows, expected)


def _norm_backward(new: Arrays, rows: int, width: int, *, is_centred: bool) -> Work:
    grad, x, weight = new.normal(rows, width), new.normal(rows, width), new.normal(width)
    rstd = new.normal(rows, dtype="fp32")
    mean, bias = (new.normal(rows, dtype="fp32"), weight) if is_centred else (None, None)

    def call(**more: Any) -> Any:
        return ours.fused_norm_backward(grad, x, rstd, mean, weight, bias, **more)[1]

    def expected(torch: Any) -> Any:
        return (grad * (x - mean[:, None] if is_centred else x.float()) * rstd[:, None]).sum(0)

    statistics, sums = (each * (1 + is_centred) for each in (rstd.nbytes, 4 * width))
    return Work(call, 2 * x.nbytes + statistics, x.nbytes, expected, kept=sums)


def rms_norm_backward(new: Arrays, rows: int, width: int) -> Work:
    return _norm_backward(new, rows, width, is_centred=False)


def layer_norm_backward(new: Arrays, rows: int, width: int) -> Work:
    return _norm_backward(new, rows, width, is_centred=True)


def softmax(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return Work(partial(ours.softmax, x), x.nbytes, x.nbytes, lambda _: x.float().softmax(-1))


def log_softmax(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    call = partial(ours.log_softmax, x)
    return Work(call, x.nbytes, x.nbytes, lambda _: x.float().log_softmax(-1))


def softmax_backward(new: Arrays, rows: int, width: int) -> Work:
    grad, y = new.normal(rows, width), new.normal(rows, width)

    def expected(torch: Any) -> Any:
        return y * (grad - (grad.float() * y).sum(-1, keepdim=True))

    return Work(partial(ours.softmax_backward, grad, y), 2 * y.nbytes, y.nbytes, expected)


CASES = [
    *(rms_norm, layer_norm, add_rms_norm, gated_rms_norm, add_rms_norm_fp8),
    *(rms_norm_backward, layer_norm_backward, softmax, log_softmax, softmax_backward),
]
