"""The frame of a kernel that has one thread for each element of some sizes."""

from __future__ import annotations

from collections.abc import Callable

from rocke.ir import KernelDef, i32, i64
from rocke.lang import KernelBuilder, block_id, divmod_unsigned, thread_id, when
from rocke.target import Target
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._spec import AttentionSpec

THREADS = 256


def build_each(
    name: str, spec: AttentionSpec, target: Target, over: tuple[str, ...], body: Callable[..., None]
) -> KernelDef:
    """`body` takes the parameters, and an index below each of the facts `over`."""
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        parameters, indices = Parameters(builder, spec), []
        rest = block_id().to(i64) * THREADS + thread_id().to(i64)
        for fact in reversed(over):
            rest, index = divmod_unsigned(rest, parameters.fact(fact).to(i64))
            indices.append(index.to(i32))
        when(rest == 0, lambda: body(parameters, *reversed(indices)))
    return builder.kernel
