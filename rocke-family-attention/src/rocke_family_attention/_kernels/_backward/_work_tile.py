"""A work tile of the backward pass: the rows that it holds, and the tiles that they meet."""

from __future__ import annotations

import functools
from collections.abc import Callable

from attrs import evolve

from rocke.ir import i32
from rocke.lang import Value, ceil_div, const, divmod_unsigned, maximum, minimum, uniform, where
from rocke.tile import MappedView, TensorView
from rocke_family_attention._kernels._backward import _statistics
from rocke_family_attention._kernels._k_loop import between
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._partials import gradient_partials
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._kernels._tile_scheduler import long_then_short, schedule
from rocke_family_attention._signature._forward import TENSORS
from rocke_family_attention._signature._tensors import primal
from rocke_family_attention._spec._backward_traits import FEATURES, BackwardTraits
from rocke_family_attention._spec._workspace import RUN, STATISTICS

_ABREAST = 8
"""Up to so many heads take their tiles side by side: the last long ones then start early enough,
and the cache still holds what the running ones share."""


def _count_work_tiles(traits: BackwardTraits, parameters: Parameters) -> Value:
    heads = parameters.fact("batch") * parameters.fact(f"nhead_{traits.outer}")
    return heads * traits.splits * _count_tiles(traits, parameters)


def _count_tiles(traits: BackwardTraits, parameters: Parameters) -> Value:
    return ceil_div(parameters.fact(f"seqlen_{traits.outer}"), traits.rows)


