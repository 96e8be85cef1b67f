"""An op with its lowering, and a pass that uses it.

A kernel whose name ends in `_streaming` writes global memory with nontemporal stores, which do not
push other data out of the cache. The op's template travels in the target pack, so the C++ engine
lowers it too.
"""

from __future__ import annotations

from attrs import evolve

from rocke.ir import KernelDef, Op, OpDef
from rocke.plugin import Pass, hookimpl
from rocke.target import Target

ROCKE_API = 1

STORE = OpDef(
    "streaming.store",
    operands={"address": "ptr<global>", "value": "T"},
    where={"T": "number"},
    attributes={"align": "int"},
    rules=("align",),
    effect="write",
    llvm="store ${value.type} $value, ${address.type} $address, align $align, "
    "!nontemporal !{i32 1}",
)


def _rewritten(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    return tuple(
        evolve(
            op,
            name=STORE.name if op.name == "global_store" else op.name,
            regions=tuple(evolve(region, ops=_rewritten(region.ops)) for region in op.regions),
        )
        for op in ops
    )


def stream_stores(kernel: KernelDef, target: Target) -> KernelDef:
    is_wanted = kernel.name.endswith("_streaming")
    return evolve(kernel, ops=_rewritten(kernel.ops)) if is_wanted else kernel


@hookimpl
def rocke_ops() -> list[OpDef]:
    return [STORE]


@hookimpl
def rocke_passes() -> list[Pass]:
    return [Pass(name="streaming", run=stream_stores)]
