"""Times a case beside its family's peers, on a GPU.

The result is checked first. The sides then take turns, because a card's clock sags under load,
and before each call the cache is overwritten, which also lets the host run ahead of the device.
A side may be replayed from a graph, so that the gaps between its kernels are not the host's.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from rocke import ArgumentError, LaunchError, dispatch, get_target
from rocke.expr import evaluate
from rocke.plugin import Array, Case, Expected
from rocke.tuning import family_of, matching_gpu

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


def preload_torch() -> None:
    """Call it before looking for a GPU: torch sees none if another copy of its driver has started.

    Without a GPU nothing needs torch, so only `import_torch` complains of it.
    """
    with contextlib.suppress(ImportError, OSError):
        importlib.import_module("torch")


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise LaunchError("timing takes its tensors and its peers from torch; install it") from None


class Testbed:
    """One problem on the current GPU: its inputs, and the reference that results must match."""

    def __init__(
        self, torch: Any, on_host: Mapping[str, Any], expected: Sequence[Expected]
    ) -> None:
        self._torch = torch
        self.inputs = {
            k: _upload(torch, v) if isinstance(v, np.ndarray) else v for k, v in on_host.items()
        }
        arrays = (k for k, v in on_host.items() if isinstance(v, np.ndarray))
        self._pristine = [(bits := _bits(torch, self.inputs[k]), bits.clone()) for k in arrays]
        self._expected = [
            [_upload(torch, np.asarray(x, np.float64, "C")) for x in (e.values, e.tolerance)]
            + [None if e.pairs is None else _upload(torch, e.pairs)]
            for e in expected
        ]

    def check(self, plan: Callable[..., Any], **options: Any) -> float:
        """The worst error as a share of its tolerance. Nothing of an earlier run can hide one."""
        self._restore()
        returned = plan(**self.inputs, **options)
        results = returned if isinstance(returned, tuple) else (returned,)
        pairs = zip(results, self._expected, strict=True)
        worst = max(self._share(result, *expected) for result, expected in pairs)
        for result in results:  # whose memory torch may give to the next
            _bits(self._torch, result).fill_(-1)
        self._restore()
        return worst

    def _restore(self) -> None:
        for bits, pristine in self._pristine:
            bits.copy_(pristine)

    def _share(self, result: Any, exact: Any, tolerance: Any, pairs: Any) -> float:
        if pairs is not None:
            result = pairs[result.view(self._torch.uint8).long()].flatten(-2)
        if result.shape != exact.shape:
            return math.inf
        values = result.double()
        same = (values == exact) | (values.isnan() & exact.isnan())
        if result.element_size() > 1 and values.isinf().any():
            farthest = exact + tolerance * values.sign()
            same |= values.isinf() & (farthest.to(result.dtype) == result)
        share = ((values - exact).abs() / tolerance).masked_fill(same, 0)
        return float(share.nan_to_num(math.inf, math.inf).max()) if share.numel() else 0.0


def measure(case: Case, rounds: int, *, graph: bool = False) -> Timing:
    preload_torch()
    target, conformance = get_target(case.request.arch), family_of(case.request).conformance
    if not (device := matching_gpu(target)):
        raise LaunchError(
            f"there is no {target.name} GPU here, and emulated times say nothing of one"
        )
    torch = import_torch()
    choice = dispatch(case.request, candidate=case.candidate, spec=case.spec)
    plan, on_host = choice.compile(), conformance.inputs(case.request, np.random.default_rng(0))
    with torch.cuda.device(device.ordinal):
        testbed = Testbed(torch, on_host, conformance.expect(case.request, on_host))
        if (worst := testbed.check(plan)) > 1:
            raise LaunchError(f"{choice.kernel_id} is wrong: {worst:.3g} times the tolerance")
        inputs = testbed.inputs
        peers = conformance.peers(torch, inputs) if conformance.peers else {}
        seconds = interleaved(torch, {OURS: lambda: plan(**inputs), **peers}, rounds, graph=graph)
    flops = evaluate(conformance.flops, case.request.facts())
    return Timing(
        name=case.name, device=device.name, kernel_id=choice.kernel_id, flops=flops, seconds=seconds
    )


def interleaved(
    torch: Any,
    sides: Mapping[str, Callable[[], Any]],
    rounds: int,
    *,
    graph: bool = False,
    warm_up: int = _WARM_UP,
) -> dict[str, float]:
    """The median seconds of each side."""
    if graph:
        sides = _captured(torch, sides)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[str, list[Any]] = {side: [] for side in sides}
    for turn in range(warm_up + rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            sides[side]()
            end.record()
            events[side].append((start, end))
    torch.cuda.synchronize()
    return {
        side: statistics.median(start.elapsed_time(end) for start, end in pairs[warm_up:]) / 1000
        for side, pairs in events.items()
    }


def _captured(torch: Any, sides: Mapping[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """Functions that replay them. `torch.cuda.graph` would empty the allocator for each."""
    replays = {}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for side, call in sides.items():
            call()  # libraries set themselves up for a stream on first use
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            try:
                call()
            finally:
                graph.capture_end()
            replays[side] = graph.replay
    return replays


def _bits(torch: Any, tensor: Any) -> Any:
    """Its distinct elements, as integers."""
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))[distinct]


def _upload(torch: Any, array: Array) -> Any:
    if min(array.strides, default=0) < 0:
        raise ArgumentError("torch has no negative strides, so this request cannot be timed")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    tensor = torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype, device="cuda")
    distinct = tuple(slice(None if stride else 1) for stride in bits.stride())
    tensor[distinct] = bits[distinct]
    (name,) = array.dtype.names or [array.dtype.name]  # a packed type is a record's one field
    return tensor.view(getattr(torch, name))