class _Coordinates:
    """What a work tile's number stands for: a sequence, some heads, and the first of its rows.

    Attributes:
        count: The sequence's rows.
        stride: The rows of one sequence that the work tiles span between them.
    """

    def __init__(self, traits: BackwardTraits, parameters: Parameters, number: Value) -> None:
        holds_queries, tiles = traits.outer == "q", _count_tiles(traits, parameters)
        heads, group = parameters.fact(f"nhead_{traits.outer}") * traits.splits, traits.spec.group
        every = parameters.fact("batch") * heads
        abreast = const(1, i32) if traits.is_persistent else minimum(every & -every, _ABREAST)
        rest, within = divmod_unsigned(number, abreast)
        rest, tile = divmod_unsigned(rest, tiles)
        batch, head = map(uniform, divmod_unsigned(rest * abreast + within, heads))
        self.heads = 1 if holds_queries else group // traits.splits
        self.first_head, self.split = head * self.heads, head % traits.splits
        self.sequence = Sequence(parameters, batch, self.first_head // group)
        self.count = self.sequence.queries if holds_queries else self.sequence.keys

        # Under a causal mask the last queries and the first keys have the most work, so they start
        # first.
        tile = long_then_short(tile, tiles) if traits.is_persistent else tile
        self.first_row = uniform(tiles - 1 - tile if holds_queries else tile) * traits.rows
        self.stride = tiles * traits.rows


class WorkTile:
    """One work tile. Its loop starts at the band's far edge, and then goes round to the near one.

    So only its first `masked_steps` meet an edge. Keys meet each tile once for each of their heads.

    Attributes:
        start, end: The positions that it loops over.
    """

    def __init__(self, traits: BackwardTraits, at: _Coordinates, first_row: Value) -> None:
        self.sequence, self.first_row, self._count = at.sequence, first_row, at.count
        self._traits, self._parameters = traits, at.sequence.parameters
        self.heads, self._first_head, self._split = at.heads, at.first_head, at.split
        self._reach = self.sequence.key_range if traits.outer == "q" else self.sequence.query_range
        self._plan_loop(first_row, minimum(first_row + traits.rows, self._count) - 1)

    def _plan_loop(self, first: Value, last: Value) -> None:
        depth, (start, end) = self._traits.step, self._reach(first, last)
        # Neighbouring queries share a load of statistics, and neighbouring keys their random words.
        multiple = RUN if self._traits.inner == "q" else 1 + self._traits.spec.dropout
        start = where(end > start, start & -multiple, start)
        self.start, self.end = uniform(start), uniform(end)
        self._tiles = ceil_div(self.end - self.start, depth)
        self.steps = self._tiles * self.heads

        # Every row meets what lies from the last one's start to the first one's end.
        low, high = (minimum(maximum(at, start), end) - start for at in self._reach(last, first))
        self._far = uniform(high // depth)
        masked = minimum(self._tiles - self._far + ceil_div(low, depth), self._tiles)
        self.masked_steps = uniform(masked) * self.heads

    def position(self, step: Value | None = None) -> Value:
        """Where a step's tile begins, or its own rows."""
        if step is None:
            return self.first_row
        tile = divmod_unsigned(step, self.heads)[0] + self._far
        return self.start + where(tile < self._tiles, tile, tile - self._tiles) * self._traits.step

    def head(self, step: Value | None = None) -> Value:
        """A step's query head, or the first."""
        return self._first_head + (0 if step is None else divmod_unsigned(step, self.heads)[1])

    def band(self, row: Value) -> Callable[[Value], Value]:
        """Whether one of its rows meets a position of the loop."""
        start, end = self._reach(row, row)
        return between(start, minimum(end, self.end))

    def _part(self, tensor: str, step: Value | None) -> tuple[str, dict[str, Value], Value, Value]:
        """The axis, the head, and from where to where in the packed tensor that is to be read."""
        sequence, (_, axis, heads, _) = self.sequence, tuple(TENSORS[primal(tensor)].axes)
        first = sequence.first_query if axis == "q" else sequence.first_key
        head = {heads: self.head(step) if axis == "q" else sequence.kv_head}
        end = self._count if step is None else self.end
        return axis, head, first + self.position(step), first + end

    def view(self, tensor: str, step: Value | None = None) -> TensorView:
        """A step's tile, or that of its own rows."""
        if tensor == STATISTICS:
            return _statistics.view(self.sequence, self.head(step)).at(q=self.position(step))
        axis, head, start, end = self._part(tensor, step)
        whole = self._parameters.view(tensor, FEATURES[tensor])
        own = evolve(whole, near=self._traits.spec.near).select(b=self.sequence.batch, **head)
        return own.limit(**{axis: end}).at(**{axis: start})

    def source(self, tensor: str, step: Value | None = None) -> TensorView | MappedView:
        """`view`, as the pipeline needs it."""
        return (self._mapped if self._traits.spec.producer else self.view)(tensor, step)

    def destination(self, result: str) -> TensorView:
        """Its rows of the result, or of a split's part of it."""
        if result in self._traits.pipeline.boxes:
            return evolve(self.view(result), mapped=self._mapped(result))
        if self._traits.splits == 1:
            return self.view(result)
        parts = gradient_partials(self.sequence, self._traits.spec, FEATURES[result])
        return parts.select(split=self._split).at(k=self.first_row)

    def _mapped(self, tensor: str, step: Value | None = None) -> MappedView:
        """`view`, for TMA."""
        if tensor == STATISTICS:
            return _statistics.mapped(self.sequence, self.head(step), self.position(step))
        parameters, (axis, head, start, end) = self._parameters, self._part(tensor, step)
        entry = const(0, i32) if "cu_seqlens_q" in parameters else self.sequence.batch
        place = parameters.in_map(tensor, axis, entry, start, end)
        return MappedView(parameters.map(tensor), {FEATURES[tensor]: 0, **head, **place})


def each_work_tile(
    traits: BackwardTraits, parameters: Parameters, body: Callable[[WorkTile], None]
) -> None:
    """Runs `body` on each of this workgroup's work tiles. One that meets nothing writes zeros."""

    def run(at: _Coordinates, row: Value) -> None:
        body(WorkTile(traits, at, row))

    count = _count_work_tiles(traits, parameters)
    locate = functools.partial(_Coordinates, traits, parameters)
    schedule(parameters, count, locate, run, persistent=traits.is_persistent)
