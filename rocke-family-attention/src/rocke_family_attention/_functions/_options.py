"""From the keywords of each convention to the options of the families, forward and backward."""

from __future__ import annotations

import random
import sys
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
    is_off = type(dropout_p) is float and not dropout_p  # reading it would take a microsecond
    if not is_off and (dropout_p := read_float("dropout_p", scalar("dropout_p", dropout_p))):
        options |= {"dropout_p": dropout_p, "seed": _new_seed(arrays[0]) if seed is None else seed}
    return rocke.run("attention", *arrays, **options)


def _new_seed(q: Any) -> Any:
    """A graph would replay a number for ever, so one that torch captures draws on the device."""
    torch = sys.modules.get("torch")
    is_on_gpu = torch and isinstance(q, torch.Tensor) and q.is_cuda
    if torch and is_on_gpu and torch.cuda.is_current_stream_capturing():
        return q.new_empty(1, dtype=torch.int64).random_()
    return random.getrandbits(64)
