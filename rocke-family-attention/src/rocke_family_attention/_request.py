"""The problem. Every calling convention comes down to one of these."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from attrs import Converter, field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import choices
from rocke_family_attention._tensors import (
    DATA,
    FORMS,
    FP8,
    MAIN,
    canonical_inputs,
    known_dtype,
    read_inputs,
    require_partners,
    result_dtype,
    stored_type,
)

MAX_SIZE = 2**29
"""Kernels count positions in 32 bits, and add a window to them."""

_VECTOR_BYTES = 16
_ADJUSTING = {"mask", "alibi_slopes", "qq_bias", "q_descale", "k_descale"}


def count(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} is {value!r}; pass an integer")
    if not least <= int(value) <= MAX_SIZE:
        raise ArgumentError(f"{name} is {value}; it must be {least} to {MAX_SIZE}")
    return int(value)


def _converted(read: Any, help: str, **options: Any) -> Any:
    def convert(value: object, attribute: Any) -> object:
        is_open = value is None and attribute.default is None
        return None if is_open else read(attribute.name, value)

    return field(converter=Converter(convert, takes_field=True), metadata={"help": help}, **options)


def _count(least: int, help: str, **options: Any) -> Any:
    return _converted(functools.partial(count, least=least), help, **options)


def _dtype(help: str, default: str | None = None) -> Any:
    return _converted(functools.partial(known_dtype, known=DATA), help, default=default)


def number(name: str, value: object) -> float:
    """Kernels hold it as an fp32."""
    if isinstance(value, numbers.Real) and (
        value == 0 or 2.0**-126 <= abs(float(value)) < 2.0**127
    ):
        return float(value)
    raise ArgumentError(f"{name} is {value!r}; pass a finite number in fp32's range")


def _one_of(*known: str) -> Any:
    def read(name: str, value: object) -> str:
        for option in known:
            if option.lower() == str(value).strip().lower():
                return option
        raise ArgumentError(f"{name} {value!r} is not supported; {choices(value, known)}")

    return read


@frozen(kw_only=True)
class Geometry:
    """Where the tensors of one call lie. By tensor, sizes and strides follow its `Form`."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    strides: tuple[tuple[str, tuple[int, ...]], ...]
    alignment: int
    """The bytes that divide the addresses of q, k, v and out."""


