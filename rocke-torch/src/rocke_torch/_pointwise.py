"""The pointwise functions. One op serves them all, and its gradients are formulas too.

The op's `function` is a formula; or the name of one of the family's functions, and then `call` has
that function's keywords, as in `input=x0,other=n0`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rocke
import rocke_family_elementwise as family
from rocke.formula import Traced
from rocke_torch._arguments import namesake
from rocke_torch._derivatives import derivative
from rocke_torch._op import Gradient, Named, Op

_TENSORS, _NUMBERS = ("x0", "x1", "x2", "x3"), ("n0", "n1", "n2", "n3")
_OPERANDS = (*_TENSORS, *_NUMBERS)
_from_text = functools.lru_cache(maxsize=1024)(family.pointwise)


@functools.cache
def _keywords(call: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in call.split(","))


def _bound(call: str, operands: Named) -> Named:
    """What is no operand is a word, such as GELU's `approximate`."""
    return {name: operands.get(word, word) for name, word in _keywords(call).items()}


def _run(*, function: str, call: str | None = None, out_dtype: Any = None, **named: Any) -> Any:
    operands = {x: value for x in _OPERANDS if (value := named.pop(x, None)) is not None}
    for name in _NUMBERS:  # Only the kind of a symbolic number matters to the result's form.
        if not isinstance(operands.get(name, 0), int | float):
            operands[name] = 1.0 if isinstance(operands[name], torch.SymFloat) else 1
    if call is None:
        return _from_text(function)(*operands.values(), out_dtype=out_dtype, **named)
    named |= {"dtype": out_dtype} if function == "cast" else {}
    return getattr(family, function)(**_bound(call, operands), **named)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """At a tie, all of the gradient goes to the input."""
    input = input if min is None else family.where(input < min, min, input)
    return input if max is None else family.where(input > max, max, input)


@functools.cache
def _formula(function: str, call: str) -> str:
    """That of a call of one of the family's functions."""
    own: Any = {"cast": lambda input: input, "clamp": _clamp}.get(function) or getattr(
        family, function
    )
    names = [name for name in _OPERANDS if name in _keywords(call).values()]
    traced = family.pointwise(lambda *xs: own(**_bound(call, dict(zip(names, xs, strict=True)))))
    return traced.formula(*("tensor" if name in _TENSORS else "float" for name in names))


def _save(tensors: Named, options: Named, result: Tensor) -> None:
    """Keeps only the tensors that a derivative reads."""
    text, call, power = options["function"], options.get("call"), options.get("n0")
    is_plain = type(power) in (int, float) and power in (2, 3, 0.5, -0.5, -1, -2)
    if is_plain and (text, call) == ("pow", "input=x0,exponent=n0"):
        text = f"x0 ** {power}"
    elif call:
        text = _formula(text, call)
    needed = (name for name, x in tensors.items() if x is not None and x.requires_grad)
    options["derivatives"] = found = {name: derivative(text, name) for name in needed}
    for name in _TENSORS:
        if not any(name in each for each in found.values()):
            tensors[name] = None


def _gradient(text: str, saved: Named, grad: Tensor) -> Any:
    """Autograd sums it over what was broadcast, and converts it to the operand's type."""
    if text == "grad":
        return grad
    if len(read := ["grad", *(name for name in _TENSORS if name in text)]) > len(_TENSORS):
        raise rocke.UnsupportedError(
            f"the gradient of {saved['function']!r:.80} reads four tensors beside the result's "
            "gradient, and a kernel has three; split the function in two, or detach its inputs"
        )
    names, given = dict(zip(read, _TENSORS, strict=False)), {**saved, "grad": grad}
    return _APPLY(
        function=re.sub(r"\b(grad|x\d)\b", lambda name: names[name[0]], text),
        **{own: given[name] for name, own in names.items()},
        **{name: saved.get(name) for name in (*_NUMBERS, "emulate", "arch")},
    )


def _backward(saved: Named, needed: set[str], grad: Tensor) -> Named:
    return {name: _gradient(saved["derivatives"][name], saved, grad) for name in needed}


_OPTIONAL = ", ".join(
    [*(f"Tensor? {name}" for name in _TENSORS[1:]), *(f"Scalar? {name}" for name in _NUMBERS)]
)
_LAST = f"{_OPTIONAL}, str? call, ScalarType? out_dtype, str? emulate, str? arch"
_APPLY = Op("apply", _run, f"Tensor x0, str function, {_LAST}", gradient=Gradient(_save, _backward))
_APPLY_OUT = Op("apply_out", _run, f"Tensor x0, Tensor(a!) out, str function, {_LAST}", "()")


def _kind(name: str, operand: Any) -> str:
    if isinstance(operand, Tensor):
        return "tensor"
    if isinstance(operand, (float, torch.SymFloat, np.floating)):
        return "float"
    if isinstance(operand, (int, torch.SymInt, np.integer, np.bool_)):
        return "bool" if isinstance(operand, (bool, np.bool_)) else "int"
    raise rocke.ArgumentError(
        f"{name} is a {type(operand).__name__}; pass a torch tensor or a number"
    )


