"""From the keywords of each convention to the options of the families, forward and backward."""

from __future__ import annotations

import random
from typing import Any

import rocke
from rocke.family import read_float
from rocke_family_attention.conventions import flag, flash_settings, scalar


def sdpa_options(is_causal: Any, scale: Any, enable_gqa: Any) -> dict[str, Any]:
    return {
        "causal": "top_left" if flag("is_causal", is_causal) else None,
        "scale": scalar("scale", scale),
        "enable_gqa": bool(enable_gqa),
    }


def flash_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> dict[str, Any]:
    scale, causal, (left, right), cap = flash_settings(softmax_scale, causal, window_size, softcap)
    return {
        "layout": "BSHD",
        "causal": "bottom_right" if causal else None,
        "window_left": left,
        "window_right": right,
        "scale": scale,
        "softcap": cap,
    }


def attend(*arrays: Any, dropout_p: Any = 0.0, seed: Any = None, **options: Any) -> Any:
    if dropout_p := read_float("dropout_p", scalar("dropout_p", dropout_p)):
        drawn = random.getrandbits(64) if seed is None else seed
        options |= {"dropout_p": dropout_p, "seed": drawn}
    return rocke.run("attention", *arrays, **options)
