"""The tiled kernel's math. `_schedule` decides when each part of it runs."""

from __future__ import annotations

import math
from collections.abc import Callable

from attrs import evolve

from rocke.ir import bf16
from rocke.lang import Value, decode, narrow_finite, schedule_fence
from rocke.tile import Product, SharedTile, Slot, Tile, store_coalesced, store_tile
from rocke_family_attention._kernels._forward._online_softmax import Scores, Weigher
from rocke_family_attention._kernels._forward._partials import partials
from rocke_family_attention._kernels._forward._work_tile import Block
from rocke_family_attention._kernels._softmax import Softmax
from rocke_family_attention._spec._forward_traits import Design

Operand = Tile | SharedTile

_LIFT = 7
"""Of weights in fp16 or fp8. bf16 has fp32's range, and needs none."""


class Math:
    can_pace = True

    def __init__(self, design: Design, block: Block) -> None:
        self._design, self._block, self._spec = design, block, design.spec
        self._weigher = Weigher(block.unit, 0 if design.dtype == bf16 else _LIFT)
        self.weigh = self._weigher.weigh
        # Where threads read the operands, and a step's weights need no exchange between lanes.
        can_pace = self.can_pace and bool(design.v.reader)
        self.is_paced = can_pace and self._spec.lazy and not self._spec.interleave

    def nothing(self) -> Softmax[Tile]:
        return self._weigher.begin(self._design.scores(), self._design.of_values.zeros())

    def queries(self, stored: Operand) -> Operand:
        """In the atom's type."""
        if stored.dtype == self._design.of_scores.atom.dtype:
            return stored
        held = stored.read(self._design.of_scores.operand("q"))
        return held.map(lambda chunk: decode(chunk, self._spec.dtype, self._design.dtype))

    def multiply(self, queries: Operand, keys: Operand, plus: Tile | None) -> Product:
        return self._design.of_scores.start(
            self.queries(queries), keys, plus, decode=self._decode, paced=self.is_paced
        )

    def scorer(self, step: Value, *, masked: bool) -> Callable[[Tile], Tile]:
        """From a step's products to its scores. What that has to load is on its way from now."""
        entries = self._block.entries(step)

        def score(products: Tile) -> Tile:
            if entries:  # Or the wait for them, and their comparisons, go ahead of the products.
                schedule_fence()
            arrived = [entry() for entry in entries]
            return self._block.scores(self._real(products, step), arrived, step, masked=masked)

        return score

    def _real(self, products: Tile, step: Value) -> Tile:
        """What the atom's sums stand for."""
        return products

    def shift(self, state: Softmax[Tile], scores: Tile, step: Value, *, lazy: bool) -> Scores:
        return evolve(self._shift(state, scores, lazy), kept=self._block.kept(scores.layout, step))

    def _shift(self, state: Softmax[Tile], scores: Tile, lazy: bool) -> Scores:
        return self._weigher.shift(state, scores, lazy=lazy)

    def rounded(self, weights: Tile) -> Tile:
        """A NaN among them may be lost, but it is in the total too."""
        fragment = math.gcd(
            *(len(x.elements) for x in (self._design.of_values.atom.a, weights.layout))
        )
        return weights.in_chunks(fragment).map(lambda x: narrow_finite(x, self._design.dtype))

    def add(self, weights: Tile, values: Operand, output: Tile) -> Product:
        return self._design.of_values.start(weights, values, output, decode=self._decode)

    def weigh_and_add(self, scores: Scores, values: Operand, output: Tile) -> Softmax[Tile]:
        """Each weight is computed between the matrix instructions, shortly before it is used."""
        weights, state = self._weigher.weigh_gradually(scores, self._design.dtype)
        of_values = self._design.of_values
        product = of_values.start(weights, values, output, decode=self._decode, paced=True)
        return state(product.result())

    def _decode(self, stored: Value) -> Value:
        """fp8 stays as it is until it is in registers."""
        return decode(stored, self._spec.kv_dtype, self._design.dtype)

    def finish(self, state: Softmax[Tile]) -> Tile:
        """Writes the log-sum-exp, and gives the result."""
        block, parameters, state = self._block, self._block.parameters, self._whole(state)
        if "lse" in parameters:
            store_tile(block.rows_of(block.sequence.lse()), state.log_sum_exp())
        return state.result(block.sequence.gain).map(lambda x: parameters.stored("out", x))

    def write(self, state: Softmax[Tile], scratch: Slot) -> Slot:
        """The result, or a split's part of it."""
        block = self._block
        if self._spec.splits > 1:
            state = self._whole(state)
            tiles = state.peak, state.total, state.output
            for view, tile in zip(partials(block.sequence), tiles, strict=True):
                store_tile(block.rows_of(view.select(split=block.split)), tile)
            return scratch
        result = self.finish(state)
        if math.prod(result.layout.shape.values()) * result.dtype.bytes <= scratch.size:
            return store_coalesced(block.queries("out", "dv"), result, scratch)
        store_tile(block.queries("out", "dv"), result)
        return scratch

    def _whole(self, state: Softmax[Tile]) -> Softmax[Tile]:
        state = self._weigher.end(state)
        if "sinks" not in self._block.parameters:
            return state
        return state.merge(Softmax.of_sink(self._block.sinks(), self._design.of_values.zeros()))
