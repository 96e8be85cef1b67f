"""One step of the AdamW optimiser, in one pass over memory: a whole family."""

from typing import Any

from rocke.dsl import Tensor, Tile, f32, grid, sqrt
from rocke.family import Config, Float, In, InOut, Signature, choice, family, hooks


class AdamWRequest(Signature):
    """A step of AdamW, in place. The moments are fp32, and `step` counts from 1."""

    param = InOut("*size", dtypes=("fp32", "bf16", "fp16"))
    grad = In("*size", dtype=param.dtype)
    exp_avg = InOut("*size", dtype="fp32")
    exp_avg_sq = InOut("*size", dtype="fp32", random=lambda random, shape: random.random(shape))
    step = In("", dtype="fp32", random=lambda random, shape: random.integers(1, 9, shape))
    lr = Float(1e-3, at_least=0)
    beta1 = Float(0.9, at_least=0, at_most=1)
    beta2 = Float(0.999, at_least=0, at_most=1)
    eps = Float(1e-8, at_least=0)
    weight_decay = Float(1e-2, at_least=0)


class Tiling(Config):
    block = choice(2048, 512, 8192)


adamw = family("adamw", AdamWRequest, Tiling)
adamw.add_candidate("flat", "a workgroup updates a block of neighbours", {}, 10)
rocke_families, rocke_candidates = hooks(adamw)


@adamw.kernel
def kernel(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tile, lr: Tile,
    beta1: Tile, beta2: Tile, eps: Tile, weight_decay: Tile, block: int,
) -> None:  # fmt: skip
    i = grid(size=block)
    g = grad[i].to(f32)
    exp_avg[i] = m = beta1 * exp_avg[i] + (1 - beta1) * g
    exp_avg_sq[i] = v = beta2 * exp_avg_sq[i] + (1 - beta2) * g * g
    change = m / (1 - beta1**step) / (sqrt(v / (1 - beta2**step)) + eps)
    param[i] = param[i] * (1 - lr * weight_decay) - lr * change


@adamw.reference(sizes={"size": (5, 3001, 4096), "lr": (0.5,), "beta2": (0.95,)})
def reference(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: Any, lr: float, beta1: float,
    beta2: float, eps: float, weight_decay: float,
) -> Any:  # fmt: skip
    m, v = beta1 * exp_avg + (1 - beta1) * grad, beta2 * exp_avg_sq + (1 - beta2) * grad**2
    change = m / (1 - beta1**step) / ((v / (1 - beta2**step)) ** 0.5 + eps)
    return param - lr * (change + weight_decay * param), m, v
