"""The nodes of a kernel's graph. One with a type is a tile, and a tile with no axes a scalar."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import Factory, define, evolve, field, frozen

from rocke._trace._types import DType, Narrow
from rocke.ir import Location, i1, i64
from rocke.layout import Layout

Shape = Mapping[str, int]


@define(eq=False)
class Block:
    """The nodes of the kernel's body, or of one of its loops or branches, in order."""

    owner: Node | None = None
    nodes: list[Node] = Factory(list)

    @property
    def owners(self) -> list[Node]:
        """The loops and branches round it, from the innermost."""
        return [self.owner, *self.owner.block.owners] if self.owner and self.owner.block else []

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for inner in node.blocks:
                yield from inner.walk()


@frozen
class Affine:
    """An integer, as a constant and multiples of nodes. It takes nothing to overflow.

    Attributes:
        is_wide: It is computed in 64 bits, though its terms may have 32.
    """

    terms: frozenset[tuple[Node, int]] = frozenset()
    constant: int = 0
    is_wide: bool = field(default=False, eq=False)

    @classmethod
    def of(cls, operand: Node | int) -> Affine:
        if isinstance(operand, int):
            return cls(constant=operand)
        return operand.affine or cls(frozenset([(operand, 1)]), is_wide=operand.dtype == i64)

    def __add__(self, other: Affine | int) -> Affine:
        other = other if isinstance(other, Affine) else Affine.of(other)
        total = dict(self.terms)
        for node, times in other.terms:
            total[node] = total.get(node, 0) + times
        terms = frozenset(x for x in total.items() if x[1])
        return Affine(terms, self.constant + other.constant, self.is_wide or other.is_wide)

    def __mul__(self, factor: int) -> Affine:
        terms = frozenset((node, times * factor) for node, times in self.terms if factor)
        return Affine(terms, self.constant * factor, self.is_wide)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    @property
    def ordered(self) -> list[tuple[Node, int]]:
        """The terms, in an order that is the same in every process."""
        return sorted(self.terms, key=lambda term: term[0].number)

    @property
    def tiles(self) -> dict[Node, int]:
        """The terms that have axes."""
        return {node: times for node, times in self.ordered if node.shape}

    @property
    def axes(self) -> set[str]:
        return {axis for node, _ in self.terms for axis in node.shape}

    @property
    def scalar(self) -> Affine:
        """Without the terms that have axes."""
        return evolve(self, terms=frozenset(x for x in self.terms if not x[0].shape))

    @property
    def least(self) -> Affine:
        """Over a tile, if its terms with axes are all `Coordinates`."""
        spans = ((math.prod(node.shape.values()) - 1) * n for node, n in self.tiles.items())
        return self.scalar + sum(min(0, span) for span in spans)

    @property
    def multiple(self) -> int:
        """It is a multiple of this, which is 0 only for 0."""
        return math.gcd(self.constant, *(node.multiple * times for node, times in self.terms))

    @property
    def is_natural(self) -> bool:
        """Whether it is known not to be negative."""
        return self.constant >= 0 and all(x.is_natural and times > 0 for x, times in self.terms)


@define(eq=False, kw_only=True, repr=False)
class Node:
    """An operation.

    Attributes:
        edges: An element exists only where all of these are positive. Their terms with axes are
            `Coordinates`, with negative factors. The others hold any value, and count for nothing.
        block: Where it was made. None means that it can be had anywhere.
        affine, multiple, is_natural: What is known of an integer.
        may_wrap: It is natural only if nothing overflowed on the way.
        positive: A comparison holds where this is positive.
    """

    dtype: DType = i1
    shape: Shape = Factory(dict)
    edges: tuple[Affine, ...] = ()
    operands: tuple[Node, ...] = ()
    number: int = 0
    block: Block | None = None
    location: Location | None = None
    affine: Affine | None = None
    multiple: int = 1
    is_natural: bool = False
    may_wrap: bool = False
    positive: Affine | None = None

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def has_effect(self) -> bool:
        return False

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())


@define(eq=False, kw_only=True, repr=False)
class Constant(Node):
    value: float


