"""The problem: the gradients of one forward call."""

from __future__ import annotations

from typing import Any

import attrs
from attrs import field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke_family_attention._backward._problem import INPUTS, PROBLEM
from rocke_family_attention._request import AttentionRequest, Geometry, facts_of
from rocke_family_attention._tensors import FLOATS, known_dtype, read_inputs


def _as_forward(name: str, **metadata: str) -> Any:
    like = attrs.fields_dict(AttentionRequest)[name]
    return field(
        default=like.default,
        converter=like.converter,
        metadata={**like.metadata, **metadata},
    )


def require_differentiable(dtype: str, inputs: str) -> None:
    known_dtype("the backward pass's dtype", dtype, FLOATS)
    names = read_inputs(inputs).keys()
    if unknown := sorted(names - set(INPUTS)):
        raise ArgumentError(
            f"the backward pass has no input {unknown[0]!r}; choose from {', '.join(INPUTS)}"
        )
    if ("cu_seqlens_q" in names) != ("cu_seqlens_k" in names):
        raise ArgumentError("cu_seqlens_q and cu_seqlens_k go together; pass both or neither")


@frozen(kw_only=True)
class AttentionBackwardRequest:
    """The gradients of q, k and v, for the `AttentionRequest` that has the same fields."""

    batch: int = _as_forward("batch")
    nhead_q: int = _as_forward("nhead_q")
    nhead_k: int = _as_forward("nhead_k")
    seqlen_q: int = _as_forward("seqlen_q")
    seqlen_k: int = _as_forward("seqlen_k")
    hdim_q: int = _as_forward("hdim_q")
    hdim_v: int | None = _as_forward("hdim_v")
    dtype: str = _as_forward("dtype", help="Of q, k, v, out and their gradients")
    causal: str | None = _as_forward("causal")
    window_left: int = _as_forward("window_left")
    window_right: int = _as_forward("window_right")
    scale: float | None = _as_forward("scale")
    softcap: float = _as_forward("softcap")
    dropout_p: float = _as_forward("dropout_p")
    layout: str = _as_forward("layout")
    inputs: str = _as_forward("inputs", help="Optional tensors, such as 'alibi_slopes,mask:fp16'")
    arch: str | None = None
    _details: tuple[tuple[str, int | float], ...] = field(
        default=(), repr=False, metadata={"option": False}
    )
    _geometry: Geometry | None = field(default=None, repr=False, metadata={"option": False})

    def __attrs_post_init__(self) -> None:
        require_differentiable(self.dtype, self.inputs)
        forward_of(self)

    def facts(self) -> Facts:
        return facts_of(forward_of(self), PROBLEM)


def _shared_fields(request: AttentionRequest | AttentionBackwardRequest) -> dict[str, Any]:
    return {str(x.alias): getattr(request, x.name) for x in attrs.fields(AttentionBackwardRequest)}


def forward_of(request: AttentionBackwardRequest) -> AttentionRequest:
    return AttentionRequest(**_shared_fields(request))


def backward_of(request: AttentionRequest) -> AttentionBackwardRequest:
    """For one whose other fields are as by default. Every backward pass has `lse`, unlisted."""
    inputs = (item for item in request.inputs.split(",") if item.partition(":")[0] != "lse")
    fields: dict[str, Any] = {**_shared_fields(request), "inputs": ",".join(inputs)}
    return AttentionBackwardRequest(**fields)
