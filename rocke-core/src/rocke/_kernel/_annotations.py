"""Reads a function's parameters as a signature's tensors and scalars, and as constants."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rocke._errors import ArgumentError, PluginError
from rocke.family import DType, Flag, Float, In, Int, Signature, Size
from rocke.ir import f32, i32, i64

_FLOATS = ("fp32", "fp16", "bf16")
"""The types of a tensor whose annotation names none."""

_RANGES = {int: 31, i32: 31, i64: 63}


def constants_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The defaults of its keyword-only parameters. `inspect.Parameter.empty` stands for none."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    """They may be text, as under `from __future__ import annotations`."""
    outer = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    try:
        return inspect.get_annotations(function, locals=dict(outer), eval_str=True)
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
    raise PluginError(
        f"annotate {parameter.name} as a tensor, such as In['m k', f16], or as an int, i64, float "
        "or bool; or put it after a `*`, to make it a constant"
    )


def _declarations(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Scalars and sizes come first, so that any tensor may use them."""
    hints, tensors, scalars = _hints(function), dict[str, In](), dict[str, Any]()
    shared: dict[tuple[Any, ...], DType] = {}
    for name, parameter in inspect.signature(function).parameters.items():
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
            yield f"{name}_dtype" if len(shared) > 1 else "dtype", dtype
        dtype = dtype if isinstance(dtype, DType | str) or hasattr(dtype, "name") else str(dtype)
        tensors[name] = kind(axes, dtype=dtype, optional=parameter.default is None)

    if not any(tensor.is_output for tensor in tensors.values()):
        raise PluginError("it writes nothing; annotate a parameter as Out[...] or InOut[...]")
    every = {axis for tensor in tensors.values() for axis in tensor.axes}
    for name, scalar in scalars.items():
        is_axis = name in every and isinstance(scalar, Int)
        yield name, Size(scalar.default, option=True) if is_axis else scalar
    inputs = [x for x in tensors.values() if not (x.is_optional or x.is_output) or x.is_partial]
    plain = (axis for x in inputs for axis in x.axes if axis not in (*x.groups, *x.constants))
    yield from ((axis, Size()) for axis in dict.fromkeys(plain) if axis not in scalars)
    yield from tensors.items()


def signature_of(function: Callable[..., Any]) -> type[Signature]:
    def fill(body: Mapping[str, Any]) -> None:
        body["__doc__"] = inspect.getdoc(function) or function.__name__  # type: ignore[index]
        body["__module__"] = function.__module__  # type: ignore[index]
        body.update_in_order(_declarations(function))  # type: ignore[attr-defined]

    code = function.__code__
    try:
        return types.new_class(function.__name__, (Signature,), exec_body=fill)
    except (PluginError, ArgumentError) as error:
        where = f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}"
        raise PluginError(f"{where}: the kernel {function.__name__}: {error}") from None
