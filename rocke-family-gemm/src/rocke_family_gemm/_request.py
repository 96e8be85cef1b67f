"""The problem: C[M, N] = A[M, K] @ B[K, N], and where each matrix lies in memory."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
from attrs import Converter, field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import choices, dtype_name, scalar_type
from rocke_family_gemm._formats import (
    FLOAT4,
    INPUT_DTYPES,
    OUTPUT_DTYPES,
    can_multiply,
    result_dtype,
)
from rocke_family_gemm._inputs import (
    ACTIVATIONS,
    GATED,
    OF_FORMULA,
    Placement,
    read_inputs,
    require_gate,
    spell_inputs,
)
from rocke_family_gemm._problem import (
    LAYOUTS,
    MOST_INT8_TERMS,
    OPERANDS,
    PROBLEM,
    VECTOR_BYTES,
    WOULD_WRAP,
)


def overlaps_itself(shape: Iterable[int], strides: Iterable[int]) -> bool:
    """False if each axis steps past all that the smaller ones reach."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * max(0, extent - 1)
    return False


def integer_field(least: int, help: str, **options: Any) -> Any:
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
    return integer_field(-(2**62), help, default=default, kw_only=True)


def _alignment(operand: str) -> Any:
    help = f"Bytes that divide the address of {operand}"
    return integer_field(1, help, default=VECTOR_BYTES, kw_only=True)


def known_dtype(what: str, value: object, known: tuple[str, ...]) -> str:
    try:
        name = dtype_name(value)
    except ArgumentError:
        name = str(value)
    if name == "float4_e2m1fn" and FLOAT4 in known:  # A view of it would be taken for pairs.
        raise ArgumentError(
            f"{what} {name!r} has one number in a byte; pack each two neighbours along K into a "
            "byte, the first in its low half, and view those as rocke.plugin.numpy_dtype('fp4')"
        )
    if name not in known:
        raise ArgumentError(f"{what} {name!r} is not supported; {choices(name, known)}")
    return name


def input_dtype(value: object) -> str:
    return known_dtype("dtype", value, INPUT_DTYPES)


def output_dtype(value: object) -> str | None:
    return None if value is None else known_dtype("out_dtype", value, OUTPUT_DTYPES)


def _layout(value: object) -> str:
    if (layout := str(value).strip().upper()) not in LAYOUTS:
        raise ArgumentError(f"layout {value!r} is not one of R or C for each of A, B and C: 'RCR'")
    return layout


def _second_dtype(value: object, request: Any) -> str | None:
    if value is None or (name := known_dtype("dtype_b", value, INPUT_DTYPES)) == request.dtype:
        return None
    if not can_multiply(request.dtype, name):
        raise ArgumentError(
            f"dtype is {request.dtype} and dtype_b is {name}; only 8-bit floats mix"
        )
    return name


def _truth(value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"fast_accum is {value!r:.40}; pass True or False")
    return bool(value)


