"""The frame of a kernel that has one thread for each element of some sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from rocke.ir import KernelDef, i32, i64
from rocke.lang import (
    KernelBuilder,
    Value,
    block_id,
    ceil_div,
    divmod_unsigned,
    loop,
    maximum,
    thread_id,
    uniform,
    when,
)
from rocke.target import Target
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._sequence import Sequence
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import THREADS


def build_each(
    name: str, spec: AttentionSpec, target: Target, over: tuple[str, ...], body: Callable[..., None]
) -> KernelDef:
    with KernelBuilder(name, threads=THREADS, target=target) as builder:
        each_element(Parameters(builder, spec), over, body)
    return builder.kernel


def each_element(parameters: Parameters, over: tuple[str, ...], body: Callable[..., None]) -> None:
    """`body` takes the parameters, and an index below each of the facts `over`.

    The first is the batch. A workgroup serves one sequence, so its threads agree on the lengths,
    and do not race where the indices of two sequences name the same rows.
    """
    sizes = [parameters.fact(fact).to(i64) for fact in over[1:]]
    count = functools.reduce(operator.mul, sizes)
    batch, part = divmod_unsigned(block_id(), maximum(ceil_div(count, THREADS), 1).to(i32))
    element = part.to(i64) * THREADS + thread_id().to(i64)

    def run() -> None:
        rest, indices = element, []
        for size in sizes[:0:-1]:
            rest, index = divmod_unsigned(rest, size)
            indices.append(index)
        body(parameters, uniform(batch), *(index.to(i32) for index in (rest, *reversed(indices))))

    # Workgroups past the batch may have other work.
    when((element < count) & (batch < parameters.fact(over[0])), run)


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
