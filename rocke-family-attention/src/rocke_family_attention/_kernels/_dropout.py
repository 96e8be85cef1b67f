"""Which weights dropout keeps. That follows from the seed and the weight's place alone.

So every kernel agrees on it, forward and backward, whatever its tiles. With Philox-2x32-10 (Salmon
and others, "Parallel random numbers: as easy as 1, 2, 3") under the seed's low word as its key:

    x, y = philox(sequence + W * seed's high word, head)    where a head's counters begin
    words = philox(x + i // 2, y + j // 2)                  for two queries and two keys

Query i and key j take half `j % 2` of word `i % 2`, and are kept if that is at least `65536 * p`.
W is Philox's own key step. Without it, seeds whose high words are close would give one sequence
the weights of another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rocke.ir import f32, i32, i64
from rocke.lang import Value, const, where
from rocke.layout import Layout, Point
from rocke.tile import Tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._tiles import element_at

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9 - 2**32, 10

_Words = tuple[Value, Value]


class Dropout:
    """One sequence's dropout. It reads `dropout_p`, and the tensor `seed` or else `host_seed`."""

    def __init__(self, parameters: Parameters, batch: Value) -> None:
        is_read = "seed" in parameters
        seed = parameters.read("seed") if is_read else parameters.fact("host_seed", i64)
        self._key, self._sequence = seed.to(i32), batch + (seed >> 32).to(i32) * _KEY_STEP
        p = parameters.fact("dropout_p", f32)
        self._least = (p * 2**16).to(i32)
        self.gain = where(p < 1, 1 / (1 - p), 0)
        """What the weights that are kept are to be multiplied by."""

    def keeps(self, head: Value, i: Value, j: Value) -> Value:
        return self._choose(self._square(self._origin(head), i, j), i & 1, j & 1)

    def of_tile(
        self, layout: Layout, head: Tile, i: Tile, j: Tile, *, paired: str
    ) -> Callable[[int], Value]:
        """`keeps` for each register of a tile over q and k, computed when it is asked for.

        The other tiles may lack either axis. Along `paired`, the tile starts at an even position of
        one head, so a thread's neighbours there share their random words.
        """
        origin, scalar = functools.cache(self._origin), functools.cache(element_at)
        is_paired = Point(**{paired: 1}) in layout.register

        @functools.cache
        def square(element: Point) -> _Words:
            return self._square(origin(at(head, element)), at(i, element), at(j, element))

        def at(tile: Tile, element: Point) -> Value:
            return scalar(tile, Point(**{axis: element[axis] for axis in tile.layout.shape}))

        def keeps(register: int) -> Value:
            element = layout.elements[register]
            odd = {"q": at(i, element) & 1, "k": at(j, element) & 1}
            if is_paired:
                odd[paired] = const(element[paired] & 1, i32)
                element = Point(**{**element, paired: element[paired] & -2})
            return self._choose(square(element), odd["q"], odd["k"])

        return keeps

    def _origin(self, head: Value) -> _Words:
        return _philox(self._sequence, head, self._key)

    def _square(self, origin: _Words, i: Value, j: Value) -> _Words:
        return _philox(origin[0] + (i >> 1), origin[1] + (j >> 1), self._key)

    def _choose(self, words: _Words, i_is_odd: Value, j_is_odd: Value) -> Value:
        word = where(i_is_odd != 0, words[1], words[0])
        return word >> (j_is_odd << 4) & 0xFFFF >= self._least


def _philox(first: Value, second: Value, key: Value) -> _Words:
    for _ in range(_ROUNDS):
        product = (first.to(i64) & 0xFFFFFFFF) * _MULTIPLIER
        first, second = (product >> 32).to(i32) ^ key ^ second, product.to(i32)
        key += _KEY_STEP
    return first, second
