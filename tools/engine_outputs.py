"""All that each engine makes of one serialised kernel, in forms that can be compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rocke
from rocke._compile._compiler import require_flavor
from rocke._compile._lowering import require_fit
from rocke.ir import optimize, parse, serialize, verify
from rocke.ir._lower import lower
from rocke.ir._verify import require_valid
from rocke.target import Target
from rocke_engine._engine import encoded

FLAVORS = ("llvm20", "llvm22", "llvm23", "llvm24")
REFUSED = "refused: "

Outputs = dict[str, str]


def flavors_of(target: Target) -> list[str]:
    """Those that it lacks too, which both engines must refuse."""
    return sorted({*FLAVORS, *target.dialect.flavors})


def from_python(text: str, target: Target) -> Outputs:
    def lowered(flavor: str, lines: bool) -> str:
        try:
            flavor, fitting = require_flavor(target, flavor), require_fit(kernel, target)
            return lower(fitting, target.op_table, target.dialect, flavor, lines=lines)
        except rocke.RockeError as error:
            return _refusal(str(error))

    outputs, ops = {}, target.op_table
    try:
        kernel = parse(text)
        outputs["ir"] = serialize(kernel)
        outputs["faults"] = "\n".join(map(str, verify(kernel, ops)))
        if outputs["faults"]:
            require_valid(kernel, ops)
        kernel = optimize(kernel, ops)
    except rocke.IRError as error:
        return outputs | {"kernel": _refusal(str(error))}
    return outputs | {"optimised ir": serialize(kernel)} | _every_flavor(target, lowered)


def from_engine(text: str, target: Target, engine: Any, pack: Any) -> Outputs:
    """`engine` is a build of the extension module, and `pack` its reading of the target."""

    def lowered(flavor: str, lines: bool) -> str:
        try:
            return str(kernel.lower(pack, flavor, lines))
        except RuntimeError as error:
            return _refusal(error.args[-1])

    outputs = {}
    try:
        kernel = engine.Kernel(encoded(text))
        outputs["ir"] = kernel.serialize(True)
        outputs["faults"] = "\n".join(kernel.verify(pack))
        kernel.optimize(pack)
    except RuntimeError as error:
        return outputs | {"kernel": _refusal(error.args[-1])}
    return outputs | {"optimised ir": kernel.serialize(True)} | _every_flavor(target, lowered)


def _refusal(message: str) -> str:
    """A C string cannot hold a zero."""
    return REFUSED + message.replace("\0", "\\x00")


def _every_flavor(target: Target, lowered: Callable[[str, bool], str]) -> Outputs:
    outputs = {flavor: lowered(flavor, False) for flavor in flavors_of(target)}
    return outputs | {"line table": lowered(target.dialect.default_flavor, True)}
