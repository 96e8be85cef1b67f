"""Refuses the register operands of asynchronous products that an assembler may overwrite."""

from __future__ import annotations

from rocke._errors import IRError
from rocke.ir import KernelDef
from rocke.ir._dataflow import Dataflow
from rocke.ir._nodes import walk
from rocke.target import Target


def require_fresh_operands(kernel: KernelDef, target: Target) -> None:
    """Such an operand must be made in each iteration of the loop round its product."""
    names = {atom.op_from_registers for atom in target.shared_mma_atoms}
    if not (products := [op for op in walk(kernel.ops) if op.name in names] if names else []):
        return
    values = Dataflow(kernel, target.op_table, frozenset())
    for op in products:
        operand, result = (values.depth([values.sum_of(x[0])]) for x in (op.operands, op.results))
        if operand < result:
            raise IRError(
                f"{op.location}: a loop keeps this product's operand in registers, where some of "
                f"{target.name}'s assemblers overwrite it; leave it in shared memory"
            )
