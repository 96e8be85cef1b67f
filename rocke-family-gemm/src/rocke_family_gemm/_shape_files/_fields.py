"""What the formats share in spelling a request's fields."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from rocke import ArgumentError, UnsupportedError, get_target
from rocke.plugin import ShapeFile, dtype_name
from rocke_family_gemm._formats import INPUT_DTYPES, OUTPUT_DTYPES, result_dtype

SHUFFLED = "operands that the file has shuffled for another library are tuned as plain matrices"


@functools.lru_cache(maxsize=256)
def operand_dtype(name: str) -> str:
    return _known(name, INPUT_DTYPES, "operands")


@functools.lru_cache(maxsize=256)
def output_dtype(name: str) -> str:
    return _known(name, OUTPUT_DTYPES, "results")


def _known(name: str, known: tuple[str, ...], what: str) -> str:
    try:
        name = dtype_name(name)
    except ArgumentError:
        name = repr(name[:40])
    if name not in known:
        raise UnsupportedError(f"GEMM has no {what} of {name}, only of {', '.join(known)}")
    return name


class Float8:
    """Names the 8-bit floats of a file that means whichever ones the GPU multiplies."""

    def __init__(self, file: ShapeFile) -> None:
        self._file = file
        self.on = functools.lru_cache(maxsize=64)(self._on)

    def _on(self, arch: str | None, ocp: str) -> str:
        try:
            target = get_target(self._file.arch or arch)
        except ArgumentError as error:
            raise UnsupportedError(str(error)) from None
        name = f"{ocp.removesuffix('fn')}fnuz"
        name = name if target.facts[f"target.multiplies_{name}"] else ocp
        self._file.note(f"its 8-bit floats are the GPU's own, so on {target.name} they are {name}")
        return name


def unless_default(out_dtype: str, dtype: str, fields: Mapping[str, Any]) -> str | None:
    """`out_dtype`, or None where a request with these fields has it anyway."""
    is_plain = not (fields.get("inputs") or fields.get("activation"))
    return None if out_dtype == result_dtype(dtype, is_plain=is_plain) else out_dtype
