"""Seeded requests of every built-in family, with their options mixed at random."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import rocke
from rocke.plugin import Request
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
from rocke_family_gemm import GemmRequest, GroupedGemmRequest

_Item = TypeVar("_Item")

_DRAWS = 10_000
_HALVES = ("bf16", "bf16", "fp16")
_FLOATS = ("bf16", "fp32")
_SCALES = (
    "",
    "scale_a:fp32,scale_b:fp32",
    "scale_a:fp32_row,scale_b:fp32_column",
    "scale_a:fp32_1x128,scale_b:fp32_128x128",
    "scale_a:fp32_1x128,scale_b:fp32_128x1",
)
_MICROSCALES = "scale_a:e8m0_1x32,scale_b:e8m0_32x1"


class _Draw(random.Random):
    def __init__(self, arch: str, seed: str) -> None:
        super().__init__(seed)
        self.arch, self.fp8 = arch, "fp8_fnuz" if arch == "gfx942" else "fp8"

    def one(self, *options: _Item) -> _Item:
        return self.choice(options)

    def rarely(self, usual: _Item, *others: _Item, share: float = 0.15) -> _Item:
        return self.choice(others) if self.random() < share else usual


def _products(draw: _Draw) -> dict[str, Any]:
    """What plain and grouped GEMM share."""
    dtype = draw.rarely(draw.one(*_HALVES), draw.fp8, draw.fp8, "int8", "fp4", share=0.5)
    scales = {draw.fp8: (*_SCALES, _MICROSCALES), "int8": _SCALES, "fp4": (_MICROSCALES,)}
    inputs = [
        draw.one(*scales.get(dtype, ("",))),
        draw.rarely("", *(f"bias:{x}" for x in _FLOATS), share=0.4),
        draw.rarely("", *(f"residual:{x}" for x in _FLOATS), share=0.3),
    ]
    if formula := draw.rarely("", "x * y0 + 1", share=0.1):
        inputs.append(draw.one("y0:bf16_element", "y0:fp32_row"))
    return {
        "N": draw.rarely(draw.one(1024, 4096, 14336), 4100, 4098, 4097),
        "K": draw.rarely(draw.one(1024, 4096), 4100, 4098, 4097),
        "dtype": dtype,
        "out_dtype": draw.rarely(None, "fp32", draw.fp8),
        "inputs": ",".join(inputs),
        "activation": draw.rarely(None, "relu", "gelu", "gelu_tanh", "gated_silu", share=0.4),
        "epilogue": formula,
        "arch": draw.arch,
    }


def _gemm(draw: _Draw) -> Request:
    return GemmRequest(
        M=draw.one(1, 32, 64, 512, 4096, 8192, 8192, 6043),
        layout=draw.rarely("RCR", "RRR", "RRR", "CRR", "CCR", "RCC", "CRC", share=0.4),
        batch=draw.rarely(1, 4),
        **_products(draw),
    )


def _grouped_gemm(draw: _Draw) -> Request:
    return GroupedGemmRequest(
        total=draw.one(64, 512, 8192, 32768),
        groups=draw.one(8, 128),
        layout=draw.rarely("RCR", "RRR", share=0.3),
        **_products(draw),
    )


def _scores(draw: _Draw) -> dict[str, Any]:
    """What attention's two directions share."""
    features = draw.rarely(draw.one(64, 128, 128, 256), 32, 80, 96, 160, 192, 100, share=0.25)
    inputs = [
        draw.rarely("", "cu_seqlens_q,cu_seqlens_k", "mask", "mask:bf16", share=0.3),
        draw.rarely("", "alibi_slopes", share=0.1),
    ]
    return {
        "batch": draw.one(1, 4, 32),
        "nhead_q": 32,
        "nhead_k": draw.one(32, 8, 8, 4),
        "seqlen_q": draw.one(200, 4096),
        "seqlen_k": 4096,
        "hdim_q": features,
        "hdim_v": draw.one(128, 192) if features == 192 else features,
        "dtype": draw.one(*_HALVES),
        "causal": draw.one(None, "bottom_right"),
        "window_left": draw.rarely(-1, 1024),
        "softcap": draw.rarely(0.0, 30.0),
        "dropout_p": draw.rarely(0.0, 0.1),
        "inputs": ",".join(inputs),
        "placement": (("mask_alignment", draw.one(0, 16)),),  # As for a plan, or for a call.
        "arch": draw.arch,
    }


def _attention(draw: _Draw) -> Request:
    fields = _scores(draw)
    fields["seqlen_q"] = draw.rarely(fields["seqlen_q"], 1, 1, 4, 16, share=0.35)
    inputs = [fields["inputs"], draw.rarely("", "lse", share=0.3), draw.rarely("", "sinks")]
    storage = draw.one("dense", "dense", "paged", "paged", "sparse")
    if storage == "paged":
        fields |= {"page_size": draw.rarely(16, 1, 64, 256, share=0.4), "dropout_p": 0.0}
        inputs += ["block_table,seqused_k", draw.rarely("", "qq_bias", share=0.05)]
    elif storage == "sparse":
        fields |= dict.fromkeys(("block_q", "block_k"), draw.one(16, 64, 128, 128))
        inputs.append(draw.one("block_mask", "block_indices"))
    narrow = draw.rarely("", "cache", "cache", "fp8", "int8", share=0.3)
    if narrow == "cache":
        fields["kv_dtype"] = draw.fp8
        inputs.append(draw.one("", "k_descale,v_descale"))
    elif narrow == "fp8":
        fields |= {"dtype": draw.fp8, "products": "fp8"}
        inputs.append("q_descale,k_descale,v_descale")
    elif narrow:
        fields["products"] = narrow
    return AttentionRequest(**{**fields, "inputs": ",".join(inputs)})


FAMILIES: Mapping[str, Callable[[_Draw], Request]] = {
    "gemm": _gemm,
    "grouped_gemm": _grouped_gemm,
    "attention": _attention,
    "attention_backward": lambda draw: AttentionBackwardRequest(**_scores(draw)),
}


def requests(family: str, arch: str, seed: int) -> Iterator[Request]:
    """Each is served, and by other kernels than those before it."""
    seen, arch = set(), rocke.get_target(arch).name
    for number in range(_DRAWS):
        try:
            request = FAMILIES[family](_Draw(arch, f"{family} {seed} {number}"))
            kernel_id = rocke.dispatch(request).kernel_id
        except (rocke.ArgumentError, rocke.UnsupportedError):
            continue
        if kernel_id not in seen:
            seen.add(kernel_id)
            yield request
