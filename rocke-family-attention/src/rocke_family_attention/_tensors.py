"""Every tensor that attention can touch: its axes and its possible types.

The axes are b (the batch), q (queries), k (keys), h (query heads), g (KV heads) and d (features).
Packed sequences have a batch stride of 0. A paged cache has its pages along b. The tensors that
choose blocks count those along q and k.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import NamedTuple

from rocke import ArgumentError
from rocke.ir import Scalar, i8
from rocke.plugin import choices, dtype_name, scalar_type

FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOATS = ("fp32", "fp16", "bf16")
DATA = (*FLOATS, *FP8)
PRODUCTS = ("", "fp8", "int8")


class Form(NamedTuple):
    axes: str
    dtypes: tuple[str, ...]


MAIN = {
    "q": Form("bqhd", DATA),
    "k": Form("bkgd", DATA),
    "v": Form("bkgd", DATA),
    "out": Form("bqhd", DATA),
}
OPTIONAL = {
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "seqused_k"), Form("b", ("int32",))),
    **dict.fromkeys(("cache_batch_idx", "cache_leftpad"), Form("b", ("int32",))),
    "block_table": Form("bk", ("int32",)),
    "mask": Form("bhqk", ("bool", *FLOATS)),
    "block_mask": Form("bhqk", ("bool", "int32", "int64")),
    "block_indices": Form("bhqk", ("int32", "int64")),
    "block_counts": Form("bhq", ("int32", "int64")),
    "alibi_slopes": Form("bh", FLOATS),
    "sinks": Form("h", FLOATS),
    "qq_bias": Form("qk", FLOATS),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale"), Form("bg", ("fp32",))),
    "output_scale": Form("", ("fp32",)),
    "seed": Form("", ("int64",)),
    "lse": Form("bhq", ("fp32",)),
    **dict.fromkeys(("k_new", "v_new"), Form("bkgd", DATA)),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), Form("kd", FLOATS)),
    "q_unrotated": Form("bqhd", FLOATS),
}
FORMS = MAIN | OPTIONAL
GRADIENTS = {"dout": "out", "dq": "q", "dk": "k", "dv": "v"}


def primal(tensor: str) -> str:
    """Itself, or the tensor of which it is the gradient. That has the same shape and type."""
    return GRADIENTS.get(tensor, tensor)


def known_dtype(what: str, dtype: object, known: tuple[str, ...]) -> str:
    name = getattr(dtype, "__name__", str(dtype)).strip().lower().removeprefix("torch.")
    with contextlib.suppress(ArgumentError):
        name = dtype_name(dtype)
    if name not in known:
        raise ArgumentError(f"{what} {name!r} is not supported; {choices(name, known)}")
    return name


def stored_type(dtype: str) -> Scalar:
    """fp8 and truth values are kept as bytes."""
    return i8 if dtype == "bool" else scalar_type(dtype)


def result_dtype(of_q: str) -> str:
    """Unless another is asked for."""
    return "bf16" if of_q in FP8 else of_q


def require_partners(names: Container[str]) -> None:
    for first, second in ("k_new", "v_new"), ("rotary_cos", "rotary_sin"):
        if (first in names) != (second in names):
            raise ArgumentError(f"{first} and {second} go together; pass both or neither")
    if "block_counts" in names and "block_indices" not in names:
        raise ArgumentError("block_counts counts block_indices; pass those too, or leave it out")
    if "rotary_cos" in names and "k_new" not in names:
        raise ArgumentError("rotary_cos rotates new keys; pass those too, or leave it out")


def read_inputs(text: str) -> dict[str, str]:
    """The optional tensors in a list such as `"block_table,mask:fp16"`, with their types."""
    inputs = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, dtype = item.partition(":")
        if name not in OPTIONAL:
            raise ArgumentError(f"attention has no input {name!r}; {choices(name, OPTIONAL)}")
        known = OPTIONAL[name].dtypes
        inputs[name] = known_dtype(f"{name}'s dtype", dtype or known[0], known)
    return dict(sorted(inputs.items()))


def canonical_inputs(text: object) -> str:
    return ",".join(f"{name}:{dtype}" for name, dtype in read_inputs(str(text)).items())
