"""The kernels on the matrix units: when they load, wait and compute. No count or barrier is here.

    wait | scores, dP | P | dS | dq, or dk and dv | release

Where products are asynchronous, P is computed while dP is multiplied. Starting products is marked
as matrix work, which ping-pong goes by. Tiles go by their features, as in `BackwardTraits`.
"""

from __future__ import annotations

import contextlib
import functools

from attrs import frozen

from rocke.ir import KernelDef
from rocke.lang import KernelBuilder, Value, afresh, schedule_fence, schedule_interleaved
from rocke.tile import Pipe, Source, Streams
from rocke_family_attention._kernels._backward._math import Gradients, Math, Normaliser
from rocke_family_attention._kernels._backward._work_tile import WorkTile, each_work_tile
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._tiles import Operand, as_operand
from rocke_family_attention._spec._backward_traits import BackwardTraits


def build_tiled(name: str, traits: BackwardTraits) -> KernelDef:
    def each(pipe: Pipe) -> None:
        each_work_tile(traits, parameters, functools.partial(_differentiate, traits, pipe))

    with KernelBuilder(name, threads=traits.pipeline.threads, target=traits.target) as builder:
        parameters = Parameters(builder, traits.spec.forward)
        traits.pipeline.run(each)
    return builder.kernel


def _afresh_if(condition: bool) -> contextlib.AbstractContextManager[None]:
    return afresh() if condition else contextlib.nullcontext()


def _differentiate(traits: BackwardTraits, pipe: Pipe, work: WorkTile) -> None:
    spec, is_for_dq = traits.spec, traits.outer == "q"
    # An address that this shared with the loop would stay in a register while it renormalises.
    with _afresh_if(is_crowded := is_for_dq and not spec.producer):
        math = Math(traits, work)
        if is_crowded and spec.held == "lds":
            schedule_fence()  # or out, dout and the held tiles are all in registers at once
        held = pipe.hold({name: work.source(name) for name in traits.held.values()})
        tiles = dict(zip(traits.held, held.wait().values(), strict=True))
        sources = {x: Source(functools.partial(work.source, x)) for x in traits.streamed.values()}
        twice = math.is_renormalised if is_for_dq else None
        streams = pipe.open(sources, steps=work.steps, twice=twice)

    mainloop = _Mainloop(traits, math, pipe, streams, tiles)
    if is_for_dq:
        mainloop.renormalise()
    masked, unmasked = (functools.partial(mainloop.step, masked=x) for x in (True, False))
    gradients = streams.loop(
        masked, math.zeros(), stop=math.masked_steps if spec.mask_free else None
    )
    if spec.mask_free:
        gradients = streams.loop(unmasked, gradients)
    streams.close()
    held.release()

    # With fresh addresses here, ptxas makes a persistent kernel's loop 4% slower.
    with _afresh_if(not (spec.producer and traits.is_persistent)):
        for name, tile in math.finish(gradients).items():
            pipe.store(work.destination(name), tile, name)


@frozen(eq=False)
class _Mainloop:
    _traits: BackwardTraits
    _math: Math
    _pipe: Pipe
    _streams: Streams
    _held: dict[str, Operand]

    def renormalise(self) -> None:
        """A loop over the scores alone, which finds each `row_max`. Mostly it has no steps."""

        def step(index: Value, found: Normaliser) -> Normaliser:
            keys = self._next()["d"]
            products = self._traits.score_mmas["d"].start(self._held["d"], keys).result()
            self._streams.release()
            schedule_fence()  # or the mask's tests all come first, and crowd the scalar registers
            return self._math.renormalise(index, found, products)

        with contextlib.ExitStack() as addresses:
            addresses.enter_context(afresh())
            found = self._streams.first_pass(step, self._math.empty_normaliser())
            # A producer's consumers have the registers to keep the prologue's addresses.
            if self._traits.spec.producer:
                addresses.close()
            self._math.settle(found, self._pipe)

    def step(self, index: Value, accumulators: Gradients, *, masked: bool) -> Gradients:
        traits, math = self._traits, self._math
        weigh = math.weigher(index, masked=masked)  # Its loads are due before the prefetches.
        tiles = self._next()
        with self._pipe.matrix_work():
            schedule_fence()
            score_products = {
                x: mma.start(self._held[x], tiles[x], paced=True)
                for x, mma in traits.score_mmas.items()
            }

        weights, operands = weigh(score_products["d"].result(), tiles), {}
        if "dv" in traits.result_mmas:
            operands["dv"] = as_operand(math.kept(weights), traits.result_mmas["dv"], traits.dtype)
        if "d" in traits.result_mmas:
            schedule_interleaved(0, exponentials=0)
            dp = score_products["dv"].result()
            if "dv" not in traits.result_mmas:
                del tiles["dv"]
                self._release("dv")
            ds = math.ds(weights, dp, tiles, masked=masked)
            operands["d"] = as_operand(ds, traits.result_mmas["d"], traits.dtype)

        with self._pipe.matrix_work():
            schedule_fence()
            products = {
                x: traits.result_mmas[x].start(tile, tiles[x], accumulators[x], paced=True)
                for x, tile in operands.items()
            }
        for x in [x for x in tiles if x not in products]:
            self._release(x)
        gradients = {}
        for x, product in products.items():
            gradients[x] = product.result()
            self._release(x)
        return gradients

    def _next(self) -> dict[str, Operand]:
        return dict(zip(self._traits.streamed, self._streams.next().values(), strict=True))

    def _release(self, features: str) -> None:
        self._streams.release(self._traits.streamed[features])
