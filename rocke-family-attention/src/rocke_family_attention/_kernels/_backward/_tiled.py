"""The kernels on the matrix units: which waves do what, and when. No count or barrier is here.

    wait | scores, dP | P | dS | dq, or dk and dv | release

Where products are asynchronous, P is computed while dP is multiplied. In ping-pong, a
warpgroup holds the turn while it starts products, and never during its other work.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from rocke.ir import KernelDef
from rocke.lang import KernelBuilder, Value, afresh, loop, schedule_fence, schedule_interleaved
from rocke.tile import Channel, Slot, Turns, shared_memory, store_tile
from rocke_family_attention._kernels._backward._loaders import (
    Loader,
    TmaLoader,
    UniformLoader,
    produce_tiles,
)
from rocke_family_attention._kernels._backward._math import Gradients, Math, Normaliser, Weigher
from rocke_family_attention._kernels._backward._work_tile import WorkTile, each_work_tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._tiles import as_operand, store_result
from rocke_family_attention._spec._backward_traits import BackwardTraits

_Loader = TypeVar("_Loader", bound=Loader[Any])
_Pipelines = dict[str, Any]
_State = tuple[Gradients, _Pipelines]


def build_tiled(name: str, traits: BackwardTraits) -> KernelDef:
    with KernelBuilder(name, threads=traits.threads, target=traits.target) as builder:
        parameters = Parameters(builder, traits.spec.forward)
        (_warp_specialised if traits.spec.producer else _uniform)(traits, parameters)
    return builder.kernel


def _afresh_if(condition: bool) -> contextlib.AbstractContextManager[None]:
    return afresh() if condition else contextlib.nullcontext()


def _uniform(traits: BackwardTraits, parameters: Parameters) -> None:
    def differentiate(work: WorkTile, memory: Slot) -> Slot:
        # An address that this shared with the loop would stay in a register while it renormalises.
        with _afresh_if(traits.outer == "q"):
            math = Math(traits, work)
            if traits.outer == "q" and traits.spec.held == "lds":
                schedule_fence()  # or out, dout and the held tiles are all in registers at once
            loader = UniformLoader(traits, work, memory, math.extra_steps)
        gradients, loader = _mainloop(traits, work, math, loader, Turns(1))
        memory = loader.close()
        with afresh():
            for name, tile in math.finish(gradients).items():
                memory = store_result(work.destination(name), tile, memory)
        return memory

    each_work_tile(traits, parameters, differentiate, shared_memory(traits.lds_bytes))


def _warp_specialised(traits: BackwardTraits, parameters: Parameters) -> None:
    memory = {name: tma_store.allocate() for name, tma_store in traits.tma_stores.items()}

    def produce(pipelines: Sequence[Channel]) -> None:
        each_work_tile(traits, parameters, functools.partial(produce_tiles, traits), pipelines)

    def consume(pipelines: Sequence[Channel], _: Slot) -> None:
        turns = Turns(traits.warpgroups if traits.spec.pingpong else 1)

        def differentiate(work: WorkTile, pipelines: Sequence[Channel]) -> Sequence[Channel]:
            math, loader = Math(traits, work), TmaLoader(traits, work, pipelines)
            gradients, loader = _mainloop(traits, work, math, loader, turns)
            pipelines = loader.close()
            # With fresh addresses here, ptxas makes a persistent kernel's loop 4% slower.
            with _afresh_if(not traits.is_persistent):
                for name, tile in math.finish(gradients).items():
                    if name in memory:
                        traits.tma_stores[name].store(memory[name], work.mapped(name), tile)
                    else:
                        store_tile(work.destination(name), tile)
            return pipelines

        each_work_tile(traits, parameters, differentiate, pipelines)
        for tma_store in traits.tma_stores.values():
            tma_store.close()

    traits.roles.run(produce, consume)


def _mainloop(
    traits: BackwardTraits, work: WorkTile, math: Math, loader: _Loader, turns: Turns
) -> tuple[Gradients, _Loader]:
    def step(index: Value, state: _State, *, masked: bool) -> _State:
        own, weigh = loader.resumed(state[1]), math.weigher(index, masked=masked)
        return _step(traits, math, own, turns, weigh, state[0], masked), own.state

    pipelines = _renormalise(traits, math, loader) if traits.outer == "q" else loader.state
    state, middle = (math.zeros(), pipelines), math.masked_steps
    if traits.spec.mask_free:
        state = loop(middle, functools.partial(step, masked=True), state)
        state = loop(work.steps, functools.partial(step, masked=False), state, start=middle)
    else:
        state = loop(work.steps, functools.partial(step, masked=True), state)
    return state[0], loader.resumed(state[1])


def _renormalise(traits: BackwardTraits, math: Math, loader: Loader[Any]) -> _Pipelines:
    """A loop over the scores alone, which finds each `row_max`. Mostly it has no steps."""

    def step(index: Value, state: tuple[Normaliser, _Pipelines]) -> tuple[Normaliser, _Pipelines]:
        own = loader.resumed(state[1])
        tiles = own.wait()
        products = traits.score_mmas["d"].start(own.held["d"], tiles["d"]).result()
        for x, tile in tiles.items():
            own.release(x, tile)
        schedule_fence()  # or the mask's tests are all made first, and crowd the scalar registers
        return math.renormalise(index, state[0], products), own.state

    assert math.extra_steps is not None
    with contextlib.ExitStack() as addresses:
        addresses.enter_context(afresh())
        found, pipelines = loop(math.extra_steps, step, (math.empty_normaliser(), loader.state))
        if traits.spec.producer:  # Its consumers have the registers to keep the prologue's.
            addresses.close()
        math.settle(found)
    loader.is_renormalising = False
    return pipelines


def _step(
    traits: BackwardTraits,
    math: Math,
    loader: Loader[Any],
    turns: Turns,
    weigh: Weigher,
    accumulators: Gradients,
    masked: bool,
) -> Gradients:
    tiles = loader.wait()
    turns.wait()
    schedule_fence()
    score_products = {
        x: mma.start(loader.held[x], tiles[x], paced=True) for x, mma in traits.score_mmas.items()
    }
    turns.give()

    weights, operands = weigh(score_products["d"].result(), tiles), {}
    if "dv" in traits.result_mmas:
        operands["dv"] = as_operand(math.kept(weights), traits.result_mmas["dv"], traits.dtype)
    if "d" in traits.result_mmas:
        schedule_interleaved(0, exponentials=0)
        dp = score_products["dv"].result()
        if "dv" not in traits.result_mmas:
            loader.release("dv", tiles.pop("dv"))
        ds = math.ds(weights, dp, tiles, masked=masked)
        operands["d"] = as_operand(ds, traits.result_mmas["d"], traits.dtype)

    turns.wait()
    schedule_fence()
    products = {
        x: traits.result_mmas[x].start(tile, tiles[x], accumulators[x], paced=True)
        for x, tile in operands.items()
    }
    turns.give()
    for x in [x for x in tiles if x not in products]:
        loader.release(x, tiles[x])
    gradients = {}
    for x, product in products.items():
        gradients[x] = product.result()
        loader.release(x, tiles[x])
    return gradients
