"""Finds matrix products and their epilogues in a graph of ATen ops, and replaces them.

Such a graph comes from AOTAutograd. Every spelling has become the same few ops, autocast has
become casts, and mutation has become new values; only its inputs may still be written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import Factory, define
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import rocke
from rocke_torch._arguments import FLOATS, HALVES
from rocke_torch._backend._report import Decision, source_of
from rocke_torch._bridge import arch_of

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_WITH_VECTORS = (aten.mv.default, aten.addmv.default, aten.dot.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_ACTIVATIONS = {aten.relu.default: "relu", aten.gelu.default: "gelu", aten.silu.default: "silu"}
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_STEPS = (*_ACTIVATIONS, aten.add.Tensor, *_SCALINGS)
_STAGES = ("bias", "activation", "residual", "output_scale")
"""In the order in which the kernel applies them."""


class _DeclinedError(Exception):
    """With the reason."""


def replace_products(graph: Graph, direction: str, emulate: str | None) -> Iterator[Decision]:
    for node in list(graph.nodes):
        if node.target not in (*_PRODUCTS, *_WITH_VECTORS):
            continue
        reason: str | None
        try:
            fusion = _Fusion.of(node, emulate)
        except (_DeclinedError, rocke.RockeError) as error:
            operations, is_replaced, reason = [_name(node)], False, str(error)
        else:
            operations, is_replaced, reason = fusion.operations, True, fusion.grow()
            fusion.replace(emulate)
        yield Decision(
            direction=direction,
            operations=tuple(operations),
            is_replaced=is_replaced,
            reason=reason,
            source=source_of(node),
        )


@define
class _Fusion:
    """A product, and the nodes after it that its kernel takes over. Each feeds only the next."""

    a: Node
    b: Node
    nodes: list[Node]
    operations: list[str]
    epilogue: dict[str, Any] = Factory(dict)

    @classmethod
    def of(cls, product: Node, emulate: str | None) -> _Fusion:
        if product.target in _WITH_VECTORS:
            raise _DeclinedError("a product with a vector has no use for the matrix units")
        *addend, a, b = product.args
        for value in map(_value, (a, b)):
            arch_of(value.device, emulate)
            if value.dtype not in HALVES or value.layout != torch.strided:
                raise _DeclinedError(f"it is of {value.dtype}, and not dense fp16 or bf16")
        if any(factor != 1 for factor in product.kwargs.values()):
            raise _DeclinedError("alpha or beta is not 1")
        fusion = cls(a, b, [product], [_name(product).replace("addmm", "mm").replace("baddb", "b")])
        if addend:
            fusion._add(*fusion._addend(addend[0], product))
        return fusion

    def grow(self) -> str | None:
        """Takes all that it can. Gives the reason if it stops short of an op that it knows."""
        while path := _path_to_step(self.nodes[-1]):
            try:
                self._take(path)
            except _DeclinedError as error:
                return f"{_name(path[-1])} is not fused: {error}"
        return None

    def _take(self, path: list[Node]) -> None:
        step, chain = path[-1], [self.nodes[-1], *path[:-1]]
        if any(len(node.users) > 1 for node in chain):
            raise _DeclinedError("its input has another use, or the backward pass needs it")
        before, after = _value(chain[-1]), _value(step)
        if after.dtype not in FLOATS:
            raise _DeclinedError(f"it promotes the result to {after.dtype}")
        if not (_are_equal(after.shape, before.shape) and _is_dense(after)):
            raise _DeclinedError("it changes the shape or the strides of the result")
        if _writes_between(self.nodes[0], step):
            raise _DeclinedError("a tensor is written between the two")
        self._add(*self._stage(step, chain[-1]))
        self.nodes += path

    def _add(self, stage: str, value: Any) -> None:
        if late := [name for name in _STAGES[_STAGES.index(stage) :] if name in self.epilogue]:
            raise _DeclinedError(f"the kernel has no {stage} after its {late[-1]}")
        self.epilogue[stage] = value
        self.operations.append(value if stage == "activation" else stage)

    def _stage(self, step: Node, running: Node) -> tuple[str, Any]:
        if step.target in _ACTIVATIONS:
            is_tanh = step.kwargs.get("approximate") == "tanh"
            return "activation", _ACTIVATIONS[step.target] + "_tanh" * is_tanh
        other = step.args[1] if step.args[0] is running else step.args[0]
        if step.target in _SCALINGS:
            if _name(step) == "div" and step.args[0] is not running:
                raise _DeclinedError("the product is the divisor")
            if not isinstance(other, int | float) or not 2.0**-100 < abs(other) < 2.0**100:
                raise _DeclinedError("the factor is not a constant number of ordinary size")
            return "output_scale", 1 / other if _name(step) == "div" else float(other)
        if other is running or step.kwargs.get("alpha", 1) != 1:
            raise _DeclinedError("it adds a multiple")
        return self._addend(other, running)

    def _addend(self, addend: Any, running: Node) -> tuple[str, Node]:
        value, result, columns = _value(addend), _value(running), _value(self.b).shape[-1]
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.dim():
            raise _DeclinedError("it adds a scalar or a sparse tensor")
        if value.dtype not in FLOATS:
            raise _DeclinedError(f"it adds {value.dtype}")
        is_row = _are_equal(value.shape, [*[1] * (value.dim() - 1), columns])
        is_whole = _are_equal(value.shape, result.shape)
        if is_row and not (is_whole and self.epilogue):
            return "bias", addend
        if is_whole:
            return "residual", addend
        raise _DeclinedError(f"it broadcasts {tuple(value.shape)} to {tuple(result.shape)}")

    def replace(self, emulate: str | None) -> None:
        """Where the last node stands, since all that the kernel reads exists by then."""
        last, epilogue = self.nodes[-1], dict(self.epilogue)
        graph = last.graph
        with graph.inserting_before(last):
            if "bias" in epilogue and _value(epilogue["bias"]).dim() > 1:
                epilogue["bias"] = graph.call_function(aten.flatten.using_ints, (epilogue["bias"],))
            views = [node for node in self.nodes if node.target in _VIEWS]
            if "residual" in epilogue and views:
                axes = [*((self.a, n) for n in range(_value(self.a).dim() - 1)), (self.b, -1)]
                shape = [_size(node, axis) for node, axis in axes]
                arguments = epilogue["residual"], shape
                epilogue["residual"] = graph.call_function(aten.reshape.default, arguments)
            options = {**epilogue, "out_dtype": _value(last).dtype, "emulate": emulate}
            result = graph.call_function(torch.ops.rocke.gemm.default, (self.a, self.b), options)
            if views:  # Autograd must not see a view: it would forbid writing to the result.
                result = graph.call_function(aten._unsafe_view.default, (result, views[-1].args[1]))
        last.replace_all_uses_with(result, propagate_meta=True)
        for node in reversed(self.nodes):
            graph.erase_node(node)


def _path_to_step(node: Node) -> list[Node]:
    """To an op that could be part of an epilogue, by way of those that move no element."""
    for user in node.users:
        if user.target in _STEPS:
            return [user]
        is_copy = user.target is aten.clone.default and _is_dense(_value(user))
        if (user.target in _VIEWS or is_copy) and (rest := _path_to_step(user)):
            return [user, *rest]
    return []


def _writes_between(first: Node, last: Node) -> bool:
    while (first := first.next) is not last:
        if getattr(getattr(first.target, "_schema", None), "is_mutable", False):
            return True
    return False


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _value(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument


def _size(node: Node, axis: int) -> int | Node:
    if isinstance(size := _value(node).shape[axis], int):
        return size
    return node.graph.call_function(aten.sym_size.int, (node, axis))


def _are_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """For every size that a dynamic graph can be given. It adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in pairs)


def _is_dense(value: Tensor) -> bool:
    step = 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1], strict=True):
        if not (_are_equal([size], [1]) or _are_equal([stride], [step])):
            return False
        step = step * size
    return True
