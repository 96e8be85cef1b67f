"""From a user's arrays to the backward request that they pose."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rocke import ArgumentError
from rocke.plugin import Call, Tensor, choices
from rocke_family_attention._arrays import Binding
from rocke_family_attention._backward._problem import INPUTS, RESULTS
from rocke_family_attention._backward._request import AttentionBackwardRequest, backward_of
from rocke_family_attention._tensors import FLOATS, known_dtype, primal

_SETTINGS = ("layout", "causal", "window_left", "window_right", "scale", "softcap", "dropout_p")
_OPTIONS = (*_SETTINGS, *INPUTS, *RESULTS, "max_seqlen_q", "max_seqlen_k", "enable_gqa")


def bind(
    planned: AttentionBackwardRequest | None,
    arch: str,
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Any],
) -> Call:
    """The options are the forward call's, and `dq`, `dk` and `dv` to write into."""
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentError(
                f"attention_backward has no option {name!r}; {choices(name, _OPTIONS)}"
            )
    settings = {name: getattr(planned, name) for name in _SETTINGS} if planned else {}
    settings |= {name: options[name] for name in _SETTINGS if name in options}
    given = {name: value for name, value in options.items() if value is not None}
    if ("cu_seqlens_q" in given) != ("cu_seqlens_k" in given):
        raise ArgumentError("cu_seqlens_q and cu_seqlens_k go together; pass both or neither")
    binding = _Backward(settings, {**given, **tensors})
    binding.add_forward_results()
    results = tuple(map(binding.add_gradient, RESULTS))
    return Call(
        request=backward_of(binding.request(arch)),
        tensors=binding.tensors,
        outputs=frozenset(RESULTS),
        result=results,
        before=binding.before,
    )


class _Backward(Binding):
    def _broadcast(self, tensors: dict[str, Tensor], shapes: str) -> dict[str, Tensor]:
        """Heads of k and v that are broadcast are a group. Nothing else is summed over."""
        spread = super()._broadcast(tensors, shapes)
        if all(tensors[name].shape[-3:-2] in ((), (1,)) for name in "kv"):
            spread |= {name: _one_head(spread[name]) for name in "kv"}
        for name, tensor in tensors.items():
            if math.prod(spread[name].shape[:-2]) != math.prod(tensor.shape[:-2]):
                raise ArgumentError(
                    f"{shapes}; expand {name} to {spread[name].shape}, and sum its gradient"
                )
        return spread

    def add_forward_results(self) -> None:
        q, v = self.tensors["q"], self.tensors["v"]
        known_dtype("the backward pass's dtype", q.dtype, FLOATS)
        self._require_type("k", v)
        self._details |= {"total_q": q.shape[1], "total_k": v.shape[1]}
        for name in ("out", "dout"):
            tensor = self._exactly(name, *self._q_shape[:-1], v.shape[3])
            self._require_type(name, tensor)
            self.tensors[name] = self._as_bshd(name, tensor, self._is_packed)

        rows, lse = (q.shape[2], q.shape[1]), self._tensor("lse")
        if self._is_bhsd and lse.shape == self._q_shape[:-1]:
            missing = max(0, 2 - len(lse.shape))
            lse = lse.view((1,) * missing + (*lse.shape, 1), (0,) * missing + (*lse.strides, 0))
            lse = self._one_batch_axis(lse)
            self.tensors["lse"] = lse.view(lse.shape[:3], lse.strides[:3])
        else:
            lse = self._exactly("lse", *(() if self._is_packed else (self._batch,)), *rows)
            self.tensors["lse"] = self._spread("lse", lse, (self._batch, *rows))

    def add_gradient(self, name: str) -> Tensor:
        like = self._given[primal(name)]
        given = self._given[name] if name in self._given else like.empty(like.shape, like.dtype)
        tensor = self._add_written(name, given, like.shape)
        self._require_type(name, tensor)
        return tensor

    def _require_type(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype != (dtype := self.tensors["q"].dtype):
            raise ArgumentError(f"q is {dtype} and {name} is {tensor.dtype}; use one type")


def _one_head(tensor: Tensor) -> Tensor:
    if len(tensor.shape) < 3:
        return tensor
    return tensor.view((*tensor.shape[:-3], 1, *tensor.shape[-2:]), tensor.strides)
