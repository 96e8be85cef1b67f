"""All that lies between the QKV product and attention, in one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile, f32, rsqrt
from rocke.expr import Condition, field, where
from rocke.family import Binding, DType, Flag, Float, In, InOut, Int, family
from rocke.rows import FLOATS
from rocke_family_elementwise._heads import (
    MOST_HEADS,
    Head,
    HeadTiling,
    bind_heads,
    heads_per_thread,
    tiles_of,
)
from rocke_family_elementwise._paged_cache import (
    PagedCache,
    bind_caches,
    cache_reference,
    store_in_cache,
)
from rocke_family_elementwise._rotation import Rotation, rotated_reference


class QkNormRopeRequest(Rotation, PagedCache, arguments="qkv cos_sin_cache position_ids"):
    """RMSNorm of each query's and key's head, rotary embedding, and the write to a paged cache."""

    num_heads_q = Int(at_least=0, at_most=MOST_HEADS)
    num_heads_v = Int(PagedCache.num_heads_k, at_least=0, at_most=MOST_HEADS)
    eps = Float(1e-6, at_least=0)
    add_unit_offset = Flag(False, help="Multiply by 1 + weight")
    weight_dtype = DType(FLOATS, Rotation.dtype)
    qkv_heads = num_heads_q + PagedCache.num_heads_k + num_heads_v
    qkv = InOut("tokens qkv_heads head_size", dtype=Rotation.dtype)
    position_ids = In("*tokens", dtype=Rotation.positions_dtype, vectors=False)
    q_weight = In("head_size", dtype=weight_dtype, optional=True)
    k_weight = In("head_size", dtype=weight_dtype, optional=True)
    _has_cache = field("inputs.key_cache") != ""
    group = heads_per_thread(num_heads_q, Rotation.head_size, Rotation.rotary_dim)
    head_tiles = tiles_of(
        group, num_heads_q, PagedCache.num_heads_k, where(_has_cache, num_heads_v, 0)
    )
    has_all_of_a_cache = Condition(
        (PagedCache.value_cache.is_given == _has_cache)
        & (PagedCache.slot_mapping.is_given == _has_cache),
        "pass all of key_cache, value_cache and slot_mapping, or none of them",
    )
    fits_cache = Condition(
        ~_has_cache | (num_heads_v == PagedCache.num_heads_k),
        "num_heads_v is {num_heads_v}, but the caches have num_heads_k, {num_heads_k}",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        for name in sorted({"head_size", "num_heads_q", "num_heads_k"} - call.fields.keys()):
            raise ArgumentError(f"pass {name}, since qkv does not show it")
        call.sizes |= {name: call.fields[name] for name in ("head_size", "num_heads_k")}
        bind_heads(call, "qkv", "qkv_heads", call.place("position_ids").shape)
        own, k_heads = call.sizes["qkv_heads"], call.fields["num_heads_k"]
        v_heads = k_heads if call.fields.get("num_heads_v") is None else call.fields["num_heads_v"]
        if own != (asked := call.fields["num_heads_q"] + k_heads + v_heads):
            raise ArgumentError(
                f"qkv has {own} heads, but num_heads_q, _k and _v add up to {asked}"
            )
        parts = {"key_cache", "value_cache", "slot_mapping"}
        if parts <= call.given.keys():
            bind_caches(call)
        elif others := call.given.keys() & {*parts, "k_scale", "v_scale"}:
            raise ArgumentError(f"{min(others)} is given, so pass {min(parts - others)} too")


qk_norm_rope = family("qk_norm_rope", QkNormRopeRequest, HeadTiling, is_pure=True)


@qk_norm_rope.kernel
def kernel(
    qkv: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, position_ids: Tensor,
    cos_sin_cache: Tensor, key_cache: Tensor | None, value_cache: Tensor | None,
    slot_mapping: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, num_heads_q: Tile,
    num_heads_k: Tile, head_size: int, rotary_dim: int, is_neox: bool, eps: Tile,
    add_unit_offset: bool, group: int, config: HeadTiling,
) -> None:  # fmt: skip
    head = Head(config, qkv.dtype, head_size, rotary_dim, is_neox, group=group)
    first_token, tile = head.grid("head_tiles")

    def update(
        tile: Tile, first: Any, heads: Tile, weight: Tensor | None, cache: Tensor | None = None,
        scale: Tensor | None = None, rotates: bool = True,
    ) -> None:  # fmt: skip
        token, own = head.locate(first_token, tile, heads)
        position, pieces = position_ids[token], head.load(qkv, token, first + own)
        if cache:
            slot, divisor = slot_mapping.at[token].load(fill=-1), scale[own] if scale else None
        gains = (
            [w.to(f32) + 1 if add_unit_offset else w for w in head.load(weight)] if weight else []
        )
        cos, sin = head.angles(cos_sin_cache, position)
        if weight:
            wide = [x.to(f32) for x in pieces]
            factor = rsqrt(head.sum([x * x for x in wide]) * (1 / head_size) + eps)
            pieces = [x * factor * gain for x, gain in zip(wide, gains, strict=True)]
        if rotates:
            pieces = [x.to(qkv.dtype) for x in head.rotated(pieces, (cos, cos), (sin, sin))]
            head.store(qkv, (token, first + own), pieces)
        if cache:
            store_in_cache(head, cache, slot, own, pieces, divisor)

    q_tiles, k_tiles = head.tiles(num_heads_q), head.tiles(num_heads_k)
    if tile < q_tiles:
        update(tile, 0, num_heads_q, q_weight)
    elif not value_cache or tile < q_tiles + k_tiles:
        update(tile - q_tiles, num_heads_q, num_heads_k, k_weight, key_cache, k_scale)
    else:
        tile, first = tile - q_tiles - k_tiles, num_heads_q + num_heads_k
        update(tile, first, num_heads_k, None, value_cache, v_scale, rotates=False)


@qk_norm_rope.candidate
def by_heads(problem: type[QkNormRopeRequest], target: Any) -> HeadTiling:
    """Takes tiles of whole heads."""
    return HeadTiling.usual(problem.head_size)


@qk_norm_rope.reference(
    cases=[
        QkNormRopeRequest(
            tokens=5, num_heads_q=3, num_heads_k=2, num_heads_v=1, head_size=12, rotary_dim=8,
            is_neox=False, add_unit_offset=True, weight_dtype="fp32", inputs="k_weight",
        ),
        QkNormRopeRequest(
            tokens=19, num_heads_q=4, num_heads_k=1, head_size=128, blocks=2, dtype="bf16",
            inputs="q_weight,k_weight,key_cache,value_cache,slot_mapping",
        ),
    ]
)  # fmt: skip
def reference(
    qkv: Any, q_weight: Any, k_weight: Any, position_ids: Any, cos_sin_cache: Any, key_cache: Any,
    value_cache: Any, slot_mapping: Any, k_scale: Any, v_scale: Any, num_heads_q: int,
    num_heads_k: int, is_neox: bool, eps: float, add_unit_offset: bool, cache_dtype: str,
) -> Any:  # fmt: skip
    q, k, v = np.split(qkv, [num_heads_q, num_heads_q + num_heads_k], axis=1)
    for x, weight in (q, q_weight), (k, k_weight):
        if weight is not None:
            x *= ((x * x).mean(-1, keepdims=True) + eps) ** -0.5 * (weight + add_unit_offset)
        x[:] = rotated_reference(x, position_ids, cos_sin_cache, is_neox)
    if key_cache is not None:
        key_cache = cache_reference(key_cache, k, slot_mapping, k_scale, cache_dtype)
        value_cache = cache_reference(value_cache, v, slot_mapping, v_scale, cache_dtype)
    return key_cache, value_cache, qkv
