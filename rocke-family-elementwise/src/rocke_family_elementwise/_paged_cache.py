"""A paged KV cache that is written by slot: its part of a signature, its store, its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve

from rocke import ArgumentError, get_target
from rocke.dsl import Tensor, Tile, bf16, f16, f32, fma, i32, isnan, reciprocal, size, u32, where
from rocke.expr import Condition
from rocke.family import Binding, DType, In, InOut, Int, Option, Size, Word, is_one_of
from rocke.parts import largest, quantise
from rocke.rows import FLOATS
from rocke_family_elementwise._heads import INDICES, MOST_HEADS, Head, Heads

FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
CACHE_AXES = "blocks block_size num_heads_k head_size"

_TYPES = {
    "auto": FLOATS, "float16": ("fp16",), "bfloat16": ("bf16",),
    "fp8": FP8, "fp8_e4m3": FP8[:2], "fp8_e5m2": FP8[2:],
}  # fmt: skip
"""The types that each `kv_cache_dtype` allows. Of 8-bit ones, OCP's is first, and FNUZ's second."""


def random_slots(random: Any, shape: tuple[int, ...]) -> Any:
    """Distinct ones, from -1 on."""
    return random.permutation(shape[0] + 2)[2:] - 1


def random_scales(random: Any, shape: tuple[int, ...]) -> Any:
    return random.uniform(0.5, 2, shape)


class PagedCache(Heads):
    """The base of a signature that may put each token's key and value in the slot that it names."""

    num_heads_k = Int(at_least=0, at_most=MOST_HEADS)
    blocks = Size(0)
    block_size = Size(16)
    slots = Size(Heads.tokens, help="The length of slot_mapping")
    cache_dtype = DType((*FLOATS, *FP8), Heads.dtype)
    slots_dtype = DType(INDICES)
    kv_cache_dtype = Option(str)
    key_cache = InOut(CACHE_AXES, dtype=cache_dtype, optional=True)
    value_cache = InOut(CACHE_AXES, dtype=cache_dtype, optional=True)
    slot_mapping = In("slots", dtype=slots_dtype, optional=True, random=random_slots, vectors=False)
    k_scale = In("num_heads_k", dtype="fp32", optional=True, broadcast=True, random=random_scales)
    v_scale = In("num_heads_k", dtype="fp32", optional=True, broadcast=True, random=random_scales)
    has_tokens = Condition(
        slots <= Heads.tokens, "slot_mapping has {slots} slots, but there are only {tokens} tokens"
    )
    counts_slots = Condition(blocks * block_size < 2**31, "a cache must have under 2**31 slots")
    has_codes = Condition(
        is_one_of(cache_dtype, FP8) | ~(k_scale.is_given | v_scale.is_given),
        "a cache of {cache_dtype} takes no scales",
    )


def bind_caches(call: Binding) -> None:
    """Once `num_heads_k` and `head_size` are among the call's sizes."""
    if "kv_cache_dtype" in call.given:
        kind = Word(tuple(_TYPES)).named("kv_cache_dtype").read(call.given["kv_cache_dtype"])
        for name in "key_cache", "value_cache":
            _read_as(call, name, kind)
    shape = call.shaped(
        "key_cache", None, None, call.sizes["num_heads_k"], call.sizes["head_size"]
    ).shape
    for name in "key_cache", "value_cache":
        call.result(name, shape, call.array(name).dtype)
    call.sizes["blocks"], call.sizes["block_size"] = shape[:2]
    call.place("slot_mapping")
    if "kv_cache_dtype" in call.given and call.fields["cache_dtype"] not in FP8:
        for name in "k_scale", "v_scale":  # vLLM passes them whatever the cache holds.
            call.given.pop(name, None)


def _read_as(call: Binding, name: str, kind: str) -> None:
    """Checks a cache's type against `kv_cache_dtype`. Bytes are in the target's own format."""
    cache, types = call.given.get(name), _TYPES[kind]
    if cache is not None and getattr(cache, "dtype", "") == "uint8":
        if types[0] not in FP8:
            raise ArgumentError(f"{name} is uint8, so kv_cache_dtype must name fp8, not {kind!r}")
        is_fnuz = call.arch and get_target(call.arch).facts[f"target.multiplies_{FP8[1]}"]
        call.given[name] = evolve(cache, dtype=types[bool(is_fnuz)])
    elif (dtype := call.array(name).dtype) not in types:
        raise ArgumentError(f"{name} is {dtype}, but kv_cache_dtype is {kind!r}; make them agree")


def store_in_cache(
    head: Head, cache: Tensor, slot: Tile, heads: Tile, pieces: Sequence[Tile], scale: Tile | None
) -> None:
    """Stores those heads in each row's slot, unless the cache has no such slot."""
    block_size = size("block_size")
    is_inside = (slot >= 0) & (slot < size("blocks") * block_size)
    block = (slot.to(u32) // block_size.to(u32)).to(i32)
    at = where(is_inside, block, -1), slot.to(i32) - block * block_size, heads
    if cache.dtype not in (f16, bf16, f32):
        pieces = [quantise(x if scale is None else _over(x, scale), 1, cache.dtype) for x in pieces]
    head.store(cache, at, pieces)


def _over(x: Tile, scale: Tile) -> Tile:
    """`x / scale` with no division. A product alone would miss the ties that 16-bit keys meet."""
    x, inverse = x.to(f32), reciprocal(scale)
    rough = x * inverse
    refined = fma(-fma(rough, scale, -x), inverse, rough)
    return where(isnan(refined), rough, refined)


def cache_reference(cache: Any, x: Any, slot_mapping: Any, scale: Any, cache_dtype: str) -> Any:
    """The cache after that, in NumPy, before it is rounded."""
    x = x if scale is None else x / scale[:, None]
    x = np.clip(x, -largest(cache_dtype), largest(cache_dtype)) if cache_dtype in FP8 else x
    for slot, heads in zip(slot_mapping, x, strict=False):
        if 0 <= slot < cache.shape[0] * cache.shape[1]:
            cache[divmod(slot, cache.shape[1])] = heads
    return cache
