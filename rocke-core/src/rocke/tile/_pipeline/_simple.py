"""The simple case of the pipeline: one loop, with one schedule for all of its loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import frozen

from rocke._errors import SpecError
from rocke.lang import Value, current_target
from rocke.lang._state import State
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout
from rocke.target import Target
from rocke.tile._pipeline._buffers import Operand
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._pingpong import OneBarrierApart, PingPong, way_to_take_turns
from rocke.tile._pipeline._sources import Steps
from rocke.tile._pipeline._streams import Streams, Tiles
from rocke.tile._shared import Slot
from rocke.tile._view import TensorView, wide


@frozen(kw_only=True)
class Schedule:
    """One depth and one route for all of a loop's loads.

    Attributes:
        buffers: How many steps' tiles shared memory holds.
        prefetch: Later steps are fetched while this one is computed.
        direct: Tiles are copied straight to shared memory, not staged in registers.
        swizzle: Shared tiles are permuted to avoid bank conflicts.
        producer: One more wave does nothing but drive the target's TMA, and runs ahead from one
            work tile into the next. It needs a `Pipeline`.
        pingpong: Eight waves in two halves take turns: one does the math of a step, from
            registers, while the other reads its next tiles and fetches later ones. A view's
            promise of `near` must then hold for `buffers` tiles in a row.
    """

    buffers: int = 2
    prefetch: bool = True
    direct: bool = False
    swizzle: bool = True
    producer: bool = False
    pingpong: bool = False

    def __attrs_post_init__(self) -> None:
        if self.producer and not (self.prefetch and self.direct and self.swizzle):
            raise SpecError("a producer always prefetches, copies directly and swizzles")
        most = 1 if not self.prefetch else 8 if self.direct else 2
        if not 1 <= self.buffers <= most:
            raise SpecError(
                f"this schedule can use 1 to {most} buffers, not {self.buffers}; "
                "a second needs prefetch, and a third needs direct copies"
            )
        if self.pingpong and (self.producer or self.buffers < 2 + self.direct):
            raise SpecError(
                "ping-pong needs 2 buffers, or 3 or more with direct copies, and no producer"
            )

    def require(self, target: Target, threads: int) -> None:
        """Raises `SpecError` unless so many threads can do the math in this order on `target`."""
        if self.pingpong:
            way_to_take_turns(target, threads, has_producer=False)

    @property
    def load_options(self) -> dict[str, Any]:
        """The keywords that give a `Load` this schedule."""
        return {
            "stages": self.buffers,
            "route": "tma" if self.producer else "direct" if self.direct else "staged",
            "prefetch": self.prefetch,
            "banks": "swizzled" if self.swizzle else "plain",
        }


@frozen(eq=False)
class Stream:
    """A tensor to walk, the shape of its tiles, and the layout in which the math reads them.

    The `reader` is None where the matrix instruction reads shared memory itself.
    """

    view: TensorView
    shape: Mapping[str, int]
    reader: Layout | None = None

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.shape.values()) * self.view.dtype.bytes


def pipeline(
    streams: Sequence[Stream],
    consume: Callable[[State, Sequence[Operand], Value], State],
    state: State,
    memory: Slot,
    *,
    over: str,
    schedule: Schedule,
    last_first: bool = False,
) -> tuple[State, Slot]:
    """`state = consume(state, tiles, start)` for each step along `over`. Gives the memory back.

    `start` is the i64 at which the tiles start, and `tile.read(reader)` gives a tile's registers
    under every schedule. The steps come in order. With `last_first` the last, which alone can be
    ragged, comes before the others, and the loop then needs no masks.

    The streams agree in their extent and their tile along `over`, and have under 2**31 steps.
    `memory` holds `schedule.buffers` tiles of each.
    """
    if schedule.producer:
        fail("a producer outlives one loop; declare a Pipeline")
    depths = {stream.shape.get(over) for stream in streams}
    if len(depths) != 1 or None in depths:
        fail(f"the streams need an extent along {over!r}, and tiles that agree along it")
    known = {size for x in streams if isinstance(size := x.view.extents.get(over), int)}
    if len(known) > 1:
        fail(f"the streams' extents along {over!r} differ: {sorted(known)}")
    named = {f"stream {number}": stream for number, stream in enumerate(streams)}
    try:
        schedule.require(current_target(), tracer().team)
        options = schedule.load_options
        loads = {name: Load.of(x.view, x.shape, x.reader, **options) for name, x in named.items()}
    except SpecError as error:
        fail(str(error))

    def step(number: Value, tiles: Tiles, state: State) -> State:
        with turns.marked(True):
            return consume(state, list(tiles.values()), wide(number) * streams[0].shape[over])

    steps = Steps(loads, {name: x.view for name, x in named.items()}, None, over, last_first, None)
    loan, parts = memory.split([stream.tile_bytes for stream in streams] * schedule.buffers)
    slots = {name: parts[number :: len(named)] for number, name in enumerate(named)}
    turns, returned = OneBarrierApart() if schedule.pingpong else PingPong(), list[Slot]()
    with Streams(loads, steps, slots, (), turns, returned.extend) as loop:
        state = loop.each(step, state)
    return state, loan.reclaim(returned)
