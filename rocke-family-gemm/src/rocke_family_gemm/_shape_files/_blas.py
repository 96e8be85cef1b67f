"""Products as hipblaslt-bench states them: D = activation(alpha op(A) op(B) + beta C + bias).

BLAS is column-major, so a framework that wants the row-major `x @ w.T` asks it for the transpose,
`w @ x.T`. A request is for the framework's call, which has the same bytes: its M is BLAS's n, its
N is m, and its A is BLAS's B.
"""

from __future__ import annotations

import heapq
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rocke import ArgumentError, UnsupportedError
from rocke.plugin import ShapeFile, ShapeFormat
from rocke_family_gemm._formats import FLOAT16
from rocke_family_gemm._shape_files import _hipblaslt, _tunable_op
from rocke_family_gemm._shape_files._fields import (
    SHUFFLED,
    Float8,
    operand_dtype,
    output_dtype,
    unless_default,
)

_Row = Mapping[str, Any]

_TYPES = ("precision", "a_type", "b_type", "c_type", "d_type")
_TRANSPOSE = re.compile("trans(pose)?_?[ab]")
_SWIZZLES = ("swizzlea", "swizzleb", "swizzle_a", "swizzle_b")
_LACKING = {
    "grouped_gemm": "it is a group of products; state it as a shape of grouped_gemm",
    "batch_mode": "GEMM has no batches of pointers",
    "gradient": "GEMM has no epilogue for gradients",
    "use_e": "GEMM has no second result",
    "amaxd": "GEMM does not find its result's maximum",
    "amaxscalea": "GEMM does not find its operands' maxima",
    "amaxscaleb": "GEMM does not find its operands' maxima",
    "scalealpha_vector": "GEMM takes no vector as alpha",
    "bias_stride": "a shape has one bias for all its batch",
    "compute_input_typea": "GEMM does not convert its operands",
    "compute_input_typeb": "GEMM does not convert its operands",
    "alphai": "GEMM has no complex numbers",
    "betai": "GEMM has no complex numbers",
}
_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("m", "n", "k", "batch_count", "lda", "ldb", "ldc", "ldd"), int),
    **dict.fromkeys(("stride_a", "stride_b", "stride_c", "stride_d"), int),
    **dict.fromkeys(("alpha", "beta", "activation_arg1"), float),
    **dict.fromkeys(("bias_vector", "any_stride", *_SWIZZLES), bool),
    **dict.fromkeys(("transa", "transb", "scalea", "scaleb", "scalec", "scaled"), str),
    **dict.fromkeys(("function", "gcnarchname", "compute_type", "bias_type", "bias_source"), str),
    **dict.fromkeys(("activation_type", "activation", *_TYPES, *_LACKING), str),
}

_OFF = ("0", "0.0", "0.000000", "false")
_NAMES = {
    "f8_fnuz": "fp8_fnuz",
    "f4": "fp4",
    "i8": "int8",
    "i32": "int32",
}
_OWN_FLOAT8 = {"f8_r": "float8_e4m3fn", "bf8_r": "float8_e5m2"}
"""Names that mean the GPU's own 8-bit floats, as older releases have none for the FNUZ types."""
_ACTIVATIONS = {"none": None, "relu": "relu", "gelu": "gelu_tanh", "swish": "silu"}
_SCALES = {
    **dict.fromkeys(("1", "s", "true", "f32_r"), ("fp32", "fp32")),
    **dict.fromkeys(("2", "v"), ("fp32_row", "fp32_column")),
    **dict.fromkeys(("3", "1001"), ("e8m0_1x32", "e8m0_32x1")),
}
"""The kinds of a request's `scale_a` and `scale_b`."""
_SWIZZLED_SCALE = "1001"


def _matches(columns: Collection[str], _file_name: str) -> bool:
    return any(name in _TYPES[1:] or _TRANSPOSE.fullmatch(name) for name in columns)


def _scan(text: str) -> Iterator[tuple[int, Mapping[str, str] | str]]:
    found = _tunable_op.scan(text), *_hipblaslt.scans(text)
    return heapq.merge(*found, key=operator.itemgetter(0))


def _is_set(row: _Row, name: str) -> bool:
    return row.get(name, "0").lower() not in _OFF


