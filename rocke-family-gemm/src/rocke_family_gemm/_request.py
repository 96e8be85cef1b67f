"""The problem: C[M, N] = A[M, K] @ B[K, N], and where each matrix lies in memory."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Iterable
from typing import Any

import attrs
from attrs import Converter, field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import choices, dtype_name
from rocke_family_gemm._problem import (
    INPUT_DTYPES,
    LAYOUTS,
    OPERANDS,
    OUTPUT_DTYPES,
    PROBLEM,
    VECTOR_BYTES,
)


def overlaps_itself(shape: Iterable[int], strides: Iterable[int]) -> bool:
    """False if each axis steps past all that the smaller ones reach."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * max(0, extent - 1)
    return False


def _integer(least: int, help: str, **options: Any) -> Any:
    def convert(value: object, attribute: Any) -> int | None:
        if value is None and attribute.default is None:
            return None
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ArgumentError(f"{attribute.name} is {value!r}; pass an integer")
        if not least <= int(value) < 2**62:
            bound = f"at least {least}" if int(value) < least else "under 2**62"
            raise ArgumentError(f"{attribute.name} is {value}; it must be {bound}")
        return int(value)

    return field(converter=Converter(convert, takes_field=True), metadata={"help": help}, **options)


def _stride(help: str, default: int | None = None) -> Any:
    return _integer(-(2**62), help, default=default, kw_only=True)


def _alignment(operand: str) -> Any:
    help = f"Bytes that divide the address of {operand}"
    return _integer(1, help, default=VECTOR_BYTES, kw_only=True)


def known_dtype(what: str, value: object, known: tuple[str, ...]) -> str:
    try:
        name = dtype_name(value)
    except ArgumentError:
        name = str(value)
    if name not in known:
        raise ArgumentError(f"{what} {name!r} is not supported; {choices(name, known)}")
    return name


def _input_dtype(value: object) -> str:
    return known_dtype("dtype", value, INPUT_DTYPES)


def _output_dtype(value: object) -> str | None:
    return None if value is None else known_dtype("out_dtype", value, OUTPUT_DTYPES)


def _layout(value: object) -> str:
    if (layout := str(value).strip().upper()) not in LAYOUTS:
        raise ArgumentError(f"layout {value!r} is not one of R or C for each of A, B and C: 'RCR'")
    return layout


@frozen
class GemmRequest:
    """A matrix product, summed in fp32. Strides count elements, and default to dense matrices."""

    M: int = _integer(0, "Rows of A and C")
    N: int = _integer(0, "Columns of B and C")
    K: int = _integer(0, "Columns of A, and rows of B")
    dtype: str = field(default="fp16", converter=_input_dtype, metadata={"help": "Of A and B"})
    out_dtype: str | None = field(
        default=None, converter=_output_dtype, kw_only=True, metadata={"help": "Of C, if not dtype"}
    )
    layout: str = field(
        default="RCR", converter=_layout, kw_only=True, metadata={"help": "Row- or column-major"}
    )
    batch: int = _integer(0, "How many products", default=1, kw_only=True)
    arch: str | None = field(default=None, kw_only=True)
    lda: int | None = _stride("From one row of A to the next (column, if column-major)")
    ldb: int | None = _stride("The same for B")
    ldc: int | None = _stride("The same for C")
    inca: int = _stride("From one element of such a row of A to the next", 1)
    incb: int = _stride("The same for B", 1)
    incc: int = _stride("The same for C", 1)
    batch_stride_a: int | None = _stride("From one A to the next; 0 shares it")
    batch_stride_b: int | None = _stride("The same for B")
    batch_stride_c: int | None = _stride("The same for C")
    align_a: int = _alignment("A")
    align_b: int = _alignment("B")
    align_c: int = _alignment("C")

    def __attrs_post_init__(self) -> None:
        is_dense = (self.ldc, self.incc, self.batch_stride_c) == (None, 1, None)
        if not is_dense and overlaps_itself(*(geometry := self.geometry("c"))):
            shape, strides = geometry
            raise ArgumentError(
                f"C of shape {shape} overlaps itself with the strides {strides}; "
                "raise ldc, incc or batch_stride_c"
            )
        for operand in OPERANDS:
            size = 4 if operand == "c" and self.out_dtype == "fp32" else 2
            if (alignment := getattr(self, f"align_{operand}")) % size:
                raise ArgumentError(f"align_{operand} is {alignment}; use a multiple of {size}")

    def geometry(self, operand: str) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The extents and the strides of `"a"`, `"b"` or `"c"`: batch, outer axis, inner axis."""
        facts: Any = self.facts()
        extents = facts["batch"], facts[f"outer_{operand}"], facts[f"inner_{operand}"]
        batch, lead, step = (facts[prefix + operand] for prefix in ("batch_stride_", "ld", "inc"))
        return extents, (batch, lead, step)

    def facts(self) -> Facts:
        return _facts(self)


@functools.lru_cache(maxsize=1024)
def _facts(request: GemmRequest) -> Facts:
    return types.MappingProxyType(PROBLEM.facts(attrs.asdict(request, recurse=False)))