@define(eq=False, kw_only=True, repr=False)
class Coordinates(Node):
    """0, 1, 2 and so on along its one axis."""


@define(eq=False, kw_only=True, repr=False)
class Parameter(Node):
    """A size or another number of the problem."""

    name: str


@define(eq=False, kw_only=True, repr=False)
class Counter(Node):
    """The number of a loop's step, or of the workgroup along an axis of the grid."""

    loop: Loop | None = None


@define(eq=False, kw_only=True, repr=False)
class Map(Node):
    """A function of `Value`s, element by element. It takes the operands, and is given a name."""

    function: Callable[..., Any]
    name: str


@define(eq=False, kw_only=True, repr=False)
class Relabel(Node):
    """The same elements under other axes. Its functions take layouts there and back."""

    forward: Callable[[Layout], Layout]
    backward: Callable[[Layout], Layout]


@define(eq=False, kw_only=True, repr=False)
class Unpack(Node):
    """The two numbers in each byte of its operand, side by side along `axis`."""

    axis: str
    packed: Narrow


@define(eq=False, kw_only=True, repr=False)
class Stated(Node):
    """Its operand, in the layout that the author wants."""

    layout: Layout


@frozen(kw_only=True, eq=False)
class Storage:
    """What is known of a tensor while its kernel is built.

    Attributes:
        axes: As the signature's problem names them.
        groups: For an axis such as `k/128`, the axis that indexes it and the divisor.
        fastest: The axis along which neighbours are nearest.
        has_unit_stride: Along that, they are adjacent.
        vector: Along that, so many neighbours are aligned, and lie wholly inside or outside.
        aligned: Along its last axis so many are aligned, though the last of them may lie outside.
        near: For each axis, how many of its indices in a row 32-bit offsets reach. A gather needs
            them all, which is None.
        is_mappable: Its strides suit a tensor map, if its vectors do.
        is_written: The kernel may write it, under this name or in place under another.
        is_kept: It is an output that starts with the caller's values.
        in_place: The inputs whose memory it may be.
        is_scratch: It lies in the workspace, at the offset that a parameter gives.
    """

    name: str
    dtype: DType
    axes: tuple[str, ...]
    groups: Mapping[str, tuple[str, int]] = Factory(dict)
    fastest: str = ""
    has_unit_stride: bool = False
    vector: int = 1
    aligned: int = 0
    near: Mapping[str, int | None] = Factory(dict)
    is_mappable: bool = False
    is_output: bool = False
    is_written: bool = False
    is_kept: bool = False
    in_place: tuple[str, ...] = ()
    is_scratch: bool = False


@frozen(eq=False)
class Sweep:
    """An index that takes each value of an axis once, over the grid's or a loop's `counter`."""

    axis: str
    counter: Counter | None


@define(eq=False, kw_only=True, repr=False)
class Access(Node):
    """The elements of a tensor that some indices name.

    Attributes:
        starts: The scalar at which it begins, along each of the tensor's axes but the gathered.
        ranges: For those along which it takes neighbours, the tile's axis that counts them.
        gathers: For the others, the tile of indices. With a range too, those are where runs start.
        trusted: The axes whose start cannot be negative, even by overflow.
        unchecked: Those along which it is known to lie inside the tensor.
        limits: Axes of the tile, each with how many elements it takes at most.
        width: How many neighbours along the tensor's fastest axis it may move as one.
        uncut_width: How many, in a tile of the grid that lies wholly inside that axis.
        sweeps: Its indices, if they are all sweeps of the tensor's own axes.
    """

    tensor: Storage
    starts: Mapping[str, Node]
    ranges: Mapping[str, str]
    gathers: Mapping[str, Node]
    trusted: frozenset[str]
    unchecked: frozenset[str]
    limits: Sequence[tuple[str, Node]]
    mask: Node | None
    width: int
    uncut_width: int
    sweeps: Sequence[Sweep] | None

    @property
    def fastest(self) -> str | None:
        """The tile's axis along which neighbours are nearest in memory, if that is known."""
        along, gather = self.ranges.get(self.tensor.fastest), self.gathers.get(self.tensor.fastest)
        return next(reversed(list(gather.shape))) if gather and not along else along

    @property
    def is_near(self) -> bool:
        """Whether 32-bit offsets reach all of it."""
        near, ranges = self.tensor.near, self.ranges.items()
        fits = (near[axis] is None or self.shape[own] <= (near[axis] or 0) for axis, own in ranges)
        return all(fits) and all(near[axis] is None for axis in self.gathers)

    @property
    def scalars(self) -> list[Node]:
        return [*self.starts.values(), *(count for _, count in self.limits)]

    @property
    def places(self) -> list[Node]:
        return [*self.gathers.values(), *filter(None, [self.mask])]


