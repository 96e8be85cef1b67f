"""Dead-code elimination, through loops and branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from rocke.ir._nodes import LOOPS, KernelDef, Op, Region, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import CORE_OPS

_Node = Op | SSAValue


def eliminate_dead_code(kernel: KernelDef, ops: Mapping[str, OpDef] = CORE_OPS) -> KernelDef:
    """Drop every op and loop-carried value that no `write` op depends on."""
    needs: defaultdict[_Node, list[_Node]] = defaultdict(list)
    pending: list[_Node] = []

    def scan(block: Iterable[Op], parent: Op | None) -> None:
        for op in block:
            if op.name == "yield":
                continue
            needs[op] += op.controls if op.regions else op.operands
            if parent:
                needs[op].append(parent)
            for index, result in enumerate(op.results):
                needs[result] += [op, *(region.yielded[index] for region in op.regions)]
            if op.name in LOOPS:
                for first, carried, result in zip(op.initial, op.carried, op.results, strict=True):
                    needs[result].append(first)
                    needs[carried].append(result)
            for region in op.regions:
                scan(region.ops, op)
            if not op.regions and ops[op.name].effect == "write":
                pending.append(op)

    scan(kernel.ops, None)
    live: set[_Node] = set()
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += needs[node]
    return evolve(kernel, ops=_sweep(kernel.ops, live))


def _sweep(block: Iterable[Op], live: set[_Node]) -> tuple[Op, ...]:
    return tuple(_sweep_control(op, live) if op.regions else op for op in block if op in live)


def _sweep_control(op: Op, live: set[_Node]) -> Op:
    def kept(values: Sequence[SSAValue]) -> tuple[SSAValue, ...]:
        """The last of `values` each go with one of the results."""
        fixed = len(values) - len(op.results)
        carried = zip(values[fixed:], op.results, strict=True)
        return (*values[:fixed], *(value for value, result in carried if result in live))

    is_loop = op.name in LOOPS
    regions = tuple(
        Region(
            kept(region.arguments) if is_loop else (),
            (*_sweep(region.ops, live), evolve(region.ops[-1], operands=kept(region.yielded))),
        )
        for region in op.regions
    )
    operands = kept(op.operands) if is_loop else op.operands
    return evolve(op, operands=operands, results=kept(op.results), regions=regions)
