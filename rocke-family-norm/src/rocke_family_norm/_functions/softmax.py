"""Softmax and log-softmax, with torch's arguments, and their gradients."""

from __future__ import annotations

from rocke.family import ArrayLike, DTypeLike
from rocke_family_norm import _softmax
from rocke_family_norm._softmax_backward import softmax_backward as _backward


def softmax(
    x: ArrayLike, dim: int = -1, dtype: DTypeLike | None = None, *, arch: str | None = None
) -> ArrayLike:
    """`exp(x) / sum(exp(x))` along `dim`, computed in fp32 and rounded to `dtype` or that of `x`.

    As in torch, a row that has a NaN or +inf, or nothing but -inf, comes out as NaN.
    """
    return _softmax.softmax(x, dim=dim, out_dtype=dtype, arch=arch)


def log_softmax(
    x: ArrayLike, dim: int = -1, dtype: DTypeLike | None = None, *, arch: str | None = None
) -> ArrayLike:
    """`x - log(sum(exp(x)))`, likewise."""
    return _softmax.softmax(x, dim=dim, out_dtype=dtype, logarithm=True, arch=arch)


def softmax_backward(
    grad: ArrayLike,
    result: ArrayLike,
    dim: int = -1,
    *,
    logarithm: bool = False,
    arch: str | None = None,
) -> ArrayLike:
    """The gradient of `softmax`'s input, or of `log_softmax`'s, from its result and that one's."""
    return _backward(grad, result, dim=dim, logarithm=logarithm, arch=arch)
