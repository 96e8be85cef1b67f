"""The signature of the backward pass: the forward one, and the four gradients."""

from __future__ import annotations

import math

import attrs

from rocke import ArgumentError
from rocke.expr import Condition, gcd
from rocke.family import Binding, DType, broadcast_to
from rocke.plugin import Tensor
from rocke_family_attention._signature import _access as access
from rocke_family_attention._signature._binding import Arrangement
from rocke_family_attention._signature._forward import AttentionRequest as Forward
from rocke_family_attention._signature._tensors import (
    FLOATS,
    Gradient,
    GradientOut,
    Main,
    Strided,
    has,
    primal,
)

_INPUTS = ("cu_seqlens_q", "cu_seqlens_k", "mask", "alibi_slopes", "seed")
"""The optional tensors that a forward pass may have had."""
_OTHERS = [name for name in Forward.declared.inputs.tensors if name not in (*_INPUTS, "lse")]
_HIDDEN = "kv_dtype out_dtype products page_size block_q block_k num_splits return_lse"
_BOTH_PACKED = "cu_seqlens_q and cu_seqlens_k go together; pass both or neither"


class AttentionBackwardRequest(
    Forward,
    arguments="dout q k v out lse",
    hidden=" ".join([_HIDDEN, "rotary_interleaved", *_OTHERS]),
):
    """The gradients of q, k and v, for the `AttentionRequest` that has the same fields."""

    dtype = DType(FLOATS, "fp16", help="Of q, k, v, out and their gradients")
    out = Main("b q h d", dtype=dtype, like=Forward.q, sizes={"d": Forward.hdim_v})
    lse = Strided("b h q", dtype="fp32", like=Forward.q, sizes={"b": Forward.batch}, optional=False)
    dout = Gradient(out, dtype=dtype)
    dq = GradientOut(Forward.q, dtype=dtype)
    dk = GradientOut(Forward.k, dtype=dtype)
    dv = GradientOut(Forward.v, dtype=dtype)

    differentiable = (
        *(
            Condition(
                ~has(name),
                f"the backward pass has no input {name!r}; choose from {', '.join(_INPUTS)}",
            )
            for name in _OTHERS
        ),
        Condition(has("cu_seqlens_q") == has("cu_seqlens_k"), _BOTH_PACKED),
        Condition(
            (Forward.kv_dtype == dtype) & (Forward.out_dtype == dtype),
            "q is {dtype}, k and v are {kv_dtype} and out is {out_dtype}; use one type",
        ),
        Condition(
            (Forward.gain == 1) & (Forward.splits == 0) & (Forward.products == ""),
            "a backward pass has no gain, no splits and no 8-bit products",
        ),
        Condition(
            Forward.keeps_out == 0,
            "keeps_out is for the forward pass, which writes out; leave it 0",
        ),
    )

    vector = gcd(Forward.vector, access.longest_vector(dout, dq, dk, dv))
    is_near = access.are_near(Forward.q, Forward.k, Forward.v, out, dout, dq, dk, dv)
    is_mappable = Forward.is_mappable & access.are_mappable(dout, dq, dk, dv)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        if ("cu_seqlens_q" in call.given) != ("cu_seqlens_k" in call.given):
            raise ArgumentError(_BOTH_PACKED)
        _Backward(call).add_results()


def forward_of(request: AttentionBackwardRequest) -> Forward:
    """The request of the forward pass."""
    fields = attrs.fields(AttentionBackwardRequest)
    return Forward(**{x.alias: getattr(request, x.name) for x in fields})


class _Backward(Arrangement):
    def _broadcast(self, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        """Heads of k and v that are broadcast are a group. Nothing else is summed over."""
        spread = super()._broadcast(arrays)
        if all(math.prod(arrays[name].shape[-3:-2]) == 1 for name in "kv"):
            spread |= {name: _one_head(spread[name]) for name in "kv"}
        for name, array in arrays.items():
            if math.prod(spread[name].shape[:-2]) != math.prod(array.shape[:-2]):
                raise self._refusal(f"expand {name} to {spread[name].shape}, and sum its gradient")
        return spread

    def add_results(self) -> None:
        """Binds what the forward pass gave, and the gradients."""
        call, (q, v) = self._call, (self._tensors[name] for name in "qv")
        self._fields |= {"total_q": q.shape[1], "total_k": v.shape[1]}
        for name in ("out", "dout"):
            array = call.shaped(name, *self._q_shape[:-1], v.shape[3])
            self._tensors[name] = self._as_bshd(name, array, self._is_packed)

        batch, rows, lse = call.sizes["b"], (q.shape[2], q.shape[1]), call.array("lse")
        if not (self._is_bhsd and lse.shape == self._q_shape[:-1]):
            lse = call.shaped("lse", *(() if self._is_packed else (batch,)), *rows)
            lse = broadcast_to("lse", lse, (batch, *rows))
        self._tensors["lse"] = lse
        for name in ("dq", "dk", "dv"):
            self._add_result(name, self._given[primal(name)].shape, q.dtype)


def _one_head(tensor: Tensor) -> Tensor:
    if len(tensor.shape) < 3:
        return tensor
    return tensor.view((*tensor.shape[:-3], 1, *tensor.shape[-2:]), tensor.strides)