@frozen(kw_only=True)
class AttentionRequest:
    """`softmax(scale * q @ k.T) @ v`. Lengths that are read on the device are bounded by these."""

    batch: int = _count(0, "Sequences")
    nhead_q: int = _count(1, "Query heads")
    nhead_k: int = _count(1, "KV heads; they divide the query heads")
    seqlen_q: int = _count(0, "Queries in a sequence")
    seqlen_k: int = _count(0, "Keys in a sequence")
    hdim_q: int = _count(1, "Features of a query or a key")
    hdim_v: int | None = _count(1, "Features of a value, if not hdim_q", default=None)
    dtype: str = _dtype("Of q", "fp16")
    kv_dtype: str | None = _dtype("Of k and v, if not dtype")
    out_dtype: str | None = _dtype("Of the result, if not dtype, or bf16 for fp8")
    causal: str | None = _converted(
        _one_of("top_left", "bottom_right"), "top_left or bottom_right", default=None
    )
    window_left: int = _count(-1, "Keys seen before a query's own; -1 is all", default=-1)
    window_right: int = _count(-1, "Keys seen after it; -1 is all", default=-1)
    scale: float | None = _converted(number, "Of the scores, if not hdim_q ** -0.5", default=None)
    softcap: float = _converted(number, "Scores become cap * tanh(score / cap)", default=0.0)
    layout: str = _converted(_one_of("BHSD", "BSHD"), "Of unpacked tensors", default="BHSD")
    page_size: int = _count(0, "Keys in a page of the cache; 0 if it is not paged", default=0)
    inputs: str = field(
        default="",
        converter=canonical_inputs,
        metadata={"help": "Optional tensors, such as 'sinks,mask:fp16'"},
    )
    arch: str | None = None
    _details: tuple[tuple[str, int | float], ...] = field(
        default=(), repr=False, metadata={"option": False}
    )
    _geometry: Geometry | None = field(default=None, repr=False, metadata={"option": False})

    def __attrs_post_init__(self) -> None:
        if self.nhead_q % self.nhead_k:
            raise ArgumentError(
                f"{self.nhead_q} query heads cannot share {self.nhead_k} KV heads; use a multiple"
            )
        if self.softcap < 0:
            raise ArgumentError(f"softcap is {self.softcap}; pass a positive number, or 0 for none")
        if self.kv_dtype not in (None, self.dtype, *FP8):
            raise ArgumentError(
                f"q is {self.dtype}, but k and v are {self.kv_dtype}; "
                "use one type, or an fp8 for k and v"
            )
        require_partners(inputs := read_inputs(self.inputs))
        if bool(self.page_size) != ("block_table" in inputs):
            raise ArgumentError("a paged cache needs both a page_size and the input block_table")

    def facts(self) -> Facts:
        causal, hdim_v = self.causal, self.hdim_v or self.hdim_q
        inputs = read_inputs(self.inputs)
        is_rotated = "rotary_cos" in inputs
        names = ("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k", "hdim_q", "dtype")
        facts: dict[str, Any] = {name: getattr(self, name) for name in names}
        facts |= {
            "hdim_v": hdim_v,
            "kv_dtype": self.kv_dtype or self.dtype,
            "out_dtype": self.out_dtype or result_dtype(self.dtype),
            "is_banded": bool(causal) or max(self.window_left, self.window_right) >= 0,
            "is_bottom_right": causal != "top_left",
            "left": MAX_SIZE * 2 if self.window_left < 0 else self.window_left,
            "right": 0 if causal else MAX_SIZE * 2 if self.window_right < 0 else self.window_right,
            "scale": self.hdim_q**-0.5 if self.scale is None else self.scale,
            "softcap": self.softcap,
            "is_capped": self.softcap > 0,
            "page_size": self.page_size,
            "inputs": canonical_inputs(self.inputs + f",q_unrotated:{self.dtype}" * is_rotated),
            "gain": 1.0,
            "splits": 0,
            "is_interleaved": True,
            "appended": 0,
            **dict(self._details),
        }
        is_adjusted = facts["is_capped"] or inputs.keys() & _ADJUSTING
        facts["is_plain"] = 2.0**-100 < facts["scale"] < 2.0**100 and not is_adjusted
        return facts | self._placement(facts)

    def _placement(self, facts: Mapping[str, Any]) -> dict[str, int]:
        """Each tensor's sizes and strides, and what those of q, k, v and out allow."""
        dtypes = {"q": self.dtype, "out": facts["out_dtype"]} | dict.fromkeys(
            "kv", facts["kv_dtype"]
        )
        features = {"q": self.hdim_q, "k": self.hdim_q} | dict.fromkeys(
            ("v", "out"), facts["hdim_v"]
        )
        if not (geometry := self._geometry):
            rows = self.nhead_q * max(features.values())
            return {"vector": math.gcd(8, *features.values()), "is_near": rows < 2**20}

        shapes, strides = dict(geometry.shapes), dict(geometry.strides)
        placement: dict[str, int] = {}
        for name in shapes:
            for axis, size, stride in zip(
                FORMS[name].axes, shapes[name], strides[name], strict=True
            ):
                placement |= {f"{name}_size_{axis}": size, f"{name}_stride_{axis}": stride}
        vector = 8
        for name in MAIN:
            if 0 in shapes[name]:
                continue  # nothing of it is accessed
            *outer, step = strides[name]
            aligned = max(1, geometry.alignment // stored_type(dtypes[name]).bytes)
            aligned = 8 if geometry.alignment == _VECTOR_BYTES else aligned
            vector = math.gcd(vector, aligned, features[name], *outer) if step == 1 else 1
        steps = [strides[name][axis] for name in "kv" for axis in (1, 3)]
        return placement | {"vector": vector, "is_near": all(0 <= step < 2**20 for step in steps)}