class _Translator:
    def __init__(self, file: ShapeFile) -> None:
        self._file, self._float8 = file, Float8(file)

    def __call__(self, row: _Row) -> dict[str, Any]:
        if not (row.keys() >= {"transa", "transb"} and row.keys() & _TYPES):
            raise ArgumentError(
                "its sizes may be BLAS's, which are column-major, or row-major ones. Give transA, "
                "transB and a_type as hipblaslt-bench does, or else layout and dtype"
            )
        if missing := [size for size in "mnk" if size not in row]:
            raise ArgumentError(f"it has no {missing[0]}; --set gives none of BLAS's sizes")
        _require_supported(row)
        scales = row.get("scalea"), row.get("scaleb")
        if any(map(row.get, _SWIZZLES)) or _SWIZZLED_SCALE in scales:
            self._file.note(SHUFFLED)

        dtype, second = (operand_dtype(self._type(row, x)) for x in ("b_type", "a_type"))
        result = output_dtype(self._type(row, "d_type"))
        fields = _geometry(row) | {"dtype": dtype, "dtype_b": second}
        fields |= {"activation": _activation(row), "inputs": self._inputs(row, result)}
        fields["out_dtype"] = unless_default(result, dtype, fields)
        return fields | ({"arch": row["gcnarchname"]} if "gcnarchname" in row else {})

    def _type(self, row: _Row, column: str) -> str:
        """The type in a column. The earliest tables have only `d_type`, for all four matrices."""
        others = (row.get(name) for name in ("precision", "d_type", "c_type", "a_type", "b_type"))
        name = str(row.get(column) or next(filter(None, others))).lower()
        if name in _OWN_FLOAT8:
            return self._float8.on(row.get("gcnarchname"), _OWN_FLOAT8[name])
        return _NAMES.get(name := name.removesuffix("_r"), name)

    def _inputs(self, row: _Row, result: str) -> str:
        kinds = {}
        for side, (name, column) in enumerate((("scale_a", "scaleb"), ("scale_b", "scalea"))):
            if _is_set(row, column):
                if (mode := row[column].lower().removesuffix(".0")) not in _SCALES:
                    raise UnsupportedError(f"GEMM has no scales of hipBLASLt's mode {mode[:20]}")
                kinds[name] = _SCALES[mode][side]
        if row.get("bias_vector"):
            is_typed = row.get("bias_type", "").lower() not in ("", "default", "non-supported type")
            usual = result if result in (*FLOAT16, "fp32") else "fp16"
            kinds["bias"] = output_dtype(self._type(row, "bias_type")) if is_typed else usual
        if beta := row.get("beta", 0):
            if beta != 1 or _is_set(row, "scalec"):
                raise UnsupportedError("C is scaled, and GEMM adds its residual as it is")
            if _activation(row):
                raise UnsupportedError(
                    "C is added before the activation, and GEMM's residual after"
                )
            kinds["residual"] = output_dtype(self._type(row, "c_type"))
        if _is_set(row, "scaled"):
            kinds["output_scale"] = "fp32"
        if row.get("alpha", 1) != 1:
            is_last = not (kinds.keys() & {"bias", "residual"} or _activation(row))
            places = ("output_scale",) * is_last + ("scale_a", "scale_b")
            # Where both operands have scales, a caller multiplies one of them by alpha.
            kinds |= dict.fromkeys([x for x in places if x not in kinds][:1], "number")
        return ",".join(f"{name}:{kind}" for name, kind in kinds.items())


def _require_supported(row: _Row) -> None:
    for name in row.keys() & _LACKING.keys():
        if _is_set(row, name):
            raise UnsupportedError(f"{name} is set, and {_LACKING[name]}")
    if (function := row.get("function", "matmul")).lower() != "matmul":
        raise UnsupportedError(f"its function is {function[:40]!r}, not hipBLASLt's matmul")
    if row.get("bias_vector") and row.get("bias_source", "d").lower() != "d":
        raise UnsupportedError("its bias is a sum of an operand, which GEMM does not find")
    sums = row.get("compute_type", "f32_r").lower().removeprefix("c_")
    if sums in ("f16_r", "bf16_r", "f64_r"):
        raise UnsupportedError(f"compute_type is {sums}, and GEMM sums in fp32 or int32")


def _activation(row: _Row) -> str | None:
    name = row.get("activation_type", row.get("activation", "none")).lower()
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"GEMM has no activation {name[:40]!r}")
    if name == "swish" and row.get("activation_arg1", 1) not in (0, 1):
        raise UnsupportedError("GEMM's silu has no factor, and activation_arg1 gives one")
    return _ACTIVATIONS[name]


def _geometry(row: _Row) -> dict[str, Any]:
    """A request's sizes, layout and strides. Strides are None where they are dense."""
    rows, columns, depth, batch = row["n"], row["m"], row["k"], row.get("batch_count", 1)
    fields: dict[str, Any] = {"M": rows, "N": columns, "K": depth, "batch": batch, "layout": ""}
    # The bench takes a stride of 0 for a dense one. A program that stated D's shares the operand.
    can_share = row.get("any_stride") or row.get("stride_d")
    result = "d" if "ldd" in row or "stride_d" in row else "c"
    for ours, theirs, shape, usual in (
        ("a", "b", (rows, depth), "R"),
        ("b", "a", (depth, columns), "C"),
        ("c", result, (rows, columns), "R"),
    ):
        if (transpose := row.get(f"trans{theirs}", "N").upper()) not in ("N", "T", "C"):
            raise ArgumentError(f"trans{theirs.upper()} is {transpose[:20]!r}; write N or T")
        order = "R" if transpose == "N" else "C"
        outer, inner = shape if order == "R" else shape[::-1]
        lead = max(row.get(f"ld{theirs}", 0), inner)
        stride = row.get(f"stride_{theirs}")
        is_dense = stride in (None, outer * lead) or (not stride and (ours == "c" or not can_share))
        fields[f"batch_stride_{ours}"] = None if is_dense or batch <= 1 else stride
        fields[f"ld{ours}"] = None if lead == inner else lead
        # A dense vector is in either order, and a call on arrays takes it for the usual one.
        fields["layout"] += usual if lead == inner and 1 in shape else order
    if row.get("b_type", row.get("precision", "")).lower() == "f4_r":  # Ours count pairs.
        for name in ("lda", "ldb", "batch_stride_a", "batch_stride_b"):
            fields[name] = fields[name] and fields[name] // 2
    return fields


FORMAT = ShapeFormat(
    name="hipBLASLt",
    columns=_COLUMNS,
    ignored=_hipblaslt.HOW_IT_RAN,
    matches=_matches,
    translator=_Translator,
    scan=_scan,
)
