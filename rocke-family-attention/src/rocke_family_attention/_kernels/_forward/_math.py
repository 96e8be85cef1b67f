"""The tiled kernel's math. `_mainloop` decides when each part of it runs."""

from __future__ import annotations

from collections.abc import Callable

from attrs import evolve

from rocke.ir import bf16
from rocke.lang import Value, decode, schedule_fence
from rocke.parts import OnlineSoftmax
from rocke.target import SharedMmaAtom
from rocke.tile import Pipe, Product, Tile
from rocke_family_attention._kernels._forward._online_softmax import Scores, SoftmaxSteps
from rocke_family_attention._kernels._forward._work_tile import WorkTile
from rocke_family_attention._kernels._partials import partials
from rocke_family_attention._kernels._tiles import Operand, as_operand
from rocke_family_attention._spec._forward_traits import Traits

_LIFT = 7
"""Weights in fp16 or fp8 are raised by 2 to this power. bf16 has fp32's range already."""


class Math:
    """One work tile's math, with 16-bit products. `_math_8bit` has the others."""

    can_pace = True

    def __init__(self, traits: Traits, work: WorkTile) -> None:
        self._traits, self._work, self._spec = traits, work, traits.spec
        self._softmax = SoftmaxSteps(work.unit, 0 if traits.dtype == bf16 else _LIFT)
        self.weigh = self._softmax.weigh
        # Where threads read the operands, and a step's weights need no exchange between lanes.
        can_pace = self.can_pace and bool(traits.pv.reader("dv"))
        self.is_paced = can_pace and self._spec.lazy and not self._spec.interleave

    def initial(self) -> OnlineSoftmax[Tile]:
        return self._softmax.begin(self._traits.scores(), self._traits.pv.zeros())

    def queries(self, stored: Operand) -> Operand:
        """The queries in the atom's type."""
        if stored.dtype == self._traits.qk.atom.dtype:
            return stored
        held = stored.read(self._traits.qk.operand("q"))
        return held.map(lambda chunk: decode(chunk, self._spec.dtype, self._traits.dtype))

    def multiply(self, queries: Operand, keys: Operand, plus: Tile | None) -> Product:
        return self._traits.qk.start(
            self.queries(queries), keys, plus, decode=self._decode, paced=self.is_paced
        )

    def scorer(self, step: Value, *, masked: bool) -> Callable[[Tile], Tile]:
        """Starts a step's loads, and returns a function from its products to its scores."""
        entries = self._work.entries(step)

        def score(products: Tile) -> Tile:
            if entries:  # Or the wait for them, and their comparisons, go ahead of the products.
                schedule_fence()
            arrived = [entry() for entry in entries]
            return self._work.scores(self._real(products, step), arrived, step, masked=masked)

        return score

    def _real(self, products: Tile, step: Value) -> Tile:
        """What the atom's accumulators stand for."""
        return products

    def shift(self, state: OnlineSoftmax[Tile], scores: Tile, step: Value, *, lazy: bool) -> Scores:
        return evolve(self._shift(state, scores, lazy), kept=self._work.kept(scores.layout, step))

    def _shift(self, state: OnlineSoftmax[Tile], scores: Tile, lazy: bool) -> Scores:
        return self._softmax.shift(state, scores, lazy=lazy)

    def rounded(self, weights: Tile) -> Tile:
        """The weights as P·V takes them. A NaN among them may be lost, but `row_sum` has it too."""
        return as_operand(weights, self._traits.pv, self._traits.dtype)

    def add(self, weights: Tile, values: Operand, output: Tile) -> Product:
        return self._traits.pv.start(weights, values, output, decode=self._decode)

    def weigh_and_add(self, scores: Scores, values: Operand, output: Tile) -> OnlineSoftmax[Tile]:
        """Each weight is computed between the matrix instructions, shortly before it is used."""
        weights, state = self._softmax.weigh_gradually(scores, self._traits.dtype)
        product = self._traits.pv.start(weights, values, output, decode=self._decode, paced=True)
        return state(product.result())

    def _decode(self, stored: Value) -> Value:
        """fp8 stays as it is until it is in registers."""
        return decode(stored, self._spec.kv_dtype, self._traits.dtype)

    def _finish(self, state: OnlineSoftmax[Tile], pipe: Pipe) -> Tile:
        """Writes the log-sum-exp, and gives the result."""
        work, parameters, state = self._work, self._work.parameters, self._whole(state)
        if "lse" in parameters:
            pipe.store(work.rows_of(work.sequence.lse()), state.log_sum_exp())
        return state.normalise(gain=work.sequence.gain).map(lambda x: parameters.stored("out", x))

    def write(self, state: OnlineSoftmax[Tile], pipe: Pipe) -> None:
        """Writes the result, or a split's part of it."""
        work = self._work
        if self._spec.splits > 1:
            state = self._whole(state)
            tiles = state.row_max, state.row_sum, state.output
            # To store wgmma's accumulators in pairs, ptxas copies them, which halves occupancy.
            vector = 1 if isinstance(self._traits.pv.atom, SharedMmaAtom) else self._spec.vector
            for view, tile in zip(partials(work.sequence, vector), tiles, strict=True):
                pipe.store(work.rows_of(view.select(split=work.split)), tile)
        else:
            result = self._finish(state, pipe)
            pipe.store(work.destination("out" in self._traits.pipeline.boxes), result, "out")

    def _whole(self, state: OnlineSoftmax[Tile]) -> OnlineSoftmax[Tile]:
        state = self._softmax.end(state)
        if "sinks" not in self._work.parameters:
            return state
        return state.merge(OnlineSoftmax.of_sink(self._work.sinks(), self._traits.pv.zeros()))
