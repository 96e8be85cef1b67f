"""How the tiled kernel's math differs with 8-bit products."""

from __future__ import annotations

import functools

from rocke.ir import f32
from rocke.lang import (
    Value,
    branch,
    const,
    encode,
    fma,
    load,
    load_uniform,
    maximum,
    minimum,
    uniform,
    vector,
)
from rocke.parts import OnlineSoftmax
from rocke.tile import Product, Tile
from rocke_family_attention._kernels._eight_bit._operands import Prepared
from rocke_family_attention._kernels._forward._math import Math
from rocke_family_attention._kernels._forward._online_softmax import Scores
from rocke_family_attention._kernels._forward._work_tile import WorkTile
from rocke_family_attention._kernels._tiles import Operand
from rocke_family_attention._spec._forward_traits import Traits
from rocke_family_attention._spec._workspace import BLOCK


class Float8Math(Math):
    """Both products are in fp8. A step's largest weight is always exact, so it is never lazy."""

    can_pace = False

    def _shift(self, state: OnlineSoftmax[Tile], scores: Tile, lazy: bool) -> Scores:
        return self._softmax.follow(state, scores)

    def rounded(self, weights: Tile) -> Tile:
        held = weights.read(self._traits.pv.operand("q")).in_chunks(4)
        return held.map(lambda x: encode(x, self._spec.kv_dtype, in_range=True))

    def add(self, weights: Tile, values: Operand, output: Tile) -> Product:
        """An atom's short accumulator would lose small terms beside a long sequence's output."""
        if not self._traits.pv.atom.sum_bits:
            return super().add(weights, values, output)
        own = self._traits.pv.start(weights, values)
        return Product(lambda: output + own.result())


class Int8Math(Math):
    """A product is the integer sum times its query's and key's scales, plus the query's offset."""

    def __init__(self, traits: Traits, work: WorkTile) -> None:
        super().__init__(traits, work)
        of_queries, self._of_keys = (Prepared(work.sequence, x) for x in "qk")

        def read(region: str, i: Value, head: Value) -> Value:
            address = of_queries.of_position(region, head, i)
            return branch(
                i < work.sequence.queries, lambda: load(address, f32), lambda: const(0, f32)
            )

        self._scales, self._offsets = (
            work.i.each(functools.partial(read, region), work.head)
            for region in ("q_scales", "q_offsets")
        )

    def _real(self, products: Tile, step: Value) -> Tile:
        sequence, layout = self._work.sequence, products.layout
        first = self._work.k_loop.first_key(step) // BLOCK
        last = (sequence.held(sequence.cache("k")) - 1) // BLOCK

        @functools.cache
        def scale(block: int) -> Value:
            """A block's scale. Past the keys, any will do."""
            own = uniform(maximum(minimum(first + block, last), 0))
            return load_uniform(self._of_keys.of_block(sequence.kv_head, own)).bitcast(f32)

        of_keys = Tile(layout, tuple(vector([scale(at["k"] // BLOCK)]) for at in layout.elements))
        return products.to(f32).map(fma, of_keys * self._scales, self._offsets)


def math_for(traits: Traits, work: WorkTile) -> Math:
    return {"": Math, "fp8": Float8Math, "int8": Int8Math}[traits.spec.products](traits, work)
