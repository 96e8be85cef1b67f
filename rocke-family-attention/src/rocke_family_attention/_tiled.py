"""The kernel on the matrix units: its math. `_schedule` decides when each part of it runs."""

from __future__ import annotations

import math
from collections.abc import Callable

from attrs import evolve

from rocke.ir import KernelDef, f32
from rocke.lang import KernelBuilder, Value
from rocke.target import Target
from rocke.tile import (
    Product,
    Slot,
    Tile,
    reduce,
    shared_memory,
    store_coalesced,
    store_tile,
)
from rocke_family_attention import _fp8
from rocke_family_attention._block import Block
from rocke_family_attention._design import Design
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._partials import partials
from rocke_family_attention._schedule import Operand, walk
from rocke_family_attention._softmax import Softmax
from rocke_family_attention._spec import AttentionSpec


def build_tiled(spec: AttentionSpec, target: Target) -> KernelDef:
    design = Design(spec, target)
    with KernelBuilder(spec.name, threads=design.of_scores.threads, target=target) as builder:
        block = Block(Parameters(builder, spec), design.of_scores.zeros())
        memory = shared_memory(max(design.lds_bytes, 1))
        stages = _Math(design, block)
        stages.write(*walk(design, block, stages, memory))
    return builder.kernel


def _over_keys(tile: Tile, combine: Callable[[Value, Value], Value]) -> Tile:
    return reduce(tile, combine, over="k").in_chunks(1)


class _Math:
    def __init__(self, design: Design, block: Block) -> None:
        self._design, self._block, self._spec = design, block, design.spec

    def nothing(self) -> Softmax[Tile]:
        """The state before any key."""
        lowest = Tile.full(self._block.sinks().layout, -math.inf, f32, 1)
        return Softmax.of_sink(lowest, self._design.of_values.zeros())

    def queries(self, stored: Operand) -> Operand:
        """In the atom's type."""
        if stored.dtype == self._design.dtype:
            return stored
        held = stored.read(self._design.of_scores.operand("q"))
        return held.map(lambda chunk: _fp8.decode(chunk, self._spec.dtype).to(self._design.dtype))

    def multiply(self, queries: Operand, keys: Operand, plus: Tile | None) -> Product:
        return self._design.of_scores.start(self.queries(queries), keys, plus, decode=self._decode)

    def score(
        self, state: Softmax[Tile], products: Tile, step: Value, *, masked: bool
    ) -> tuple[Tile, Tile]:
        """The scores, and the new peak."""
        scores = self._block.scores(products, step, masked=masked)
        return scores, state.peak_with(scores, _over_keys)

    def weigh(
        self, state: Softmax[Tile], scores: Tile, peak: Tile
    ) -> tuple[Tile, Tile, Softmax[Tile]]:
        return state.weigh(scores, peak, _over_keys, self._block.unit)

    def rounded(self, weights: Tile) -> Tile:
        fragment = len(self._design.of_values.atom.a.elements)
        return weights.in_chunks(fragment).to(self._design.dtype)

    def add(self, weights: Tile, values: Operand, output: Tile) -> Product:
        return self._design.of_values.start(weights, values, output, decode=self._decode)

    def _decode(self, stored: Value) -> Value:
        """fp8 stays as it is until it is in registers."""
        return _fp8.decode(stored, self._spec.kv_dtype).to(self._design.dtype)

    def write(self, state: Softmax[Tile], scratch: Slot) -> None:
        block, parameters, sequence = self._block, self._block.parameters, self._block.sequence
        state = evolve(state, peak=state.peak * block.unit)
        if "sinks" in parameters:
            state = state.merge(Softmax.of_sink(block.sinks(), self._design.of_values.zeros()))
        if self._spec.splits > 1:
            tiles = state.peak, state.total, state.output
            for view, tile in zip(partials(sequence), tiles, strict=True):
                store_tile(block.rows_of(view.select(split=block.split)), tile)
            return
        result = state.result(sequence.gain).map(lambda x: parameters.stored("out", x))
        if math.prod(result.layout.shape.values()) * result.dtype.bytes <= scratch.size:
            store_coalesced(block.queries("out", "dv"), result, scratch)
        else:
            store_tile(block.queries("out", "dv"), result)
        if "lse" in parameters:
            store_tile(block.rows_of(sequence.lse()), state.log_sum_exp())
