"""The problem. Every calling convention comes down to one of these."""

from __future__ import annotations

import functools
import numbers
import types
from typing import Any

import attrs
from attrs import Converter, field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import Problem, choices
from rocke_family_attention._facts import MAX_SIZE
from rocke_family_attention._problem import COMBINATIONS, PROBLEM
from rocke_family_attention._tensors import (
    DATA,
    FORMS,
    FP8,
    OPTIONAL,
    PRODUCTS,
    canonical_inputs,
    known_dtype,
    primal,
    read_inputs,
    require_partners,
)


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


def _window(help: str) -> Any:
    """One that is wider than any sequence hides nothing, however wide it is."""

    def read(name: str, value: object) -> int:
        is_vast = isinstance(value, numbers.Integral) and int(value) > MAX_SIZE
        return count(name, MAX_SIZE if is_vast else value, -1)

    return _converted(read, help, default=-1)


def _dtype(help: str, default: str | None = None) -> Any:
    return _converted(functools.partial(known_dtype, known=DATA), help, default=default)


def number(name: str, value: object) -> float:
    """Kernels hold it as an fp32."""
    if isinstance(value, numbers.Real) and (
        value == 0 or 2.0**-126 <= abs(float(value)) < 2.0**127
    ):
        return float(value)
    raise ArgumentError(f"{name} is {value!r}; pass a finite number in fp32's range")


def probability(name: str, value: object) -> float:
    if not 0 <= number(name, value) <= 1:
        raise ArgumentError(f"{name} is {value}; it must be 0 to 1")
    return number(name, value)


def seed_bits(seed: object) -> int:
    """As a signed number."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise ArgumentError(f"seed is {seed!r:.40}; pass an integer, or an int64 array of one")
    if not -(2**63) <= int(seed) < 2**64:
        raise ArgumentError(f"seed is {seed}; it must fit in 64 bits")
    return (int(seed) + 2**63) % 2**64 - 2**63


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
    """The bytes that divide the addresses of q, k, v and out, and of their gradients."""
    mask_alignment: int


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
    products: str | None = _converted(
        _one_of(*PRODUCTS[1:]), "fp8 for both, or int8 for q and k (Sage)", default=None
    )
    causal: str | None = _converted(
        _one_of("top_left", "bottom_right"), "top_left or bottom_right", default=None
    )
    window_left: int = _window("Keys seen before a query's own; -1 is all")
    window_right: int = _window("Keys seen after it; -1 is all")
    scale: float | None = _converted(number, "Of the scores, if not hdim_q ** -0.5", default=None)
    softcap: float = _converted(number, "Scores become cap * tanh(score / cap)", default=0.0)
    dropout_p: float = _converted(probability, "The share of weights dropped", default=0.0)
    layout: str = _converted(_one_of("BHSD", "BSHD"), "Of unpacked tensors", default="BHSD")
    page_size: int = _count(0, "Keys in a page of the cache; 0 if it is not paged", default=0)
    block_q: int = _count(0, "Queries in a block of sparse attention", default=0)
    block_k: int = _count(0, "Keys in such a block", default=0)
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
        own = attrs.asdict(self, recurse=False) | {"kv_dtype": self.kv_dtype or self.dtype}
        own |= {f"inputs.{name}": inputs.get(name, "") for name in OPTIONAL}
        for condition in COMBINATIONS:
            if reason := condition.failure(own):
                raise ArgumentError(reason)

    def facts(self) -> Facts:
        return facts_of(self)


@functools.lru_cache(maxsize=1024)
def facts_of(request: AttentionRequest, problem: Problem = PROBLEM) -> Facts:
    fields = attrs.asdict(request, recurse=False) | dict(request._details)
    if "rotary_cos" in read_inputs(request.inputs):
        fields["inputs"] = canonical_inputs(f"{request.inputs},q_unrotated:{request.dtype}")
    if geometry := request._geometry:
        fields |= {"alignment": geometry.alignment, "mask_alignment": geometry.mask_alignment}
        for what, tensors in ("size", geometry.shapes), ("stride", geometry.strides):
            for name, values in tensors:
                axes = zip(FORMS[primal(name)].axes, values, strict=True)
                fields |= {f"{name}_{what}_{axis}": value for axis, value in axes}
    return types.MappingProxyType(problem.facts(fields))
