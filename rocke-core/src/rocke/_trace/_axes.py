"""Where indices come from: the grid, loops along an axis, and whole axes."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from rocke._errors import IRError, choices
from rocke._trace._elementwise import (
    add,
    apply,
    as_node,
    convert,
    copy_of,
    floor_divide,
    is_never_negative,
    maximum,
    minimum,
    multiply,
    node_of,
)
from rocke._trace._graph import GridAxis, Run, graph
from rocke._trace._nodes import Affine, Counter, Node, Pipelining, Sweep
from rocke._trace._tile import Range, Tile, axis_name, scalar
from rocke.ir import i32
from rocke.lang._tracer import fail, here
from rocke.layout import Layout
from rocke.target import Target
from rocke.tile import Schedule, Share

MAX_BLOCK = 1 << 17


class UnknownBlock(IRError):
    """The kernel takes an axis whole, and was not compiled for that axis's size."""

    def __init__(self, axis: str) -> None:
        super().__init__(
            f"{here()}: the axis {axis!r} is taken whole only for some constants or types; state "
            f"its extent in a tile, as in whole({axis}=128)"
        )
        self.axis = axis


def _blocks(names: Sequence[str], blocks: Mapping[str, Any]) -> dict[str, int]:
    if not all(isinstance(name, str) for name in names):
        fail(
            f"an axis is given by its name, as in 'row', or with a block, as in row=4; not {names}"
        )
    for name, block in blocks.items():
        if isinstance(block, Tile):
            fail(
                f"a tile's extent along {name!r} must be known when the kernel is compiled; make "
                f"it a constant, by a `*` before its parameter, or use whole({name!r})"
            )
        if not isinstance(block, numbers.Integral) or not 1 <= int(block) <= MAX_BLOCK:
            fail(f"a tile's extent along {name!r} is an int, 1 to {MAX_BLOCK}; not {block!r}")
    every = dict.fromkeys(names, 1) | {name: int(block) for name, block in blocks.items()}
    if len(every) < len(names) + len(blocks) or not every:
        fail(f"name each axis once, and at least one; not {[*names, *blocks]}")
    return every


def _one_or_all(ranges: Sequence[Range]) -> Any:
    return ranges[0] if len(ranges) == 1 else tuple(ranges)


def _extent(axis: str) -> Node:
    active = graph()
    if axis not in active.sizes.types:
        fail(
            f"the kernel has no size {axis!r}; {choices(axis, sorted(active.sizes.naturals))}; or "
            f"for an axis that no tensor has, take its size as a parameter, `{axis}: int`"
        )
    if active.sizes.types[axis].kind != "int":
        fail(f"{axis} is a float, so it is no axis; declare it as an int")
    if axis not in active.sizes.naturals:
        active.scalar_axes.add(axis)
    return active.parameter(axis)


def _cutting(ends: Sequence[Node], first: Node, block: int) -> list[Node]:
    """Those that may lie inside a tile, if tiles follow each other from `first` on."""
    return [end for end in ends if (Affine.of(end) - Affine.of(first)).multiple % block]


def current_target() -> Target:
    """The target that the kernel is being built for."""
    return graph().target


def size(axis: str | Range) -> Tile:
    """The size of one of the tensors' axes, as a scalar."""
    return Tile(graph().parameter(axis_name(axis)))


@frozen(eq=False)
class Span:
    """A workgroup's part of an axis under stream-K. Loop over it, from `start` to `stop`."""

    name: str
    start: Tile
    stop: Tile


