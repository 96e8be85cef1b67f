"""A kernel as plain data: values, ops, regions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from attrs import Factory, field, frozen

from rocke.ir._types import Type, unsigned

Attribute = int | str | tuple[int, ...]

MAX_DEPTH = 64
"""How deeply loops and branches may nest."""

LOOPS = ("for", "while")
"""The ops that repeat a region. A `while` goes on if the first item of its state is true."""


class Location(NamedTuple):
    """The line of the kernel's source that made an op."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@frozen(eq=False)
class SSAValue:
    """A value, defined once. It has no name: printing and lowering number values in order."""

    type: Type


@frozen(eq=False)
class Op:
    """One operation. What its name means is declared by an `OpDef`."""

    name: str
    operands: tuple[SSAValue, ...] = ()
    results: tuple[SSAValue, ...] = ()
    attributes: Mapping[str, Attribute] = Factory(dict)
    regions: tuple[Region, ...] = ()
    location: Location | None = None

    def integer(self, attribute: str) -> int:
        """An attribute that the op declares to be an integer."""
        value = self.attributes[attribute]
        assert isinstance(value, int)
        return value

    @property
    def controls(self) -> tuple[SSAValue, ...]:
        """The values that decide whether, and how often, a loop's or a branch's regions run."""
        return self.results[:1] if self.name == "while" else self.operands[:3]

    @property
    def initial(self) -> tuple[SSAValue, ...]:
        """A loop's state before its first iteration."""
        return self.operands[len(self.operands) - len(self.results) :]

    @property
    def carried(self) -> tuple[SSAValue, ...]:
        """A loop's state as its body receives it."""
        arguments = self.regions[0].arguments
        return arguments[len(arguments) - len(self.results) :]


@frozen(eq=False)
class Region:
    """The body of a loop, or an arm of a branch. Its last op is a `yield`."""

    arguments: tuple[SSAValue, ...]
    ops: tuple[Op, ...]

    @property
    def yielded(self) -> tuple[SSAValue, ...]:
        return self.ops[-1].operands


class Parameter(NamedTuple):
    """A kernel's argument."""

    name: str
    value: SSAValue


@frozen(eq=False)
class KernelDef:
    """A kernel: what each of a workgroup's `threads` threads does.

    `unsigned` names the integer parameters that a launch passes as unsigned. The text omits it.
    `history` names the earlier forms that its builder noted, each a kernel or anything whose `str`
    shows it. It is only for reading, and is no part of the kernel's text.
    """

    name: str
    threads: int
    parameters: tuple[Parameter, ...]
    ops: tuple[Op, ...]
    unsigned: frozenset[str] = frozenset()
    history: tuple[tuple[str, object], ...] = field(default=(), repr=False, kw_only=True)

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those nested in it."""
        return walk(self.ops)

    @property
    def launch_parameters(self) -> tuple[tuple[str, Type], ...]:
        """Each parameter's name, and the type that a launch passes."""
        return tuple(
            (name, unsigned(value.type) if name in self.unsigned else value.type)
            for name, value in self.parameters
        )

    @property
    def cluster(self) -> int:
        """The workgroups in each of its clusters."""
        return next((op.integer("workgroups") for op in self.ops if op.name == "cluster"), 1)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a workgroup needs."""
        total = 0
        for op in self.walk():
            if op.name == "shared_alloc":
                total += -total % op.integer("align") + op.integer("bytes")
        return total


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for region in op.regions:
            yield from walk(region.ops)
