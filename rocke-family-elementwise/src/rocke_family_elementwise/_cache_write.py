"""Writes keys and values to their slots in a paged cache."""

from __future__ import annotations

from typing import Any

from rocke.dsl import Tensor, Tile
from rocke.family import Binding, In, InOut, Size, family
from rocke_family_elementwise._heads import MOST_HEADS, Head, HeadTiling
from rocke_family_elementwise._paged_cache import (
    CACHE_AXES,
    PagedCache,
    bind_caches,
    cache_reference,
    random_slots,
    store_in_cache,
)  # fmt: skip


class CacheWriteRequest(PagedCache, arguments="key value key_cache value_cache slot_mapping"):
    """Writes keys and values to their slots in a paged cache, perhaps in fp8."""

    num_heads_k = Size(at_most=MOST_HEADS)
    key_cache = InOut(CACHE_AXES, dtype=PagedCache.cache_dtype)
    value_cache = InOut(CACHE_AXES, dtype=PagedCache.cache_dtype)
    slot_mapping = In("slots", dtype=PagedCache.slots_dtype, random=random_slots, vectors=False)
    key = In("tokens num_heads_k head_size", dtype=PagedCache.dtype)
    value = In("tokens num_heads_k head_size", dtype=PagedCache.dtype)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        call.place("key")
        bind_caches(call)


cache_write = family("cache_write", CacheWriteRequest, HeadTiling, is_pure=True)


@cache_write.kernel
def kernel(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None, num_heads_k: Tile, head_size: int,
    config: HeadTiling,
) -> None:  # fmt: skip
    head = Head(config, key.dtype, head_size)
    token, own = head.locate(*head.grid("num_heads_k", "slots"), num_heads_k)
    slot = slot_mapping.at[token].load(fill=-1)
    keys, values = head.load(key, token, own), head.load(value, token, own)
    scales = [scale[own] if scale else None for scale in (k_scale, v_scale)]
    store_in_cache(head, key_cache, slot, own, keys, scales[0])
    store_in_cache(head, value_cache, slot, own, values, scales[1])


@cache_write.candidate
def by_heads(problem: type[CacheWriteRequest], target: Any) -> HeadTiling:
    """Takes tiles of whole heads."""
    return HeadTiling.usual(problem.head_size)


@cache_write.reference(
    cases=[
        CacheWriteRequest(
            tokens=9, slots=7, num_heads_k=3, head_size=5, blocks=2, block_size=3,
            cache_dtype="fp8_fnuz", slots_dtype="int32", inputs="k_scale,v_scale",
        ),
        CacheWriteRequest(tokens=19, num_heads_k=2, head_size=128, blocks=2, dtype="bf16"),
    ]
)  # fmt: skip
def reference(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any, k_scale: Any,
    v_scale: Any, cache_dtype: str,
) -> Any:  # fmt: skip
    return (
        cache_reference(key_cache, key, slot_mapping, k_scale, cache_dtype),
        cache_reference(value_cache, value, slot_mapping, v_scale, cache_dtype),
    )