def grid(
    *axes: str,
    persistent: bool = False,
    stream_k: bool = False,
    cluster: int = 1,
    layout: Layout | None = None,
    **blocks: int,
) -> Any:
    """Gives each workgroup one tile of these axes, and returns its `Range` along each.

    `b, m = grid("b", m=128)` has a workgroup for each `b` and for each 128 of `m`. An axis that is
    only named has tiles of 1, and its index is a scalar. The last axis counts fastest.

    Args:
        persistent: Launch one workgroup for each compute unit, which takes tiles in turn.
        stream_k: Likewise, but each takes whole runs of tiles along the last axis, so that all get
            equal work. For that axis it returns only a `start` and a `stop`, which are multiples
            of the tile. Loop between them, and sum the runs with `reduce_grid`.
        cluster: So many neighbouring tiles along the last axis form a cluster, or as many as the
            target allows, which may be 1. TMA brings once for them all what does not depend on
            that axis, and they can `reduce_cluster`. Tiles past the axis's end fill the last
            cluster; they store nothing.
        layout: Which thread holds each element, in every tile of that layout's shape.
    """
    active, ranges = graph(), list[Any]()
    if active.grid or active.block is not active.body:
        fail("call grid() once, and outside any loop or branch")
    if type(cluster) is not int or cluster < 1 or (cluster > 1 and stream_k):
        fail(f"a cluster is a positive int, and 1 with stream_k; not {cluster!r}")
    if not isinstance(layout, Layout | None):
        fail(f"a grid's layout is a rocke.layout.Layout, not {layout!r:.40}")
    active.layout = layout or active.layout
    most = active.known_target.max_cluster if active.known_target else cluster
    active.is_persistent, active.cluster = bool(persistent or stream_k), min(cluster, most)
    *_, last = every = _blocks(axes, blocks)
    for name, block in every.items():
        extent, counter = _extent(name), _counter()
        start = multiply(convert(counter, extent.dtype), block)
        active.blocks[name] = block
        active.grid.append(GridAxis(name, block, counter))
        if stream_k and name == last:
            active.run = Run(_counter(), tuple(_counter() for _ in Share._fields))
            stop = multiply(convert(active.run.stop, extent.dtype), block)
            ranges.append(Span(name, Tile(start), Tile(stop)))
            continue
        has_spare = active.cluster > 1 and name == last
        ends = [extent] if has_spare else _cutting([extent], as_node(0), block)
        active.positions[Affine.of(start)] = name
        ranges.append(Range(name, block, start, ends))
        active.sweeps[ranges[-1].node] = Sweep(name, counter)
    return _one_or_all(ranges)


def _counter() -> Counter:
    return graph().add(Counter(dtype=i32, is_natural=True))


def whole(*axes: str, **blocks: int) -> Any:
    """The `Range` of all of each axis, in one tile. Indexing a tensor by `:` does the same.

    `whole("d")` has the kernel compiled for each power of two that the size rounds up to.
    `whole(d=128)` states the tile's extent, and the kernel then declines a larger size.
    """
    active, ranges = graph(), []
    for name, block in _blocks(axes, blocks).items():
        extent = _extent(name)
        if name in axes and name not in active.sizes.blocks:
            raise UnknownBlock(name)
        # A tile of 1 would be a scalar, which could not be empty.
        block = max(active.sizes.blocks[name][0] if name in axes else block, 2)
        active.wholes[name] = min(block, active.wholes.get(name, block))
        ranges.append(Range(name, block, as_node(0), [extent]))
        active.sweeps[ranges[-1].node] = Sweep(name, None)
    return _one_or_all(ranges)


def arange(**blocks: int) -> Any:
    """`arange(i=16)` is the `Range` from 0 to 15, along an axis that no tensor need have."""
    return _one_or_all([Range(x, n, as_node(0)) for x, n in _blocks((), blocks).items()])


@frozen(eq=False)
class Steps:
    """What a `for` statement makes a loop on the GPU of.

    Attributes:
        item: From the loop's counter, what the statement's target gets.
    """

    count: Node
    item: Callable[[Counter], Tile]
    pipelining: Pipelining | None = None
    starts_at_zero: bool = False

    def __iter__(self) -> Iterator[Range]:
        fail(
            "a loop on the GPU is a plain `for` statement, in a function that has @rocke.kernel or "
            "@inline; no comprehension, enumerate(), zip() or reversed() can walk it"
        )

    __reversed__ = __iter__


