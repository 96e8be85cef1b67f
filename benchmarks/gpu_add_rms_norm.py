"""`fused_add_rms_norm` on the local GPU, beside FlashInfer's, which must be installed.

    python benchmarks/gpu_add_rms_norm.py

A ratio is FlashInfer's time over ours. No rule was made for the shapes after the first four.
"""

from __future__ import annotations

import os
from functools import partial

import torch

from rocke_family_norm import fused_add_rms_norm
from rocke_tune._benchmark import interleaved

ROUNDS = 200
SHAPES = (1, 4096), (128, 7168), (16384, 4096), (8192, 16384), (7, 5120), (600, 2880), (3000, 8192)


def main() -> None:
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")
    import flashinfer

    print(torch.cuda.get_device_name())
    for rows, width in SHAPES:
        x, residual = torch.randn(2, rows, width, device="cuda", dtype=torch.bfloat16)
        weight, total = torch.randn_like(x[0]), x.float() + residual
        right = torch.nn.functional.rms_norm(total, [width], weight.float(), 1e-6)
        sides = {}
        for name, function in ("rocKE", fused_add_rms_norm), ("peer", flashinfer.fused_add_rmsnorm):
            function(result := x.clone(), residual.clone(), weight, 1e-6)
            if not (result - right).norm() < 2**-7 * right.norm():
                raise SystemExit(f"{name} is wrong at {rows}x{width}")
            sides[name] = partial(function, x, residual, weight, 1e-6)
        ours, theirs = (t * 1e6 for t in interleaved(torch, sides, ROUNDS, graph=True).values())
        print(
            f"{rows:6}x{width:<6}{ours:7.1f} us, FlashInfer {theirs:7.1f} us  {theirs / ours:.2f}"
        )


if __name__ == "__main__":
    main()
