"""Reads the tables of block-sparse attention: a mask of blocks, or lists of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

from rocke.ir import i1, i32, i64
from rocke.lang import Value, branch, ceil_div, const, loop, maximum, minimum, where
from rocke_family_attention._kernels._sequence import Sequence

_State = TypeVar("_State")

_WORDS = 16
_BITS = _WORDS * 32
"""A thread remembers the blocks that it has met in a bitmap, by their numbers modulo this."""


class BlockRow:
    """The blocks of keys that are kept for query i of one head. Past the tables, none is."""

    def __init__(self, sequence: Sequence, head: Value, i: Value) -> None:
        self._parameters = parameters = sequence.parameters
        self._row = {"b": sequence.batch, "h": head, "q": i // parameters.fact("block_q")}
        self._table = "block_mask" if "block_mask" in parameters else "block_indices"
        is_spanned = i < parameters.fact("sparse_queries")
        self._count = where(is_spanned, parameters.size(self._table, "k"), 0)
        if "block_counts" in parameters:
            used = parameters.read("block_counts", is_spanned, **self._row).to(i64)
            self._count = minimum(used, self._count)

    def _entry(self, n: Value, valid: Value | None = None) -> Value:
        return self._parameters.read(self._table, valid, **self._row, k=n).to(i64)

    def _is_listed(self, block: Value, among: Value) -> Value:
        return loop(among, lambda n, found: found | (self._entry(n) == block), const(False, i1))

    def keeps(self, j: Value) -> Value:
        """Whether the block of key j is kept."""
        block = (j // self._parameters.fact("block_k")).to(i64)
        if self._table == "block_mask":
            return self._entry(block, block < self._count) != 0
        return self._is_listed(block, self._count)

    def each_block(
        self, end: Value, body: Callable[[Value, _State], _State], state: _State
    ) -> _State:
        """Folds `body` over the first keys, below `end`, of the blocks. Each comes once."""
        size = self._parameters.fact("block_k")
        blocks = ceil_div(end, size).to(i64)

        def visit(block: Value, is_kept: Value, state: _State) -> _State:
            return branch(is_kept, lambda: body(block.to(i32) * size, state), lambda: state)

        if self._table == "block_mask":
            count = minimum(self._count, blocks)
            return loop(count, lambda n, state: visit(n, self._entry(n) != 0, state), state)

        def listed(
            n: Value, carried: tuple[list[Value], Value, _State]
        ) -> tuple[list[Value], Value, _State]:
            met, highest, state = carried
            block = self._entry(n)
            is_real, number = (block >= 0) & (block < blocks), block.to(i32)
            bit = where(is_real, const(1, i32) << (number & 31), 0)
            own = [where(number >> 5 & _WORDS - 1 == word, bit, 0) for word in range(_WORDS)]
            was_met = functools.reduce(operator.or_, map(operator.and_, met, own)) != 0
            # Where blocks may share a bit, only the list itself can tell.
            is_repeated = branch(
                was_met & (maximum(highest, block) >= _BITS),
                lambda: self._is_listed(block, where(block > highest, 0, n)),
                lambda: was_met,
            )
            highest = where(is_real, maximum(highest, block), highest)
            state = visit(block, is_real & ~is_repeated, state)
            return list(map(operator.or_, met, own)), highest, state

        return loop(self._count, listed, ([const(0, i32)] * _WORDS, const(-1, i64), state))[2]
