"""Sampling on the local GPU, beside FlashInfer if that is installed.

    python benchmarks/gpu_sampling.py

Each time is in microseconds, for a graph's replay with the cache overwritten. `read` is a copy of
half the logits, which moves as many bytes. Tokens are first checked against a sort of their rows.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rocke_family_norm import apply_top_k_top_p, sample, top_k_top_p_sampling_from_logits
from rocke_tune._benchmark import interleaved

ROUNDS = 15


class Case(NamedTuple):
    """The logits are normal, times `spread`. A `top_k` of 0 keeps all."""

    rows: int
    top_k: int = 0
    top_p: float = 1.0
    spread: float = 3.0
    vocabulary: int = 128_256
    dtype: str = "float32"

    def logits(self) -> torch.Tensor:
        values = torch.randn(self.rows, self.vocabulary, device="cuda") * self.spread
        return values.to(getattr(torch, self.dtype))


CASES = [
    *(Case(rows, 50, 0.9) for rows in (1, 64, 256, 1024)),
    Case(64, 50, 0.9, dtype="bfloat16"),
    Case(64, 50, 0.9, vocabulary=32_000),
    Case(64, 50, 0.9, vocabulary=50_257),
    Case(64, 50, 0.9, vocabulary=262_144),
    Case(64, 2000, 0.9),
    Case(64, 20_000, 0.9),
    *(Case(rows, top_p=0.9) for rows in (1, 64, 1024)),
    Case(64, top_p=0.99, spread=0.5),
    Case(64, top_p=0.99, spread=0.5, dtype="bfloat16"),
    *(Case(rows) for rows in (1, 64, 1024)),
    Case(1024, dtype="bfloat16"),
]


def check(case: Case, logits: torch.Tensor, tokens: torch.Tensor) -> None:
    """What lies above a token must be fewer than k, and less than p of the top k."""
    logits, tokens = logits[:64].double(), tokens[:64, None].long()
    kth = logits.sort(descending=True).values[:, case.top_k - 1, None]
    shares, drawn = (
        logits.masked_fill(logits < kth, -torch.inf).softmax(1),
        logits.gather(1, tokens),
    )
    if not (
        (drawn >= kth).all() and ((shares * (logits > drawn)).sum(1) < case.top_p + 1e-5).all()
    ):
        raise SystemExit(f"a masked token was drawn in {case}")


def sides_of(case: Case) -> dict[str, Callable[[], Any]]:
    logits, seed = case.logits(), {"seed": 1, "offset": 0}
    k, p, (half, copy) = case.top_k or case.vocabulary, case.top_p, logits.clone().view(2, -1)
    sides = {
        "read": lambda: copy.copy_(half),
        "greedy": lambda: sample(logits, temperature=0, **seed),
        "mask": lambda: apply_top_k_top_p(logits, k, p),
        "draw": lambda: top_k_top_p_sampling_from_logits(logits, k, p, **seed),
    }
    check(case, logits, sides["draw"]())
    if importlib.util.find_spec("flashinfer"):
        peer = importlib.import_module("flashinfer").sampling.top_k_top_p_sampling_from_logits
        sides["FlashInfer"] = functools.partial(peer, logits, k, p, **seed)
    return sides


def main() -> None:
    print(torch.cuda.get_device_name())
    for case in CASES:
        times = interleaved(torch, sides_of(case), ROUNDS, graph=True)
        title = "{}x{vocabulary} {dtype}, spread {spread}, k {top_k}, p {top_p}"
        ratio = f"{times['FlashInfer'] / times['draw']:5.1f}x" if "FlashInfer" in times else ""
        figures = (f"{name} {seconds * 1e6:5.0f} " for name, seconds in times.items())
        print(f"{title.format(case.rows, **case._asdict()):52}", *figures, ratio, flush=True)


if __name__ == "__main__":
    main()
