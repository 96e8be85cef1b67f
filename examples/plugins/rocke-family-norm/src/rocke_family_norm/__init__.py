"""RMSNorm and LayerNorm along the last axis: a whole family."""

from typing import Any

from rocke.dsl import Tensor, Tile, f32, grid, rsqrt
from rocke.family import Config, Float, In, Out, Signature, Word, choice, family, hooks


class NormRequest(Signature, positional="rows columns dtype kind eps"):
    """RMSNorm and LayerNorm."""

    x = In("*rows columns", dtypes=("fp16", "bf16", "fp32"))
    weight = In("columns", dtype=x.dtype)
    bias = In("columns", dtype=x.dtype, optional=True)
    kind = Word(("rms", "layer"), help="rms or layer")
    eps = Float(1e-6, at_least=0)
    out = Out("*rows columns", dtype=x.dtype, in_place=("x",))


class Tiling(Config):
    waves = choice(0, 1, 2, 4, 8, 16)  # 0 leaves them to be inferred


norm = family("norm", NormRequest, Tiling)
norm.add_candidate("row", "a workgroup holds one row, so it reads that once", {}, 10)
rocke_families, rocke_candidates = hooks(norm)


@norm.kernel
def kernel(x: Tensor, weight: Tensor, bias: Any, kind: str, eps: Tile, out: Tensor) -> None:
    row = grid("rows")
    values = x[row, :].to(f32)
    if kind == "layer":
        values -= values.mean()
    result = values * rsqrt((values * values).mean() + eps) * weight[:]
    out[row, :] = result + bias[:] if bias else result


@norm.reference(sizes={"rows": (3, 8), "columns": (5, 1000, 33, 600, 4096)})
def reference(x: Any, weight: Any, kind: str, eps: float, bias: Any = 0) -> Any:
    x = x - x.mean(1, keepdims=True) * (kind == "layer")
    return x / ((x * x).mean(1, keepdims=True) + eps) ** 0.5 * weight + bias


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, arch: str | None = None) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`."""
    return norm(x, weight, eps=eps, arch=arch)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, arch: Any = None) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    return norm(x, weight, bias, kind="layer", eps=eps, arch=arch)
