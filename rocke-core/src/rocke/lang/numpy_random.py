"""The random numbers of `rocke.lang`, computed by NumPy for references. Arguments broadcast."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["philox", "random_bits", "random_normal", "random_uniform"]

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def _wide(integers: ArrayLike) -> NDArray[np.uint64]:
    return np.asarray(integers).astype(np.uint64, casting="unsafe")


def philox(
    key0: ArrayLike, key1: ArrayLike, c0: ArrayLike, c1: ArrayLike, c2: ArrayLike, c3: ArrayLike
) -> tuple[NDArray[np.uint32], ...]:
    """Philox4x32-10: four arrays of uint32, from a key of two words and a counter of four."""
    words: list[Any] = [_wide(x) & _LOW for x in (key0, key1, c0, c1, c2, c3)]
    key, counter = words[:2], words[2:]
    for _ in range(ROUNDS):
        p, q = (x * np.uint64(factor) for x, factor in zip(counter[::2], MULTIPLIERS, strict=True))
        counter = [
            q >> _HALF ^ counter[1] ^ key[0],
            q & _LOW,
            p >> _HALF ^ counter[3] ^ key[1],
            p & _LOW,
        ]
        key = [x + np.uint64(step) & _LOW for x, step in zip(key, KEY_STEPS, strict=True)]
    return tuple(x.astype(np.uint32) for x in counter)


def _words(seed: ArrayLike, counter: ArrayLike) -> tuple[NDArray[np.uint32], ...]:
    key, place = _wide(seed), _wide(counter)
    return philox(key, key >> _HALF, place, place >> _HALF, 0, 0)


def random_bits(seed: ArrayLike, counter: ArrayLike) -> NDArray[np.uint32]:
    """Exactly what `rocke.lang.random_bits` gives."""
    return _words(seed, counter)[0]


def random_uniform(seed: ArrayLike, counter: ArrayLike) -> NDArray[np.float32]:
    """Exactly what `rocke.lang.random_uniform` gives."""
    return ((random_bits(seed, counter) >> 8) * 2.0**-24).astype(np.float32)


def random_normal(seed: ArrayLike, counter: ArrayLike) -> NDArray[np.float64]:
    """What `rocke.lang.random_normal` approximates: to 2e-5, or to 1e-3 where it is below 0.01."""
    first, second = ((word >> 8) * 2.0**-24 for word in _words(seed, counter)[:2])
    return np.asarray(np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * (second - 0.5)))