def _placed(operands: Sequence[Any], kinds: Sequence[str]) -> Named:
    """The operands in their order, by the op's names for them."""
    count, placed = kinds.count("tensor"), {}
    if not 0 < count <= len(_TENSORS) or len(kinds) - count > len(_NUMBERS):
        raise rocke.ArgumentError(
            f"there are {count} tensors and {len(kinds) - count} numbers; pass 1 to 4 tensors, and "
            "up to 4 numbers"
        )
    tensors, numbers = list(_TENSORS), list(_NUMBERS)
    for operand, kind in zip(operands, kinds, strict=True):
        name = (tensors if kind == "tensor" else numbers).pop(0)
        placed[name] = operand.item() if isinstance(operand, np.generic) else operand
    return placed


def _applied(out: Tensor | None, **named: Any) -> Any:
    if out is None:
        return _APPLY(**named)
    _APPLY_OUT(out=out, **named)
    return out


def _namesake(function: Callable[..., Any]) -> Callable[..., Any]:
    name, parameters = function.__name__, inspect.signature(function).parameters
    words = [x for x in parameters if parameters[x].annotation.startswith("str") and x != "arch"]
    names_in_order, optional = (
        list(parameters),
        [x for x in parameters if parameters[x].default is None],
    )

    def body(*, out: Any, arch: Any, emulate: Any, dtype: Any = None, **given: Any) -> Any:
        if any(isinstance(value, Traced) for value in given.values()):
            return function(**given)
        known = [
            x for x in names_in_order if x in given and (given[x] is not None or x not in optional)
        ]
        names = [x for x in known if x not in words]
        operands = _placed([given[x] for x in names], [_kind(x, given[x]) for x in names])
        call = [f"{x}={own}" for x, own in zip(names, operands, strict=True)]
        call += [f"{x}={given[x]}" for x in known if x in words]
        return _applied(
            out, function=name, call=",".join(call), out_dtype=dtype, arch=arch, emulate=emulate,
            **operands,
        )  # fmt: skip

    return namesake(function, body)


_USERS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serial = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _users_formula(key: str, kinds: str) -> str:
    """The key is text, so that `torch.compile` guards on it, and tells two functions apart."""
    return str(_USERS[key].formula(*kinds.split()))


class Pointwise:
    """A user's function of single elements, as `pointwise` makes one."""

    def __init__(self, function: Callable[..., Any] | str) -> None:
        self._key = f"function {next(_serial)}"
        self._function = _USERS[self._key] = family.pointwise(function)

    def __call__(
        self, *operands: Any, out: Tensor | None = None, out_dtype: Any = None,
        arch: str | None = None, emulate: str | None = None,
    ) -> Any:  # fmt: skip
        if any(isinstance(operand, Traced) for operand in operands):
            return self._function(*operands)
        kinds = [_kind("an operand", operand) for operand in operands]
        # Dynamo cannot ask for the type of an assumed constant, but can for a text made from one.
        placed, text = _placed(operands, kinds), _users_formula(self._key, " ".join(kinds)).strip()
        return _applied(
            out, function=text, out_dtype=out_dtype, arch=arch, emulate=emulate, **placed
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def pointwise(function: Callable[..., Any] | str) -> Pointwise:
    """As `rocke_family_elementwise.pointwise`, with autograd. Call it outside `torch.compile`."""
    return Pointwise(function)


abs = _namesake(family.abs)
add = _namesake(family.add)
cast = _namesake(family.cast)
ceil = _namesake(family.ceil)
clamp = _namesake(family.clamp)
cos = _namesake(family.cos)
div = _namesake(family.div)
erf = _namesake(family.erf)
exp = _namesake(family.exp)
exp2 = _namesake(family.exp2)
expm1 = _namesake(family.expm1)
floor = _namesake(family.floor)
gelu = _namesake(family.gelu)
leaky_relu = _namesake(family.leaky_relu)
log = _namesake(family.log)
log1p = _namesake(family.log1p)
log2 = _namesake(family.log2)
maximum = _namesake(family.maximum)
minimum = _namesake(family.minimum)
mul = _namesake(family.mul)
neg = _namesake(family.neg)
pow = _namesake(family.pow)
reciprocal = _namesake(family.reciprocal)
relu = _namesake(family.relu)
round = _namesake(family.round)
rsqrt = _namesake(family.rsqrt)
sigmoid = _namesake(family.sigmoid)
silu = _namesake(family.silu)
sin = _namesake(family.sin)
softplus = _namesake(family.softplus)
sqrt = _namesake(family.sqrt)
square = _namesake(family.square)
sub = _namesake(family.sub)
tanh = _namesake(family.tanh)
trunc = _namesake(family.trunc)
where = _namesake(family.where)
