"""Finds attention in a graph of Dynamo's, and replaces it.

What can be served depends on autocast and on which gradients are wanted. So each call is replaced
by a stand-in, which decides while AOTAutograd traces it, and so leaves no trace of its own.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import rocke
import rocke_family_attention as family
from rocke_torch._arguments import HALVES
from rocke_torch._attention import scaled_dot_product_attention, with_four_axes
from rocke_torch._backend._report import Decision, source_of
from rocke_torch._bridge import arch_of, in_forward_mode
from rocke_torch._fake import size_hint

_NAME = "scaled_dot_product_attention"
_ATEN = torch.ops.aten.scaled_dot_product_attention
_SPELLINGS = (functional.scaled_dot_product_attention, _ATEN, _ATEN.default)


def replace_attention(graph: Graph, emulate: str | None, decisions: dict[object, Decision]) -> None:
    """`decisions` is filled in when the graph is traced."""
    for node in graph.nodes:
        if node.target in _SPELLINGS:
            node.target = _stand_in(node, emulate, decisions, _example(node))
        elif node.target is functional.multi_head_attention_forward:
            node.target = _calling(node.target, _stand_in(node, emulate, decisions, None))


def backward_attention(graph: Graph) -> Iterator[Decision]:
    for node in graph.find_nodes(op="call_function", target=torch.ops.rocke.sdpa_backward.default):
        yield _decision("backward", node, None)


def _decision(direction: str, node: Node, reason: str | None) -> Decision:
    return Decision(
        direction=direction,
        operations=("attention",),
        is_replaced=reason is None,
        reason=reason,
        source=source_of(node),
    )


def _stand_in(
    node: Node, emulate: str | None, decisions: dict[object, Decision], expected: Tensor | None
) -> Callable[..., Tensor]:
    is_saved = expected is not None and expected.requires_grad and not _is_special(expected)
    may_be_written = is_saved and _may_be_written(node)
    traced = map_arg((node.args, node.kwargs), _example)

    def attend(*arguments: Any, **options: Any) -> Tensor:
        try:
            _require_support(emulate, *arguments, **options)
        except rocke.RockeError as error:
            decisions[node] = _decision("forward", node, " ".join(str(error).split()))
            return functional.scaled_dot_product_attention(*arguments, **options)
        decisions[node] = _decision("forward", node, None)
        # Our backward pass reads the inputs and the result. That of PyTorch's unfused attention
        # reads copies, so a program may write to them.
        if is_saved:
            arguments = tuple(map(_safe_from_writes, arguments, traced[0]))
            options = {name: _safe_from_writes(x, traced[1][name]) for name, x in options.items()}
        out = scaled_dot_product_attention(*arguments, **options, emulate=emulate)
        if may_be_written:
            out = out.clone()
        return out if expected is None else _laid_out_like(expected, out)

    return attend


def _example(node: Node) -> Any:
    """Its value as Dynamo left it, after all the writes of the graph."""
    return node.meta.get("example_value")


def _may_be_written(node: Node) -> bool:
    """By the graph, or by whoever gets it. Autograd misses a write to a view that it returns."""
    result, outputs = _example(node), map(_example, node.graph.output_node().all_input_nodes)
    return result._version > 0 or any(
        isinstance(each, Tensor) and torch._C._is_alias_of(each, result) for each in outputs
    )


def _safe_from_writes(value: Any, example: Any) -> Any:
    """A copy, if the graph has writes to it still to come."""
    is_counted = isinstance(example, Tensor) and not example.is_inference()
    is_written = is_counted and isinstance(value, Tensor) and example._version > value._version
    return value.clone() if is_written else value


def _calling(function: Any, attend: Callable[..., Tensor]) -> Callable[..., Any]:
    """A copy of the function in which PyTorch's attention means `attend`.

    Dynamo keeps the body of `nn.MultiheadAttention` as one node.
    """
    names = {**function.__globals__, _NAME: attend}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = __name__  # FX would look torch's own up by its name.
    names[function.__name__] = copy  # It calls itself again under a torch function mode.
    return copy


def _laid_out_like(expected: Tensor, out: Tensor) -> Tensor:
    """The graph was traced with PyTorch's strides, and may take views that need them."""
    order = sorted(range(out.dim()), key=lambda axis: -size_hint(expected.stride(axis)))
    if out.permute(order).is_contiguous():
        return out
    return out.permute(order).contiguous().permute([order.index(n) for n in range(out.dim())])


def _require_support(
    emulate: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    """Raises the reason why rocKE's matrix kernels cannot take the call."""
    tensors = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    arch = arch_of(query.device, emulate)
    if in_forward_mode() or any(map(_is_special, tensors)):
        raise rocke.UnsupportedError("its tensors are nested, of a subclass, or under torch.func")
    kernels = torch.backends.cuda
    if not (
        kernels.flash_sdp_enabled()
        or kernels.mem_efficient_sdp_enabled()
        or kernels.cudnn_sdp_enabled()
    ):
        raise rocke.UnsupportedError("sdpa_kernel allows no fused kernel")
    needs_gradient = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    if any(needs_gradient[3:]):
        raise rocke.UnsupportedError("its mask requires a gradient")
    q, k, v, mask, _ = with_four_axes(query, key, value, attn_mask, enable_gqa)
    if q.dtype not in HALVES:
        raise rocke.UnsupportedError(f"it is of {q.dtype}, and not fp16 or bf16")
    if k.shape[:3] != v.shape[:3]:
        raise rocke.UnsupportedError("its keys and values have different numbers of heads")

    problem = {
        "batch": size_hint(q.shape[0]),
        "nhead_q": size_hint(q.shape[1]),
        "nhead_k": size_hint(k.shape[1]),
        "seqlen_q": size_hint(q.shape[2]),
        "seqlen_k": size_hint(k.shape[2]),
        "hdim_q": int(q.shape[3]),  # The graph is then compiled for this size alone.
        "hdim_v": int(v.shape[3]),
        "dtype": q.dtype,
        "causal": "top_left" if is_causal else None,
        "scale": None if scale is None else float(scale),
        "inputs": "" if mask is None else f"mask:{mask.dtype}",
        "arch": arch,
    }
    kinds = family.AttentionRequest, family.AttentionBackwardRequest
    for kind in kinds[: 1 + any(needs_gradient)]:
        if rocke.dispatch(kind(**problem)).candidate == "scalar":
            features = max(problem["hdim_q"], problem["hdim_v"])
            raise rocke.UnsupportedError(f"only the slow, scalar kernel takes {features} features")


def _is_special(tensor: Tensor) -> bool:
    is_wrapped = is_traceable_wrapper_subclass(tensor) or is_functorch_wrapped_tensor(tensor)
    return bool(tensor.is_nested or is_wrapped)
