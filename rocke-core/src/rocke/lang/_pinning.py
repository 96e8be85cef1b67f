"""Keeps matrix instructions out of the branches that only some of a wave's lanes take.

Before version 23, LLVM takes some of them for ordinary arithmetic once they are selected. If only
such a branch needs a product, it sinks there, and reads operands that the other lanes never made.
The target's op `pin` is a use outside the branch, which holds it back. Only a product that could
sink gets one, and for a loop's sums it follows the loop, so main loops stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from attrs import evolve

from rocke.ir import KernelDef, Op, Region, SSAValue, Type, Vector, i32
from rocke.ir._dataflow import Dataflow
from rocke.lang._tracer import Tracer

_Controls = tuple[SSAValue, ...]
"""The conditions of the branches round an op, from the outermost on."""


def pin_products(kernel: KernelDef, traced: Tracer) -> KernelDef:
    """The kernel with a `pin` after each product that a divergent branch could draw in."""
    atoms = *traced.target.mma_atoms, *traced.target.scaled_mma_atoms
    if not (sinking := {atom.op for atom in atoms if atom.may_sink}):
        return kernel
    uses = _Uses(sinking)
    uses.scan(kernel.ops, ())
    if not uses.guarded:
        return kernel
    values = Dataflow(kernel, traced.ops, frozenset())
    pinned = {product for product, condition in uses.guarded if not values.is_uniform(condition)}
    return evolve(kernel, ops=tuple(_with_pins(kernel.ops, pinned))) if pinned else kernel


class _Uses:
    """Follows each value back to its nearest products, or to the loops and branches that gave them.

    Attributes:
        guarded: Each such product, with the condition of a branch that uses it from within.
    """

    def __init__(self, sinking: Set[str]) -> None:
        self._sinking, self._types = sinking, set[Type]()
        self._products: dict[SSAValue, frozenset[SSAValue]] = {}
        self._depths: dict[SSAValue, int] = {}
        self.guarded: set[tuple[SSAValue, SSAValue]] = set()

    def scan(self, block: Sequence[Op], controls: _Controls) -> None:
        for op in block:
            for region in op.regions:
                self.scan(region.ops, controls + op.controls * (op.name == "if"))
            given = (*op.operands, *(x for region in op.regions for x in region.yielded))
            products = frozenset[SSAValue]().union(*(self._products.get(x, ()) for x in given))
            for product in products if controls else ():
                self.guarded.update((product, x) for x in controls[self._depths[product] :])
            for result in op.results:
                if op.name in self._sinking or (
                    products and op.regions and result.type in self._types
                ):
                    self._types.add(result.type)
                    self._products[result] = frozenset([result])
                    self._depths[result] = len(controls)
                elif products:
                    self._products[result] = products


def _with_pins(block: Sequence[Op], pinned: Set[SSAValue]) -> Iterator[Op]:
    for op in block:
        regions = tuple(Region(x.arguments, tuple(_with_pins(x.ops, pinned))) for x in op.regions)
        yield evolve(op, regions=regions) if regions else op
        for product in (result for result in op.results if result in pinned):
            assert isinstance(product.type, Vector)
            word = first = SSAValue(product.type.element)
            yield Op("extract", (product,), (first,), {"index": 0}, location=op.location)
            if first.type != i32:
                yield Op("bitcast", (first,), (word := SSAValue(i32),), location=op.location)
            yield Op("pin", (word,), location=op.location)