def _count(start: Node, stop: Node, step: Node | int, *, may_be_huge: bool = True) -> Node:
    """How many steps there are. Rounding a length up may overflow, unless it is of an axis."""
    length = maximum(node_of(Affine.of(stop) - Affine.of(start)), 0)
    if may_be_huge:
        return convert(add(floor_divide(add(length, -1), step), 1), i32)
    return convert(floor_divide(add(length, node_of(Affine.of(step) - 1)), step), i32)


def traced_range(*bounds: Tile | int) -> Steps:
    """Python's `range`, where a bound is traced. A traced step must be positive."""
    given = [scalar(bound, "a bound of range()") for bound in bounds]
    start, stop, step = (*[as_node(0)] * (len(given) == 1), *given, as_node(1))[:3]
    if not (known := Affine.of(step)).multiple:
        fail("the step of range() must not be 0")
    if known.terms:
        count = _count(start, stop, maximum(step, 1))
    else:
        ends = (start, stop) if known.constant > 0 else (stop, start)
        count = _count(*ends, abs(known.constant))
    return Steps(count, lambda counter: Tile(add(start, multiply(counter, step))))


def tiles(
    *axis: str,
    start: Tile | int = 0,
    stop: Tile | int | None = None,
    reverse: bool = False,
    **block: int,
) -> Steps:
    """A loop along an axis: `for k in tiles(k=128)` gives the `Range` of each 128 in turn.

    Args:
        start, stop: Only that part of the axis. With a `stop`, the axis may have a new name.
        reverse: The last tile comes first.
    """
    if len(blocks := _blocks(axis, block)) > 1:
        fail(f"a loop runs along one axis, not {list(blocks)}; nest the loops")
    active, ((name, step),) = graph(), blocks.items()
    is_free = stop is not None and name not in active.sizes.naturals
    active.blocks[name] = max(step, active.blocks.get(name, 1))
    first = scalar(start, "the start")
    ends = [] if stop is None else [scalar(stop, "the stop")]
    if not is_free:
        first = first if isinstance(start, int) and start >= 0 else maximum(first, 0)
        ends.insert(0, _extent(name))
    last = ends[0] if len(ends) == 1 else minimum(ends[0], maximum(ends[1], 0))
    count = _count(first, last, step, may_be_huge=is_free)
    is_from_zero = not Affine.of(first).multiple

    def item(counter: Counter) -> Range:
        turn: Node = counter
        if reverse:
            turn = copy_of(apply(operator.sub, (add(count, -1), counter)))
            turn.affine, turn.is_natural = None, True
        position = add(first, multiply(convert(turn, last.dtype), step))
        indices = Range(name, step, position, _cutting(ends, first, step))
        if not is_free:
            active.positions[Affine.of(position)] = name
        elif is_never_negative(Affine.of(first)):
            active.positions[Affine.of(position)] = None
        if is_from_zero and stop is None:
            active.sweeps[indices.node] = Sweep(name, counter)
        return indices

    return Steps(count, item, starts_at_zero=is_from_zero)


def pipelined(
    *axis: str,
    start: Tile | int = 0,
    stop: Tile | int | None = None,
    reverse: bool = False,
    stages: int | None = None,
    schedule: Schedule | None = None,
    **block: int,
) -> Steps:
    """`tiles`, but later steps' tiles are loaded while this one is computed. Steps run in order.

    That goes for each load of an input in the loop's body whose indices follow from the step.
    Operands of `dot` go through shared memory, by the target's best route, and others wait in
    registers.

    Args:
        stages: How many steps' operands shared memory holds.
        schedule: States the route and the waves' roles too.
    """
    if stages is not None and not (isinstance(stages, numbers.Integral) and 1 <= stages <= 8):
        fail(f"stages is an int, 1 to 8; not {stages!r}")
    if schedule is not None and (stages is not None or not isinstance(schedule, Schedule)):
        fail("pass `stages`, or else a rocke.tile.Schedule with its `buffers`")
    plain = tiles(*axis, start=start, stop=stop, reverse=reverse, **block)
    stated = Pipelining(stages=stages and int(stages), schedule=schedule)
    return Steps(plain.count, plain.item, stated, plain.starts_at_zero)
