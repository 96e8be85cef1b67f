"""Makes a torch op of a function that ends in `rocke.run`. Its fake runs the same function.

torch's layers around a custom op cost several times what a launch does. So `Op` goes through them
only if something may be watching: a compiler, a mode, a transform, a subclass or the profiler.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

import rocke
from rocke_torch._arguments import read_argument
from rocke_torch._bridge import call
from rocke_torch._fake import FakeCaller

Named = dict[str, Any]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_EXACT_TYPES = {
    "Tensor": _PLAIN_TYPES,
    "SymInt": (int,),
    "SymInt[]": (tuple,),
    "float": (float,),
    "bool": (bool,),
    "Scalar": (int, float, bool),
    "str": (str,),
    "ScalarType": (torch.dtype,),
}
_KEYS, _KEY = torch._C.DispatchKeySet, torch._C.DispatchKey
_USUAL_KEYS = (_KEYS(_KEY.BackendSelect) | _KEYS(_KEY.ADInplaceOrView)).raw_repr()


def is_unwatched() -> bool:
    """Whether the dispatcher would do nothing with a call on plain tensors but run it."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or profiler._is_profiler_enabled
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values. The dispatcher works out what torch has put off."""
    return type(tensor) in _PLAIN_TYPES and not (
        tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    )


class Gradient(NamedTuple):
    """An op's derivative.

    Attributes:
        save: Given the op's tensors, its options and its result, it changes the tensors to
            those that `backward` needs.
        backward: From those and the options, the names of the arguments that need a gradient, and
            the result's gradients (None for zeros), it gives the arguments' gradients by name.
    """

    save: Callable[[Named, Named, Any], None]
    backward: Callable[..., Named]


class Op:
    """`torch.ops.rocke.<name>`. Call it by keyword, with values in any form that a user may give.

    Args:
        function: It takes the parameters by name, but for `emulate`.
        parameters: As in a schema. The optional ones at the end default to None.
        prepare: Changes the arguments in place while they are still torch's tensors.
        guards_order: As for `FakeCaller`. It costs a second graph whenever two sizes change order.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: str,
        results: str = "Tensor",
        *,
        prepare: Callable[[Named], None] | None = None,
        gradient: Gradient | None = None,
        guards_order: bool = False,
    ) -> None:
        self._name, self._function, self._results = name, function, results
        self._prepare, self._gradient = prepare, gradient
        declared = parameters.split(", ")
        kinds = {each.split()[1]: each.split()[0] for each in declared}
        self.names, self._writes = tuple(kinds), tuple(x for x in kinds if "!" in kinds[x])
        self._kinds = {x: kind.partition("(")[0].rstrip("?") for x, kind in kinds.items()}
        self._tensors = tuple(x for x in kinds if self._kinds[x] == "Tensor")
        self._exact = {
            x: _EXACT_TYPES.get(self._kinds[x], ()) + (NoneType,) * kind.endswith("?")
            for x, kind in kinds.items()
        }
        # torch 2.11 fails on a written tensor that the dispatcher dropped for having its default.
        required = max(n for n, each in enumerate(declared) if "?" not in each or "!" in each) + 1
        listed = ", ".join([*declared[:required], *(f"{x}=None" for x in declared[required:])])
        schema = f"({listed}) -> {results}"
        op = torch.library.custom_op(
            f"rocke::{name}", self._kernel, mutates_args=self._writes, schema=schema
        )
        on_fakes = FakeCaller({*self._tensors} - {*self._writes}, guards_order)
        op.register_fake(lambda *arguments: self._run(self._named(arguments), on_fakes))
        if not self._writes:  # torch takes no formula for those
            op.register_autograd(self._backward, setup_context=self._setup_context)
        self._overload = getattr(torch.ops.rocke, name).default
        methods = {"forward": self._forward, "backward": self._backward}
        function_class: Any = type(f"rocke_{name}_", (torch.autograd.Function,), methods)
        # `Function.apply` adds a Python layer for transforms, which never come this way.
        self._apply = vars(torch._C._FunctionBase)["apply"].__get__(None, function_class)

    def __call__(self, /, **named: Any) -> Any:
        first, is_direct = named[self.names[0]], is_unwatched()
        for name, value in named.items():
            if type(value) not in self._exact[name]:
                kind, may_be_number = self._kinds[name], NoneType in self._exact[name]
                named[name] = value = read_argument(name, value, kind, first, may_be_number)
            if is_direct and value is not None and name in self._tensors:
                is_direct = is_plain(value)
        needs_gradient = torch.is_grad_enabled() and (
            torch._C._any_requires_grad(*named.values()) and not torch.is_inference_mode_enabled()
            if is_direct
            else any(named[x].requires_grad for x in self._tensors if named.get(x) is not None)
        )
        if needs_gradient and self._writes:  # Autograd keeps no history of what an op writes.
            raise rocke.UnsupportedError(
                f"{self._name} with {' or '.join(self._writes)} has no gradient; call it under "
                "torch.no_grad(), or detach its inputs"
            )
        if not is_direct or first.is_meta or (needs_gradient and not self._gradient):
            return self._overload(*[named.get(name) for name in self.names])
        if needs_gradient:
            result = self._apply(named, *map(named.get, self._tensors))
            return list(result) if self._results == "Tensor[]" else result
        if self._writes and first.is_cpu:  # On a GPU, rocKE does this itself.
            written = [named[x] for x in self._writes if named.get(x) is not None]
            torch.autograd.graph.increment_version(written)
        return self._run(named, call)

    def _named(self, arguments: tuple[Any, ...]) -> Named:
        """The dispatcher drops the last arguments if they have their defaults."""
        return dict(itertools.zip_longest(self.names, arguments))

    def _run(self, named: Named, caller: Callable[..., Any]) -> Any:
        if self._prepare:
            self._prepare(named)
        result = caller(self._function, named[self.names[0]], named)
        if self._results == "Tensor[]":
            return list(result) if isinstance(result, tuple) else [result]
        return None if self._results == "()" else result

    def _kernel(self, *arguments: Any) -> Any:
        return self._run(self._named(arguments), call)

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        self._save(ctx, self.names, self._named(inputs), output)

    def _forward(self, ctx: Any, named: Named, *tensors: Tensor | None) -> Any:
        """The forward pass of the eager path's `autograd.Function`."""
        output = self._run(dict(named), call)
        self._save(ctx, (None, *self._tensors), named, output)
        return tuple(output) if self._results == "Tensor[]" else output

    def _save(self, ctx: Any, inputs: tuple[Any, ...], named: Named, output: Any) -> None:
        """`inputs` names what autograd was given, in order."""
        ctx.inputs = inputs
        if not self._gradient:
            ctx.shapes = {x: named[x].shape for x in self._tensors if named[x] is not None}
            return
        tensors = {name: named.pop(name, None) for name in self._tensors}
        self._gradient.save(tensors, named, output)
        ctx.names, ctx.options = tuple(tensors), named
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(self._results == "Tensor")

    def _backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needed = set(itertools.compress(ctx.inputs, ctx.needs_input_grad))
        grads = tuple(grads[0]) if isinstance(grads[0], list) else grads
        if self._gradient:
            saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.options)
            found = self._gradient.backward(saved, needed, *grads)
        else:
            refusal = torch.ops.rocke._refuse_gradient(grads, self._name)
            found = {name: refusal.expand(ctx.shapes[name]) for name in needed}
        inputs = ctx.inputs[: len(ctx.needs_input_grad)]  # The dispatcher drops last defaults.
        return tuple([found[name] if name in needed else None for name in inputs])


def _refuse_gradient(gradients: list[Tensor], name: str) -> Tensor:
    """An op, since `torch.compile` traces a backward pass even if it will never run."""
    raise rocke.UnsupportedError(
        f"rocke::{name} has no gradient; detach its inputs, or use PyTorch's own ops here"
    )


torch.library.custom_op("rocke::_refuse_gradient", _refuse_gradient, mutates_args=()).register_fake(
    lambda gradients, name: gradients[0].new_empty(())
)
