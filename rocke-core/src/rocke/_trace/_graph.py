"""A kernel's graph while it is traced: its open blocks, its grid, and what it knows of sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from attrs import frozen

from rocke._errors import IRError, choices
from rocke._trace._nodes import (
    Affine,
    Block,
    Constant,
    Coordinates,
    Counter,
    Node,
    Parameter,
    Sweep,
    inputs_of,
)
from rocke._trace._types import DType
from rocke.ir import Scalar, i32, i64
from rocke.ir._nodes import MAX_DEPTH
from rocke.lang._tracer import fail, here
from rocke.layout import Layout
from rocke.target import Target

MAX_NODES = 20_000

_Node = TypeVar("_Node", bound=Node)


@frozen(kw_only=True)
class Sizes:
    """What a kernel is compiled to know of its problem's numbers.

    Attributes:
        types: The type of each number that the kernel may read, by its name.
        naturals: Those that are never negative.
        multiples: What some are multiples of.
        blocks: For an axis that may be taken whole, its extent in a tile and whether it fills that.
    """

    types: Mapping[str, Scalar]
    naturals: frozenset[str]
    multiples: Mapping[str, int]
    blocks: Mapping[str, tuple[int, bool]]


class GridAxis(NamedTuple):
    name: str
    block: int
    counter: Counter


class Run(NamedTuple):
    """The tile at which a workgroup's run stops, and the fields of its `rocke.tile.Share`."""

    stop: Counter
    share: tuple[Counter, ...]


class Exchange(NamedTuple):
    """A reduction across the workgroups along some axes of the grid, of so many bytes from each."""

    axes: tuple[str, ...]
    bytes: int
    is_last: Node


class Graph:
    """The record of one run of a kernel's function.

    Attributes:
        cluster: So many neighbouring tiles of the grid's last axis form a cluster.
        run: With stream-K, what the workgroup has of the grid's last axis.
        wholes: For each axis that a tile or a cluster must cover, the shortest such.
        least_sizes: The sizes that it takes some whole axes to reach.
        blocks: For each axis, the longest tile that the grid or a loop takes of it.
        positions: Where the grid's and the loops' tiles start, if that cannot be negative. Each
            has the axis that it lies inside, if there is one.
        ends: For each range that its axis may cut, how far from its start that is.
        scalar_axes: The integer parameters that it uses as the sizes of axes which no tensor has.
        layout: That of every tile of its shape, wherever the tile's tensor lies in memory.
        register_limit: The most registers that a thread should take, or 0.
    """

    def __init__(self, target: Target | None, sizes: Sizes) -> None:
        """With no target, it only tells what the function does with its axes."""
        self.known_target, self.sizes = target, sizes
        self.body = Block()
        self.grid: list[GridAxis] = []
        self.is_persistent = False
        self.cluster = 1
        self.run: Run | None = None
        self.exchanges: list[Exchange] = []
        self.wholes: dict[str, int] = {}
        self.least_sizes: dict[str, int] = {}
        self.sweeps: dict[Node, Sweep] = {}
        self.positions: dict[Affine, str | None] = {}
        self.ends: set[Affine] = set()
        self.blocks: dict[str, int] = {}
        self.unit_axes: set[str] = set()
        self.scalar_axes: set[str] = set()
        self.layout: Layout | None = None
        self.register_limit = 0
        self.effects = 0
        self._open, self._count = [self.body], 0
        self._anywhere: dict[object, Node] = {}

    @property
    def target(self) -> Target:
        return self.known_target or fail("the target is not known yet")

    @property
    def block(self) -> Block:
        return self._open[-1]

    def add(self, node: _Node, *, is_listed: bool = True) -> _Node:
        """Puts it in the open block. One that is not listed there is made by another that is."""
        for operand in inputs_of(node):
            self.require_visible(operand)
        node.number, node.block, node.location = self._count, self.block, here()
        self._count += 1
        self.effects += node.has_effect
        if self._count > MAX_NODES:
            fail(
                f"the kernel has over {MAX_NODES} operations, as Python's own loops are unrolled; "
                "loop over tiles(), or over a range whose bound is traced"
            )
        if is_listed:
            self.block.nodes.append(node)
        return node

    def is_visible(self, node: Node) -> bool:
        return node.block is None or node.block in self._open

    def require_visible(self, node: Node) -> None:
        if not self.is_visible(node):
            fail(
                f"this uses a value of {node.location}, from a loop or a branch that has ended; "
                "give a variable a first value before that, and assign to it inside"
            )

    def enter(self, block: Block) -> None:
        if len(self._open) > MAX_DEPTH // 2:
            fail(f"loops and branches nest more than {MAX_DEPTH // 2} deep")
        self._open.append(block)

    def leave(self) -> None:
        self._open.pop()

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.enter(block)
        yield
        self.leave()

    def constant(self, value: float, dtype: DType) -> Node:
        affine = Affine.of(int(value)) if dtype in (i32, i64) else None
        return self._once((repr(value), dtype), Constant(value=value, dtype=dtype, affine=affine))

    def coordinates(self, axis: str, size: int) -> Node:
        return self._once((axis, size), Coordinates(dtype=i32, shape={axis: size}, is_natural=True))

    def parameter(self, name: str) -> Node:
        sizes = self.sizes
        if name not in sizes.types:
            fail(f"the kernel has no size {name!r}; {choices(name, sorted(sizes.naturals))}")
        block, is_full = sizes.blocks.get(name, (0, False))
        if is_full:
            return self.constant(block, sizes.types[name])
        known = {"multiple": sizes.multiples.get(name, 1), "is_natural": name in sizes.naturals}
        return self._once(name, Parameter(name=name, dtype=sizes.types[name], **known))  # type: ignore[arg-type]

    def _once(self, key: object, node: Node) -> Node:
        if key not in self._anywhere:
            node.number, self._count = self._count, self._count + 1
        return self._anywhere.setdefault(key, node)


TRACED: ContextVar[Graph | None] = ContextVar("rocke_graph", default=None)


def graph() -> Graph:
    if active := TRACED.get():
        return active
    raise IRError(f"{here()}: this works only while the function of a @rocke.kernel runs")
