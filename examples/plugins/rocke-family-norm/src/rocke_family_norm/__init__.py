"""RMSNorm and LayerNorm over the rows of a matrix."""

from __future__ import annotations

from typing import Any

import rocke as _rocke
from rocke_family_norm._request import NormRequest

__all__ = ["NormRequest", "layer_norm", "rms_norm"]


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, arch: str | None = None) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`."""
    return _rocke.run("norm", x, weight, eps=eps, arch=arch)


def layer_norm(
    x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, arch: str | None = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    if bias is None:
        raise _rocke.ArgumentError("layer_norm needs a bias; pass zeros for none")
    return _rocke.run("norm", x, weight, bias, eps=eps, arch=arch)
