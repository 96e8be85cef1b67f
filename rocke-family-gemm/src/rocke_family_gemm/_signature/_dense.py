"""The signature of a product: C[M, N] = A[M, K] @ B[K, N], with its scales and its epilogue."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from rocke import ArgumentError
from rocke.expr import Condition, field, maximum, where
from rocke.family import (
    Binding,
    DType,
    Flag,
    Option,
    Signature,
    Size,
    Text,
    Word,
    is_one_of,
    itemsize_of,
)
from rocke_family_gemm._formats import FLOAT4, FLOAT8, FLOAT16, INPUT_DTYPES, OUTPUT_DTYPES
from rocke_family_gemm._inputs import (
    ACTIVATIONS,
    FORMULA_INPUTS,
    GATED,
    KINDS,
    SCALES,
    alike_in_one_row,
    read_inputs,
)
from rocke_family_gemm._signature._binding import bind_product
from rocke_family_gemm._signature._fused import Fused, access_steps
from rocke_family_gemm._signature._matrices import IS_GATED, LAYOUTS, MAX_SIZE, Matrix, Result

MAX_INT8_K = (2**31 - 1) // 128**2
IN_PLACE = tuple(name for name in KINDS if name not in SCALES)
"""The inputs that may be C itself: a thread reads their element before it writes C's."""

_size = functools.partial(Size, at_most=MAX_SIZE)


def _name_of(activation: object) -> object:
    if not isinstance(activation, str):
        raise ArgumentError(
            f"activation is {activation!r:.60}; pass a name, or a function as epilogue"
        )
    return activation


class GemmRequest(Signature, positional="M N K dtype", arguments="a b out"):
    """A matrix product, accumulated in fp32 or int32. Strides count elements, and default to dense.

    An element of fp4 is a pair of neighbours along K, but `K` counts the numbers.
    """

    M = _size(help="Rows of A and C")
    N = _size(help="Columns of B and C")
    K = _size(help="Columns of A, and rows of B")
    batch = _size(1, help="How many products")
    layout = Word(LAYOUTS, "RCR", option=False, help="Row- or column-major, for A, B and C")
    activation = Word(("", *ACTIVATIONS), convert=_name_of, help=", ".join(ACTIVATIONS))
    epilogue = Text("", help="A formula in x and y0 to y3, applied last (not the spec's field)")
    fast_accum = Flag(False, help="Let the matrix unit accumulate 8-bit floats in fewer bits")
    scale_b_blocks = Option(str)

    dtype = DType(INPUT_DTYPES, help="Of A and B")
    dtype_b = DType(INPUT_DTYPES, dtype, help="If not dtype")
    bytes_ab = itemsize_of(dtype, INPUT_DTYPES)
    _is_exact = (dtype == "int8") & (field("inputs") == "") & (activation == "") & (epilogue == "")
    out_dtype = DType(
        OUTPUT_DTYPES,
        where(is_one_of(dtype, FLOAT16), dtype, where(_is_exact, "int32", "bf16")),
        option=True,
        help="Of C: by default a 16-bit dtype, int32 or bf16",
    )
    bytes_c = itemsize_of(out_dtype, OUTPUT_DTYPES)
    depth = where(dtype == FLOAT4, K // 2, K)
    type_checks = (
        Condition(
            (dtype == dtype_b) | is_one_of(dtype, FLOAT8) & is_one_of(dtype_b, FLOAT8),
            "a is {dtype} and b is {dtype_b}; convert one of them: only 8-bit floats can be mixed",
        ),
        Condition(
            (out_dtype != "int32") | _is_exact,
            "only a product of int8 with no scales and no epilogue gives int32; "
            "ask for a float as out_dtype",
        ),
        Condition((dtype != FLOAT4) | (K % 2 == 0), "K is {K}; fp4 comes in pairs, so it is even"),
        Condition(~IS_GATED | (N % 2 == 0), f"N is {{N}}; {GATED} needs an even one"),
    )

    a = Matrix(batch, dtype=dtype)
    b = Matrix(batch, dtype=dtype_b)
    c = Result(batch, dtype=out_dtype, keyword="out", in_place=IN_PLACE)
    bias, output_scale = Fused("bias"), Fused("output_scale")
    residual = Fused("residual", stacked=batch > 1)
    y0, y1, y2, y3 = map(Fused, FORMULA_INPUTS)
    scale_a, scale_b = map(Fused, SCALES)

    block_k = maximum(field("block_scale_a"), field("block_scale_b"))
    access = access_steps(bias, output_scale, residual, y0, y1, y2, y3, scale_a, scale_b)
    scale_checks = (
        Condition(
            IS_GATED | (field("inputs.scale_b") != "fp32_128x128_halves"),
            f"scale_b has blocks for each half of b; that needs {GATED}",
        ),
        Condition(
            (dtype != "int8") | (K <= MAX_INT8_K) | (out_dtype == "int32") | (block_k > 0),
            f"K is {{K}} > {MAX_INT8_K}, so int8's accumulator could wrap before it is a float; "
            "multiply parts of K, or use scales for blocks of 128",
        ),
    )

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> None:
        if fields["dtype_b"] == fields["dtype"]:
            fields["dtype_b"] = None
        fields["epilogue"] = known_formula(fields["epilogue"], fields["inputs"])

    @classmethod
    def arrange(cls, call: Binding) -> None:
        bind_product(call)

    def dtype_of(self, operand: str) -> str:
        """The type of `"a"`, `"b"` or `"c"`."""
        return str(self.facts()[{"a": "dtype", "b": "dtype_b", "c": "out_dtype"}[operand]])

    def geometry(self, operand: str) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The extents and the strides of `"a"`, `"b"` or `"c"`: batch, outer axis, inner axis."""
        facts: Any = self.facts()
        extents = facts["batch"], facts[f"outer_{operand}"], facts[f"inner_{operand}"]
        batch, lead, step = (facts[prefix + operand] for prefix in ("batch_stride_", "ld", "inc"))
        return extents, (batch, lead, step)


def in_one_row(fields: Mapping[str, Any], size: str = "M") -> Iterator[dict[str, Any]]:
    """What a call states if its product has one row, and a range of requests includes that.

    Its arrays then look row-major, and their inputs look the same for every row.
    """
    if 1 in (rows if isinstance(rows := fields[size], range) else [rows]):
        kinds = read_inputs(GemmRequest.declared.inputs.read(fields.get("inputs"))).items()
        inputs = ",".join(f"{name}:{alike_in_one_row(name, kind)[0]}" for name, kind in kinds)
        layout = f"R{fields.get('layout', 'RCR').strip()[1]}R"
        yield {**fields, size: 1, "inputs": inputs, "layout": layout}


def known_formula(epilogue: object, inputs: str | None) -> str | None:
    """An epilogue as text. `inputs` must have all that it reads, and no `y` that it cannot."""
    own = [name for name in read_inputs(inputs) if name in FORMULA_INPUTS]
    if epilogue is None or (isinstance(epilogue, str) and not epilogue):
        if own:
            raise ArgumentError(f"there is no epilogue to read {own[0]}; pass one, or leave it out")
        return None
    from rocke_family_gemm._formula import formula_of, inputs_of  # Few requests have one.

    formula = formula_of(epilogue, len(own))
    if missing := [name for name in inputs_of(formula) if name not in own]:
        raise ArgumentError(f"the epilogue reads {missing[0]}, which is not among the inputs")
    return formula
