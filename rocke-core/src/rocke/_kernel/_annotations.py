"""Reads a function's parameters as a signature's tensors and scalars, and as constants."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rocke._dtypes import dtype_name
from rocke._errors import ArgumentError, PluginError
from rocke._trace._types import DType as DslType
from rocke.family import DType, Flag, Float, In, Int, Signature, Size
from rocke.family._declarations import RESERVED
from rocke.family._tracing import place_of
from rocke.ir import f32, i32, i64

_FLOATS = ("fp32", "fp16", "bf16")
"""The types of a tensor whose annotation names none."""

_RANGES = {int: 31, i32: 31, i64: 63}


_CALL_KEYWORDS = ("arch", "stream", "workspace")
_OWN_NAMES = (*RESERVED, "alignment", "dtype", "waves", "work_tiles")


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    """They may be text, which names the variables of the functions that are defining it."""
    code, outer = inspect.unwrap(function).__code__, dict[str, Any]()
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if any(each is code for each in frame.f_code.co_consts):
            code, outer = frame.f_code, {**frame.f_locals, **outer}
        frame = frame.f_back
    try:
        return inspect.get_annotations(function, locals=outer, eval_str=True)
    except NameError as error:
        raise PluginError(f"an annotation cannot be read: {error}") from None


def _tensor_hint(hint: Any) -> tuple[type[In], str, tuple[Any, ...]] | None:
    """The class, the axes and the types of `In["m k", f16, bf16]`, or of that `| None`."""
    for each in (hint, *typing.get_args(hint)):
        match typing.get_args(each):
            case [type() as kind, [str(axes), *dtypes]] if issubclass(kind, In):
                return (
                    kind,
                    axes,
                    tuple(x for y in dtypes for x in (y if type(y) is tuple else [y])),
                )
    return None


def _scalar(parameter: inspect.Parameter, hint: Any) -> Any:
    default = None if parameter.default is parameter.empty else parameter.default
    kind = type(default) if hint is None else hint
    if kind in (float, f32):
        return Float(default if default is None else float(default))
    if kind is bool:
        return Flag(default)
    if bits := _RANGES.get(kind):
        return Int(default, at_least=-(2**bits), at_most=2**bits - 1)
    if parameter.name in ("self", "cls"):
        raise PluginError("a kernel is no method; make it a static one, or define it in a method")
    raise PluginError(
        f"annotate {parameter.name} as a tensor, such as In['m k', f16], or as an int, i64, float "
        "or bool; or put it after a `*`, to make it a constant"
    )


def _declarations(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Scalars and sizes come first, so that any tensor may use them.

    A tensor that has the name of an axis, or one of rocKE's own, is declared with a `_` after it.
    """
    hints, tensors, scalars = _hints(function), dict[str, In](), dict[str, Any]()
    shared: dict[tuple[Any, ...], DType] = {}
    for name, parameter in (parameters := inspect.signature(function).parameters).items():
        if name in _CALL_KEYWORDS or name.startswith("_"):
            raise PluginError(f"calls have their own use for the name {name!r}; use another")
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise PluginError(f"{parameter} is no plain parameter; give each a name of its own")
        if not (found := _tensor_hint(hints.get(name))):
            scalars[name] = _scalar(parameter, hints.get(name))
            continue
        kind, axes, dtypes = found
        dtype = dtypes[0] if len(dtypes) == 1 else shared.get(dtypes)
        if dtype is None:
            words = In("", dtypes=dtypes or _FLOATS).dtypes
            dtype = shared[dtypes] = DType(words, option=kind.is_output or None)
            yield f"{name}_dtype" if len(shared) > 1 or "dtype" in parameters else "dtype", dtype
        is_optional = parameter.default is None or type(None) in typing.get_args(hints[name])
        dtype = dtype if isinstance(dtype, DType | DslType) else dtype_name(dtype)
        tensors[name] = kind(axes, dtype=dtype, optional=is_optional, keyword=name)

    if not any(tensor.is_output for tensor in tensors.values()):
        raise PluginError("it writes nothing; annotate a parameter as Out[...] or InOut[...]")
    every = {axis for tensor in tensors.values() for axis in tensor.axes}
    for name, scalar in scalars.items():
        is_axis = name in every and isinstance(scalar, Int)
        yield name, Size(scalar.default, option=True) if is_axis else scalar
    inputs = [x for x in tensors.values() if not (x.is_optional or x.is_output) or x.is_partial]
    plain = (axis for x in inputs for axis in x.axes if axis not in (*x.groups, *x.constants))
    yield from ((axis, Size()) for axis in dict.fromkeys(plain) if axis not in scalars)
    taken = {*every, *_OWN_NAMES, *(x for y in tensors.values() for x, _ in y.groups.values())}
    yield from ((name + "_" * (name in taken), tensor) for name, tensor in tensors.items())


def signature_of(function: Callable[..., Any]) -> type[Signature]:
    def fill(body: Mapping[str, Any]) -> None:
        body["__doc__"] = inspect.getdoc(function) or function.__name__  # type: ignore[index]
        body["__module__"] = function.__module__  # type: ignore[index]
        body.update_in_order(_declarations(function))  # type: ignore[attr-defined]

    try:
        return types.new_class(function.__name__, (Signature,), exec_body=fill)
    except (PluginError, ArgumentError) as error:
        raise PluginError(f"{place_of(function)}: {error}") from None
