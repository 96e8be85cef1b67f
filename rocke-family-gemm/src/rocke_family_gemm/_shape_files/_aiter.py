"""AITER's CSV files of dense and batched GEMMs, tuned and untuned. All are `x @ w.T`.

Most have no column for the type or the scales. Those follow from the operator that the file is
for, which shows in its name and in the names of its kernels.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rocke import UnsupportedError
from rocke.plugin import ShapeFile, ShapeFormat
from rocke_family_gemm._formats import FLOAT4, FLOAT16
from rocke_family_gemm._shape_files._fields import (
    SHUFFLED,
    Float8,
    operand_dtype,
    output_dtype,
    unless_default,
)

_OWN_COLUMNS = {
    "b": int,
    "gfx": str,
    "q_dtype_a": str,
    "q_dtype_w": str,
    "outdtype": str,
    "bias": bool,
    "scaleab": bool,
    "bpreshuffle": bool,
    "kernelname": str,
}
_FILE_NAME = re.compile(r"(?=.*gemm)(.*(a8w8|a4w4)|(?=.*tuned_).*bf16)")

_FLOAT8 = "the GPU's own"
_PER_TENSOR = "scale_a:fp32,scale_b:fp32"
_PER_ROW = "scale_a:fp32_row,scale_b:fp32_column"
_MICROSCALED = "scale_a:e8m0_1x32,scale_b:e8m0_32x1"


class _Operator(NamedTuple):
    """One of AITER's operators. `scales` is None where GEMM has no such kind."""

    pattern: str
    dtype: str
    scales: str | None


_OPERATORS = (
    _Operator("mxscale", _FLOAT8, None),
    _Operator("a4w4|f4gemm", FLOAT4, _MICROSCALED),
    _Operator("blockscale|a8w8_bs_", _FLOAT8, "scale_a:fp32_1x128,scale_b:fp32_128x128"),
    _Operator("a8w8_bpreshuffle", _FLOAT8, _PER_ROW),
    _Operator("a8w8|i8gemm", "int8", _PER_ROW),
    _Operator("bf16", "bf16", ""),
)
"""A file's or a kernel's name stands for the first of these whose pattern it has."""


@functools.lru_cache(maxsize=4096)
def _operator_of(name: str) -> _Operator | None:
    return next((x for x in _OPERATORS if re.search(x.pattern, name, re.IGNORECASE)), None)


def _matches(columns: Collection[str], file_name: str) -> bool:
    is_named = "family" not in columns and _FILE_NAME.match(file_name.lower())
    return bool(is_named) or not _OWN_COLUMNS.keys().isdisjoint(columns)


class _Translator:
    def __init__(self, file: ShapeFile) -> None:
        self._file, self._float8 = file, Float8(file)
        self._named = _operator_of(file.name) if _FILE_NAME.match(file.name.lower()) else None
        if self._named and "bpreshuffle" in file.name:
            file.note(SHUFFLED)

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if row.get("bpreshuffle"):
            self._file.note(SHUFFLED)
        fields: dict[str, Any] = {"batch": row["b"]} if "b" in row else {}
        if arch := row.get("gfx", row.get("arch")):
            fields["arch"] = arch
        operator = self._operator(row)
        fields["dtype"] = dtype = self._dtype(row, operator, arch)
        if "q_dtype_a" in row and "q_dtype_w" in row:
            fields["dtype_b"] = operand_dtype(row["q_dtype_w"])

        # Beside a quantised type, `dtype` is that of the result.
        result = row.get("outdtype") or (row.get("dtype") if "q_dtype_w" in row else None)
        result = result and output_dtype(result)
        inputs = row.get("inputs", self._file.defaults.get("inputs"))
        inputs = _scales(row, dtype, operator) if inputs is None else inputs
        if row.get("bias"):
            inputs += f",bias:{result or (dtype if dtype in FLOAT16 else 'bf16')}"
        fields["inputs"] = inputs
        if result:
            fields["out_dtype"] = unless_default(result, dtype, fields)
        return fields

    def _operator(self, row: Mapping[str, Any]) -> _Operator | None:
        own = _operator_of(row.get("kernelname", ""))
        if self._named or own or "kernelname" not in row:
            return self._named or own
        if len(self._of_kernels) > 1 and not row.keys() & {"dtype", "q_dtype_w"}:
            raise UnsupportedError(
                "its kernel's name shows no type, and the file has several; keep AITER's files "
                "apart, under their own names"
            )
        return next(iter(self._of_kernels)) if len(self._of_kernels) == 1 else None

    @functools.cached_property
    def _of_kernels(self) -> set[_Operator]:
        """The operators of the file's other kernels, as some are called only `triton`."""
        names = {*re.findall(r"\b(?:a8w8_|a4w4_|_ZN5aiter|opus_bmm_)\w+", self._file.text)}
        return {operator for name in names if (operator := _operator_of(name))}

    def _dtype(self, row: Mapping[str, Any], operator: _Operator | None, arch: str | None) -> str:
        stated = (row.get(name) for name in ("q_dtype_a", "q_dtype_w", "dtype"))
        if name := next(filter(None, stated), self._file.defaults.get("dtype")):
            return operand_dtype(name)
        if not operator:
            self._file.note("rows that show no type are fp16; for another, pass --set dtype=TYPE")
            return "fp16"
        dtype = operator.dtype
        dtype = self._float8.on(arch, "float8_e4m3fn") if dtype == _FLOAT8 else dtype
        source = "its name" if self._named else "its kernels' names"
        self._file.note(
            f"by {source}, it has rows of {dtype}; for another type, pass --set dtype=TYPE"
        )
        return dtype


def _scales(row: Mapping[str, Any], dtype: str, operator: _Operator | None) -> str:
    if "scaleab" in row:
        return _PER_TENSOR if row["scaleab"] else ""
    if dtype in FLOAT16:
        return ""
    if operator and operator.scales is None:
        raise UnsupportedError("GEMM has e8m0 scales for blocks of 32, and these are for 128")
    if operator and operator.scales:
        return operator.scales
    if "q_dtype_w" not in row:
        return ""
    return _MICROSCALED if dtype == FLOAT4 else _PER_ROW


FORMAT = ShapeFormat(
    name="AITER",
    columns={**_OWN_COLUMNS, "arch": str, "dtype": str, "inputs": str},
    ignored={
        "libtype", "kernelid", "solidx", "splitk", "us", "tflops", "bw", "errratio", "err_ratio",
    },
    matches=_matches,
    translator=_Translator,
)  # fmt: skip
