"""Random numbers that follow from a seed and a counter alone, so any thread can compute any.

The generator is Philox4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
`rocke.lang.numpy_random` has the same functions for arrays.
"""

from __future__ import annotations

import math

from rocke.ir import f32, u32, u64
from rocke.lang._bits import integer
from rocke.lang._lifting import elementwise, with_several_results
from rocke.lang._math import by_element, log2, sqrt
from rocke.lang._tracer import fail
from rocke.lang._value import Value, const
from rocke.lang.numpy_random import KEY_STEPS, MULTIPLIERS, ROUNDS


@with_several_results
def philox(
    key0: Value | int,
    key1: Value | int,
    c0: Value | int,
    c1: Value | int,
    c2: Value | int,
    c3: Value | int,
) -> tuple[Value, ...]:
    """Four random u32, from a key of two u32 and a counter of four."""
    words = (x if isinstance(x, Value) else const(x, u32) for x in (key0, key1, c0, c1, c2, c3))
    first, second, *counter = words
    for word in (first, second, *counter):
        if word.dtype != u32:
            fail(f"philox takes u32, not {word.dtype}; convert it with .to(u32)")
    for _ in range(ROUNDS):
        p, q = (x.to(u64) * factor for x, factor in zip(counter[::2], MULTIPLIERS, strict=True))
        counter = [
            (q >> 32).to(u32) ^ counter[1] ^ first,
            q.to(u32),
            (p >> 32).to(u32) ^ counter[3] ^ second,
            p.to(u32),
        ]
        first, second = first + KEY_STEPS[0], second + KEY_STEPS[1]
    return tuple(counter)


def _words(seed: Value | int, counter: Value | int) -> tuple[Value, ...]:
    """Equal numbers give equal words, whatever their types."""
    key, place = (
        integer(x, "a random generator").to(u64) if isinstance(x, Value) else const(x, u64)
        for x in (seed, counter)
    )
    return philox(key.to(u32), (key >> 32).to(u32), place.to(u32), (place >> 32).to(u32), 0, 0)


def _fraction(word: Value) -> Value:
    return (word >> 8).to(f32) * 2.0**-24


@elementwise
def random_bits(seed: Value | int, counter: Value | int) -> Value:
    """A random u32 for integers of up to 64 bits: the first of `philox`'s four words."""
    return _words(seed, counter)[0]


@elementwise
def random_uniform(seed: Value | int, counter: Value | int) -> Value:
    """A random f32 in [0, 1): the upper 24 of `random_bits`, over 2**24."""
    return _fraction(random_bits(seed, counter))


@elementwise
def random_normal(seed: Value | int, counter: Value | int) -> Value:
    """A random f32 of mean 0 and variance 1, by Box and Muller's transform. It is within ±5.77."""
    first, second = map(_fraction, _words(seed, counter)[:2])
    # Near 1, the hardware's logarithm may have either sign.
    radius = sqrt(abs(log2(1 - first, precise=False)) * (2 * math.log(2)), precise=False)
    return radius * by_element("approx_cos", second - 0.5)
