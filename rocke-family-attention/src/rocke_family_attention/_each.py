"""The frame of a kernel that has one thread for each element of some sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from rocke.ir import KernelDef, i32, i64
from rocke.lang import KernelBuilder, Value, block_id, divmod_unsigned, loop, thread_id, when
from rocke.target import Target
from rocke_family_attention._parameters import Parameters
from rocke_family_attention._sequence import Sequence
from rocke_family_attention._spec import AttentionSpec

THREADS = 256


def build_each(
    name: str, spec: AttentionSpec, target: Target, over: tuple[str, ...], body: Callable[..., None]
) -> KernelDef:
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        each_element(Parameters(builder, spec), over, body)
    return builder.kernel


def each_element(parameters: Parameters, over: tuple[str, ...], body: Callable[..., None]) -> None:
    """`body` takes the parameters, and an index below each of the facts `over`."""
    sizes = [parameters.fact(fact).to(i64) for fact in over]
    element = block_id().to(i64) * THREADS + thread_id().to(i64)

    def run() -> None:
        rest, indices = element, []
        for size in sizes[:0:-1]:
            rest, index = divmod_unsigned(rest, size)
            indices.append(index)
        body(parameters, *(index.to(i32) for index in (rest, *reversed(indices))))

    when(element < functools.reduce(operator.mul, sizes), run)


def each_position(
    sequence: Sequence, side: str, first: Value, body: Callable[[Value], object]
) -> None:
    """Runs `body` for the queries (`q`) or the keys (`k`) of a thread whose index is `first`."""
    parameters = sequence.parameters

    def run(position: Value, _: None) -> None:
        body(position)

    count = sequence.queries if side == "q" else sequence.keys
    if f"cu_seqlens_{side}" in parameters:
        loop(count, run, None, start=first, step=parameters.fact(f"seqlen_{side}"))
    else:
        body(first)