@define(eq=False, kw_only=True, repr=False)
class Load(Access):
    """It gives zeros for the elements that it does not take."""


@define(eq=False, kw_only=True, repr=False)
class Store(Access):
    """It writes its one operand. With an `atomic` operation it does that, and gives the old."""

    atomic: str | None = None

    @property
    def has_effect(self) -> bool:
        return True


@define(eq=False, kw_only=True, repr=False)
class Dot(Node):
    """The product of its first two operands, plus a third if it has one."""

    over: str
    atom: Any = None
    waves: Mapping[str, int] | None = None


@define(eq=False, kw_only=True, repr=False)
class Call(Node):
    """A function of the explicit layer, which takes the operands and gives the `results`.

    Attributes:
        over: The axes along which it combines elements. Its operands then come in one layout.
        leaves: Its results' layout from theirs, if that is not just theirs cut to size.
        tensors: The function takes a view of each of these after the operands.
    """

    function: Callable[..., Any]
    name: str
    over: tuple[str, ...] = ()
    leaves: Callable[[Layout], Layout] | None = None
    tensors: tuple[Storage, ...] = ()
    is_pure: bool = True
    results: list[Variable] = Factory(list)

    @property
    def has_effect(self) -> bool:
        return not self.is_pure


@define(eq=False, kw_only=True, repr=False)
class Variable(Node):
    """What a call, a loop or a branch gives. In a loop's body, it is the value so far.

    Its operands are a loop's first and next value, or the values of a branch's two arms.
    """

    owner: Call | Loop | Branch


@define(eq=False, kw_only=True, repr=False)
class Loop(Node):
    """It takes its one operand as the most steps, if it has one.

    Attributes:
        proceeds: It ends early once this is false.
        pipelining: How its loads are prefetched, if they are.
        starts_at_zero: Its first step is at the start of its axis.
    """

    body: Block = field(init=False, default=Factory(Block, takes_self=True))
    counter: Counter = field(init=False)
    results: list[Variable] = Factory(list)
    proceeds: Variable | None = None
    pipelining: Pipelining | None = None
    starts_at_zero: bool = False

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@frozen(kw_only=True)
class Pipelining:
    """What the author states of a pipeline. None is to be inferred."""

    stages: int | None = None
    schedule: Any = None


@define(eq=False, kw_only=True, repr=False)
class Branch(Node):
    """It runs one of its arms, by its one operand."""

    arms: tuple[Block, Block] = field(
        init=False, default=Factory(lambda self: (Block(self), Block(self)), takes_self=True)
    )
    results: list[Variable] = Factory(list)

    @property
    def blocks(self) -> Sequence[Block]:
        return self.arms


def inputs_of(node: Node) -> list[Node]:
    """All that it needs. That is not yet the loops and branches round it."""
    inputs = list(node.operands)
    if isinstance(node, Access):
        inputs += node.scalars + node.places
    elif isinstance(node, Variable):
        inputs.append(node.owner)
    elif isinstance(node, Loop) and node.proceeds:
        inputs.append(node.proceeds)
    elif isinstance(node, Counter) and node.loop:
        inputs.append(node.loop)
    return inputs


def ancestors(*nodes: Node) -> set[Node]:
    """Those nodes, and all that their values follow from."""
    found, left = set(nodes), list(nodes)
    while left:
        for each in inputs_of(left.pop()):
            if each not in found:
                found.add(each)
                left.append(each)
    return found
