"""Dropout's seed: one draw from torch's generator, which the backward pass must see again.

To save memory, `torch.compile` may compute any value a second time in the backward pass, and it
draws anew unless the draw is marked as a checkpoint would mark it. It also merges equal calls.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import rocke
from rocke_family_attention.conventions import scalar

if TYPE_CHECKING:
    from torch.fx import Graph

_RANDOM = (torch.Tag.nondeterministic_seeded,)
_REGION_BUDGET = "_region_activation_memory_budget"


def seed_for(dropout_p: float, seed: Any, like: Tensor) -> Tensor | None:
    """On the device, where each replay of a CUDA graph draws it, or reads the caller's, anew."""
    if not dropout_p:
        return None
    if seed is None:
        seed = torch.ops.rocke._seed(like.detach())
    if isinstance(seed, Tensor):
        return seed
    seed = scalar("seed", seed)
    if type(seed) not in (int, torch.SymInt) or not -(2**63) <= seed < 2**64:
        raise rocke.ArgumentError(f"seed is {seed}; pass an integer of 64 bits, or a tensor of one")
    return like.new_full((1,), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64)


def _draw(like: Tensor) -> Tensor:
    """An op of its own, since Inductor rewrites `randint` into nodes that have lost the mark."""
    return torch.randint(2**62, (1,), device=like.device)


def _seed(like: Tensor) -> Tensor:
    """It is composite, so it runs while AOTAutograd traces, whatever the backend."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It is slow to load.

    # No two calls of `empty` are merged, and so no two draws are.
    seed: Tensor = torch.ops.rocke._draw(torch.empty(1, dtype=torch.int64, device=like.device))
    if tracing := get_proxy_mode():
        mark_seeds(tracing.tracer.graph)
    return seed


def mark_seeds(graph: Graph) -> None:
    """To be saved. A budget of 0 saves only inputs, and the generator's state for a checkpoint."""
    from torch._functorch import config
    from torch.utils.checkpoint import CheckpointPolicy as Policy

    for node in graph.find_nodes(op="call_function", target=torch.ops.rocke._draw.default):
        budget = node.meta.get("custom", {}).get(_REGION_BUDGET, config.activation_memory_budget)
        node.meta["recompute"] = Policy.MUST_SAVE if budget else Policy.MUST_RECOMPUTE


torch.library.custom_op("rocke::_draw", _draw, mutates_args=(), tags=_RANDOM).register_fake(
    torch.empty_like
)
torch.library.define("rocke::_seed", "(Tensor like) -> Tensor", tags=_RANDOM)
torch.library.impl("rocke::_seed", "CompositeImplicitAutograd", _seed)
torch.library.impl("rocke::_seed", "FuncTorchVmapMode", _draw)  # It follows vmap's `randomness`.
