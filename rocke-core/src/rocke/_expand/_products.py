"""Chooses each product's matrix instruction, its waves, and where its operands lie."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from rocke._errors import SpecError
from rocke._trace._dot import format_of
from rocke._trace._nodes import Access, Call, Dot, Load, Loop, Map, Node, Store, Variable
from rocke.layout import Layout
from rocke.target import MmaAtom, SharedMmaAtom, Target
from rocke.tile import Mma
from rocke.tile._lanes import Completion

Atom = MmaAtom | SharedMmaAtom


@frozen(eq=False)
class Product:
    """How one `Dot` is computed.

    Attributes:
        operands: The layout in which each of the two is handed over. For one that the instruction
            reads from shared memory, the axis along which its rows run there.
    """

    mma: Mma
    operands: tuple[Layout | str, Layout | str]


def _followers(node: Node, users: Mapping[Node, Sequence[Node]]) -> Iterator[tuple[Node, Node]]:
    """The users of it and of what is computed from it element by element, each with its operand."""
    met, left = {node}, [node]
    while left:
        for user in users.get(current := left.pop(), ()):
            is_sum = isinstance(user, Dot) and current not in user.operands[:2]
            if not (is_sum or isinstance(user, Map | Variable)):
                yield user, current
            elif user not in met and user.shape == node.shape:
                met.add(user)
                left.append(user)


def loop_depth(node: Node) -> int:
    """How many loops enclose it."""
    return sum(isinstance(x, Loop) for x in node.block.owners) if node.block else 0


def _changing_depth(node: Node) -> int:
    """How many of the loops round it can change its value."""
    if isinstance(node, Map):
        return max(map(_changing_depth, node.operands))
    return loop_depth(node) + (isinstance(node, Variable) and isinstance(node.owner, Loop))


class Chooser:
    """The choices for one `Dot`.

    Args:
        sums: The layout of each operand that follows from another product's sums.
    """

    def __init__(
        self,
        node: Dot,
        target: Target,
        users: Mapping[Node, Sequence[Node]],
        sums: Mapping[Node, Layout],
    ) -> None:
        self._node, self._target, self._sums = node, target, sums
        self._operands = {
            axis: each for each in node.operands[:2] for axis in each.shape if axis != node.over
        }
        self._shape = {**node.shape, node.over: node.operands[0].shape[node.over]}
        followers = [user for user, _ in _followers(node, users)]
        summed = [x.over for x in followers if isinstance(x, Dot)]
        summed += (axis for x in followers if isinstance(x, Call) for axis in x.over)
        chained = [self._other(axis) for axis, each in self._operands.items() if each in sums]
        stored = [x.fastest for x in followers if isinstance(x, Store)]
        # A wave should hold all of an axis that is summed along next, or that it has no operand of.
        self._whole = next((x for x in (*chained, *summed) if x in node.shape), None)
        wishes = (self._whole, *stored, list(node.shape)[-1])
        self._along = next(axis for axis in wishes if axis and axis in node.shape)

    def _other(self, axis: str) -> str:
        return next(other for other in self._node.shape if other != axis)

    def choose(self, waves: int, *, is_free: bool) -> Product:
        """Raises `SpecError` if there is none for so many waves.

        Args:
            is_free: Fewer waves would do, so it takes no division that needs them to exchange.
        """
        refusal = SpecError(f"{self._target.name} has no such matrix instruction")
        for along, atom, division in self._options(waves, is_free):
            try:
                return self._product(atom, along, division)
            except SpecError as error:
                refusal = error
        raise SpecError(f"{self._node.location}: {waves} waves cannot take this dot: {refusal}")

    def _atoms(self, atoms: Sequence[Atom]) -> list[Atom]:
        formats = sorted(format_of(each.dtype) for each in self._operands.values())
        stated = self._node.atom
        usable = [x for x in atoms if sorted(x.formats) == formats and stated in (None, x)]
        return sorted(usable, key=lambda x: (-x.shape[0] * x.shape[1], -x.shape[2]))

    def _options(self, waves: int, is_free: bool) -> Iterator[tuple[str, Atom, dict[str, int]]]:
        """The best first."""
        for along in [self._along, *[self._other(self._along)] * (not self._whole)]:
            second = self._operands[along]
            is_at_hand = isinstance(second, Load) or _changing_depth(second) < loop_depth(
                self._node
            )
            if is_at_hand or self._node.atom:
                for division in self._divisions(waves, along, is_free, by_rows=True):
                    atoms = self._atoms(self._target.shared_mma_atoms)
                    yield from ((along, atom, division) for atom in atoms)
        for division in self._divisions(waves, self._along, is_free, by_rows=bool(self._whole)):
            yield from ((self._along, x, division) for x in self._atoms(self._target.mma_atoms))

    def _divisions(
        self, waves: int, along: str, is_free: bool, *, by_rows: bool
    ) -> list[dict[str, int]]:
        if stated := self._node.waves:
            fits = stated.keys() <= self._node.shape.keys() and math.prod(stated.values()) == waves
            return [dict(stated)] * fits
        most = 1 if self._whole and is_free else waves
        parts = (1 << bit for bit in range(most.bit_length()))
        every = [{self._other(along): waves // n, along: n} for n in parts]
        perimeter = lambda each: sum(self._shape[x] / n for x, n in each.items())  # noqa: E731
        return every if by_rows else sorted(every, key=perimeter)

    def _product(self, atom: Atom, along: str, waves: Mapping[str, int]) -> Product:
        node, across = self._node, self._other(along)
        mma = Mma(atom, self._shape, waves, node.over, along)
        if any(mma.format(axis) != format_of(x.dtype) for axis, x in self._operands.items()):
            raise SpecError(f"{atom.op} takes its operands' formats the other way round")
        places: dict[str, Layout | str] = {}
        if (terms := self._sums.get(self._operands[across])) and atom.dtype.bytes > 1:
            with contextlib.suppress(SpecError):
                chained = Mma(atom, self._shape, waves, node.over, along, terms)
                part = Completion(chained.operand(across), terms).part
                if (part.lane, part.wave) == (terms.lane, terms.wave):
                    mma, places[across] = chained, terms
        for axis, operand in self._operands.items():
            is_kept = _changing_depth(operand) < loop_depth(node)
            if isinstance(atom, SharedMmaAtom) and (
                axis == along or is_kept or isinstance(operand, Load)
            ):
                places[axis] = self._rows(mma, atom, operand)
            elif axis not in places:
                places[axis] = mma.operand(axis)
        first, second = (places[axis] for axis in self._operands)
        return Product(mma, (first, second))

    def _rows(self, mma: Mma, atom: SharedMmaAtom, operand: Node) -> str:
        own = operand.fastest if isinstance(operand, Access) and atom.can_transpose else None
        fastest, engine = own or self._node.over, self._target.tensor_copy
        assert engine
        mma.require_panels(operand.shape, fastest, engine)
        return fastest


def wave_counts(dots: Sequence[Dot], target: Target) -> list[int]:
    """Those that would suit a kernel with these products, the best first."""
    if stated := next((dot.waves for dot in dots if dot.waves), None):
        return [math.prod(stated.values())]
    shapes = {frozenset(dot.shape.items()): dot.size for dot in dots}
    sums = sum(shapes.values()) // target.wave_size
    most = min(max(4, 1 << (max(sums // 64, 1).bit_length() - 1)), 16 if sums > 1024 else 8)
    return [most >> bit for bit in range(most.bit_length())]
