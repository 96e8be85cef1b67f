"""Times a case beside its family's peers, on a GPU.

The result is checked first. The sides then take turns, because a card's clock sags under load,
and before each call the cache is overwritten, which also lets the host run ahead of the device.
"""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from attrs import frozen

from rocke._devices import get_target, matching_gpu
from rocke._dispatch import dispatch, family_of
from rocke._errors import ArgumentError, LaunchError
from rocke.expr import evaluate
from rocke.plugin import Array, Case
from rocke.testing._cases import _compare

OURS = "rocKE"

_WARM_UP = 3
_FLUSH_BYTES = 2**28


@frozen(kw_only=True)
class Timing:
    """`seconds` are medians, by side."""

    name: str
    device: str
    kernel_id: str
    flops: int
    seconds: Mapping[str, float]

    @property
    def ratios(self) -> dict[str, float]:
        """Our speed as a share of each peer's."""
        return {side: t / self.seconds[OURS] for side, t in self.seconds.items() if side != OURS}


def measure(case: Case, rounds: int) -> Timing:
    target, conformance = get_target(case.request.arch), family_of(case.request).conformance
    if not (device := matching_gpu(target)):
        raise LaunchError(
            f"there is no {target.name} GPU here, and emulated times say nothing of one"
        )
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise LaunchError("the peers and the inputs come from torch; install it") from None

    choice = dispatch(case.request, candidate=case.candidate, spec=case.spec)
    plan, on_host = choice.compile(), conformance.inputs(case.request, np.random.default_rng(0))
    with torch.cuda.device(device.ordinal):
        inputs = {
            k: _upload(torch, v) if isinstance(v, np.ndarray) else v for k, v in on_host.items()
        }
        returned = plan(**inputs)
        results = returned if isinstance(returned, tuple) else (returned,)
        for result, expected in zip(
            results, conformance.expect(case.request, on_host), strict=True
        ):
            if (worst := _compare(result.double().cpu().numpy(), expected)[1]) > 1:
                raise LaunchError(f"{choice.kernel_id} is wrong: {worst:.3g} times the tolerance")
        peers = conformance.peers(torch, inputs) if conformance.peers else {}
        seconds = interleaved(torch, {OURS: lambda: plan(**inputs), **peers}, rounds)
    flops = evaluate(conformance.flops, case.request.facts())
    return Timing(
        name=case.name, device=device.name, kernel_id=choice.kernel_id, flops=flops, seconds=seconds
    )


def interleaved(
    torch: Any, sides: Mapping[str, Callable[[], Any]], rounds: int
) -> dict[str, float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[str, list[Any]] = {side: [] for side in sides}
    for turn in range(_WARM_UP + rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            sides[side]()
            end.record()
            events[side].append((start, end))
    torch.cuda.synchronize()
    return {
        side: statistics.median(start.elapsed_time(end) for start, end in pairs[_WARM_UP:]) / 1000
        for side, pairs in events.items()
    }


def _upload(torch: Any, array: Array) -> Any:
    if min(array.strides, default=0) < 0:
        raise ArgumentError("torch has no negative strides, so this request cannot be timed")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    tensor = torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype, device="cuda")
    distinct = tuple(slice(None if stride else 1) for stride in bits.stride())
    tensor[distinct] = bits[distinct]
    return tensor.view(getattr(torch, array.dtype.name))
