"""Parts one traced kernel body into the producer's code and the consumers'.

The body is traced once. What only the producer does is set aside in it, under `in_producer`. The
consumers get all the rest. The producer gets what was set aside, with a copy of just those loops,
branches and values that it depends on.

Both keep their positions in *variables*, so that no loop of the kernel's has to carry them. Here
they become the state of the loops and branches that change them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from attrs import evolve

from rocke._errors import IRError
from rocke.ir import Op, Region, SSAValue, Token, i32, shared_ptr
from rocke.ir._nodes import LOOPS, walk
from rocke.lang import Value
from rocke.lang._tracer import here, tracer

_PRODUCER, _READ, _WRITE = "in_producer", "read_variable", "write_variable"


@contextlib.contextmanager
def in_producer() -> Iterator[None]:
    """Sets aside what is traced in this block."""
    with tracer().region() as ops:
        yield
    tracer().blocks[-1].append(Op(_PRODUCER, regions=(Region((), tuple(ops)),), location=here()))


def read_variable(name: str) -> Value:
    """An i32 of which each role has its own. It starts at 0."""
    tracer().blocks[-1].append(Op(_READ, (), (value := SSAValue(i32),), {"name": name}))
    return Value(value)


def write_variable(name: str, value: Value) -> None:
    tracer().blocks[-1].append(Op(_WRITE, (value.ssa,), (), {"name": name}))


def partition(ops: Sequence[Op], zero: Value) -> tuple[list[Op], list[Op]]:
    """The producer's ops and the consumers'."""
    variables = dict.fromkeys(_written(ops), zero.ssa)
    producer = _Rewriter(is_producer=True).block(_Slice(ops).block(ops), dict(variables))
    return producer, _Rewriter(is_producer=False).block(ops, variables)


def _written(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(str(op.attributes["name"]) for op in walk(ops) if op.name == _WRITE))


class _Slice:
    """Finds the ops, and the items of loops' and branches' states, that the producer depends on."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._makers: dict[SSAValue, tuple[Op, int | None]] = {}
        self._parents: dict[Op, Op | None] = {}
        self._ops: set[Op] = set()
        self._items: set[tuple[Op, int]] = set()
        self._wanted: list[SSAValue] = []
        self._survey(ops, None)
        while self._wanted:
            if maker := self._makers.pop(self._wanted.pop(), None):
                self._need(*maker)

    def _survey(self, ops: Sequence[Op], parent: Op | None) -> None:
        for op in ops:
            self._parents[op] = parent
            if op.name == _PRODUCER:
                self._wanted += (value for inner in walk([op]) for value in inner.operands)
                self._need(op)
                continue
            for values in (op.results, op.carried) if op.name in LOOPS else (op.results,):
                self._makers |= {value: (op, item) for item, value in enumerate(values)}
            for region in op.regions:
                self._survey(region.ops, op)

    def _need(self, op: Op, item: int | None = None) -> None:
        if op.regions and item is not None:
            self._items.add((op, item))
            self._wanted += (region.yielded[item] for region in op.regions)
            self._wanted += op.initial[item : item + 1] if op.name in LOOPS else ()
        if op in self._ops:
            return
        self._ops.add(op)
        self._wanted += op.controls if op.regions else op.operands
        if not op.regions and _is_for_consumers(op):
            raise IRError(
                f"{op.location}: the steps or the views of a TMA load depend on this, which only "
                "the waves that do the math can compute; give that load another route"
            )
        if parent := self._parents[op]:
            self._need(parent)

    def block(self, ops: Sequence[Op], *last: Op) -> list[Op]:
        """The needed ops. Each comes as late as it can, so that no TMA load waits in vain."""
        kept = [*(self._cut(op) for op in ops if op in self._ops), *last]
        due: dict[SSAValue, int] = {}
        ranks = {}
        for index, op in reversed(list(enumerate(kept))):
            inner = list(walk([op]))
            is_fixed = op in last or any(each.name == _PRODUCER for each in inner)
            ranks[op] = index if is_fixed else min(due.get(x, len(kept) - 1) for x in op.results)
            for value in (value for each in inner for value in each.operands):
                due[value] = min(due.get(value, ranks[op]), ranks[op])
        return sorted(kept, key=ranks.__getitem__)

    def _cut(self, op: Op) -> Op:
        if not op.regions or op.name == _PRODUCER:
            return op

        def needed(values: tuple[SSAValue, ...], has_state: bool = True) -> tuple[SSAValue, ...]:
            first = len(values) - len(op.results) if has_state else len(values)
            state = (x for item, x in enumerate(values[first:]) if (op, item) in self._items)
            return (*values[:first], *state)

        is_loop, regions = op.name in LOOPS, []
        for region in op.regions:
            ops = self.block(region.ops, evolve(region.ops[-1], operands=needed(region.yielded)))
            regions.append(Region(needed(region.arguments, is_loop), tuple(ops)))
        operands, results = needed(op.operands, is_loop), needed(op.results)
        return evolve(op, operands=operands, results=results, regions=tuple(regions))


def _is_for_consumers(op: Op) -> bool:
    types = [value.type for value in (*op.operands, *op.results)]
    is_shared = any(type == shared_ptr or isinstance(type, Token) for type in types)
    return is_shared or op.name.startswith("atomic")


class _Rewriter:
    """Makes one role's code. The producer's is a copy, so its values are new."""

    def __init__(self, *, is_producer: bool) -> None:
        self._is_producer = is_producer
        self._new: dict[SSAValue, SSAValue] = {}

    def block(self, ops: Sequence[Op], variables: dict[str, SSAValue]) -> list[Op]:
        """The ops anew. `variables` goes from their values before the block to those after it."""
        rewritten: list[Op] = []
        for op in ops:
            operands = tuple(self._new.get(value, value) for value in op.operands)
            if op.name == _PRODUCER:
                rewritten += self.block(op.regions[0].ops, variables) if self._is_producer else ()
            elif op.name == _READ:
                self._new[op.results[0]] = variables[str(op.attributes["name"])]
            elif op.name == _WRITE:
                variables[str(op.attributes["name"])] = operands[0]
            elif op.regions:
                rewritten.append(self._nested(op, operands, variables))
            elif (results := self._define(op.results)) == op.results and operands == op.operands:
                rewritten.append(op)  # The tracer knows a note by its identity.
            else:
                rewritten.append(evolve(op, operands=operands, results=results))
        return rewritten

    def _nested(self, op: Op, operands: tuple[SSAValue, ...], variables: dict[str, SSAValue]) -> Op:
        changed = _written([op])
        carried = {name: SSAValue(i32) for name in changed if op.name in LOOPS}
        operands, regions = (*operands, *map(variables.__getitem__, carried)), []
        for region in op.regions:
            arguments, own = (
                (*self._define(region.arguments), *carried.values()),
                variables | carried,
            )
            *ops, last = self.block(region.ops, own)
            last = evolve(last, operands=(*last.operands, *map(own.__getitem__, changed)))
            regions.append(Region(arguments, (*ops, last)))
        variables.update({name: SSAValue(i32) for name in changed})
        results = (*self._define(op.results), *map(variables.__getitem__, changed))
        return evolve(op, operands=operands, results=results, regions=tuple(regions))

    def _define(self, values: tuple[SSAValue, ...]) -> tuple[SSAValue, ...]:
        if not self._is_producer:
            return values
        self._new |= {value: SSAValue(value.type) for value in values}
        return tuple(map(self._new.__getitem__, values))