def known_activation(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise ArgumentError(f"activation is {value!r:.60}; pass a name, or a function as epilogue")
    if (name := (value or "").strip().lower()) and name not in ACTIVATIONS:
        raise ArgumentError(f"activation {value!r:.40} is unknown; {choices(name, ACTIVATIONS)}")
    return name or None


def known_inputs(value: object) -> str:
    return "" if value is None else spell_inputs(read_inputs(value))


def known_formula(epilogue: object, inputs: str) -> str | None:
    """`inputs` must have all that it reads, and none that only a formula could read."""
    own = [name for name in read_inputs(inputs) if name in OF_FORMULA]
    if epilogue is None or (isinstance(epilogue, str) and not epilogue):
        if own:
            raise ArgumentError(f"there is no epilogue to read {own[0]}; pass one, or leave it out")
        return None
    from rocke_family_gemm._formula import formula_of, inputs_of  # Few requests have one.

    formula = formula_of(epilogue, len(own))
    if missing := [name for name in inputs_of(formula) if name not in own]:
        raise ArgumentError(f"the epilogue reads {missing[0]}, which is not among the inputs")
    return formula


def text_field(read: Any, help: str, default: str | None = None) -> Any:
    return field(default=default, converter=read, kw_only=True, metadata={"help": help})


def own_formula(value: object, request: Any) -> str | None:
    return known_formula(value, request.inputs)


@frozen
class GemmRequest:
    """A matrix product, summed in fp32 or int32. Strides count elements, and default to dense ones.

    An element of fp4 is a pair of neighbours along K, but `K` counts the numbers.
    """

    M: int = integer_field(0, "Rows of A and C")
    N: int = integer_field(0, "Columns of B and C")
    K: int = integer_field(0, "Columns of A, and rows of B")
    dtype: str = field(default="fp16", converter=input_dtype, metadata={"help": "Of A and B"})
    out_dtype: str | None = field(
        default=None,
        converter=output_dtype,
        kw_only=True,
        metadata={"help": "Of C: by default a 16-bit dtype, int32 or bf16"},
    )
    layout: str = field(
        default="RCR", converter=_layout, kw_only=True, metadata={"help": "Row- or column-major"}
    )
    batch: int = integer_field(0, "How many products", default=1, kw_only=True)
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
    inputs: str = text_field(
        known_inputs, "The scales and the epilogue's, as in bias:fp32,residual:bf16", ""
    )
    activation: str | None = text_field(known_activation, ", ".join(ACTIVATIONS))
    epilogue: str | None = text_field(
        Converter(own_formula, takes_self=True),
        "A formula in x and y0 to y3, applied last (not the spec's field of this name)",
    )
    dtype_b: str | None = text_field(Converter(_second_dtype, takes_self=True), "If not dtype")
    fast_accum: bool = field(
        default=False,
        converter=_truth,
        kw_only=True,
        metadata={"help": "Let the matrix unit keep sums of 8-bit floats in fewer bits"},
    )
    _placements: tuple[Placement, ...] = field(
        default=(), kw_only=True, repr=False, metadata={"option": False}
    )

    def __attrs_post_init__(self) -> None:
        if self.activation == GATED and self.N % 2:
            raise ArgumentError(f"N is {self.N}; {GATED} needs an even one, for its two halves")
        require_gate(self.inputs, self.activation)
        if self.dtype == FLOAT4 and self.K % 2:
            raise ArgumentError(f"K is {self.K}; fp4 comes in pairs, so it must be even")
        if self.out_dtype == "int32" and not (self.dtype == "int8" and self._is_plain):
            raise ArgumentError(
                "only a product of int8 with no scales and no epilogue gives int32; "
                "ask for a float as out_dtype"
            )
        is_long = self.dtype == "int8" and self.K > MOST_INT8_TERMS
        if is_long and self.dtype_of("c") != "int32" and not self.facts()["block_k"]:
            raise ArgumentError(WOULD_WRAP.format(K=self.K))
        is_dense = (self.ldc, self.incc, self.batch_stride_c) == (None, 1, None)
        if not is_dense and overlaps_itself(*(geometry := self.geometry("c"))):
            shape, strides = geometry
            raise ArgumentError(
                f"C of shape {shape} overlaps itself with the strides {strides}; "
                "raise ldc, incc or batch_stride_c"
            )
        for operand in OPERANDS:
            size = scalar_type(self.dtype_of(operand)).bytes
            if (alignment := getattr(self, f"align_{operand}")) % size:
                raise ArgumentError(f"align_{operand} is {alignment}; use a multiple of {size}")

    @property
    def _is_plain(self) -> bool:
        return not (self.inputs or self.activation or self.epilogue)

    def dtype_of(self, operand: str) -> str:
        """Of `"a"`, `"b"` or `"c"`."""
        if operand == "c":
            return self.out_dtype or result_dtype(self.dtype, is_plain=self._is_plain)
        return self.dtype_b if operand == "b" and self.dtype_b else self.dtype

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
    fields = attrs.asdict(request, recurse=False)
    for placement in request._placements:
        fields |= placement.fields()
    return types.MappingProxyType(PROBLEM.facts(fields))
