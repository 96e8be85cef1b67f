"""The kernel of a pointwise formula, its tiling, and its reference."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rocke import SpecError
from rocke.dsl import Tensor, Tile, current_target, f32, f64, grid, i1, i32, i64
from rocke.expr import field, gcd, minimum, where
from rocke.family import ALIGNMENT, Config, choice, family
from rocke.formula import OPERATIONS, evaluate, steps_of
from rocke.lang import Value, const
from rocke.layout import Layout, steps
from rocke.plugin import dtype_name
from rocke_family_elementwise._pointwise._axes import AXES
from rocke_family_elementwise._pointwise._signature import REPEATS, PointwiseRequest
from rocke_family_elementwise._pointwise._types import DIALECT, NUMBERS, TENSORS, working_type

_WORKING = {"fp32": f32, "fp64": f64, "int32": i32, "int64": i64}


class Tiling(Config):
    """A workgroup has a tile of `height` rows and `width` columns, in vectors of `vector`."""

    threads = choice(256, 64, 128, 512)
    height = choice(*(1 << bit for bit in range(12)))
    width = choice(4096, *(1 << bit for bit in range(1, 15) if bit != 12))
    vector = choice(8, 1, 2, 4, 16)

    def layout(self, lanes: int) -> Layout:
        """Neighbouring threads have neighbouring vectors."""
        if self.width < self.vector or self.height * self.width < self.threads * self.vector:
            raise SpecError(f"the tile lacks a vector of {self.vector} for each of its threads")
        rest = (*steps("col", self.vector, self.width), *steps("rows", 1, self.height))
        wave, own = lanes.bit_length() - 1, self.threads.bit_length() - 1
        shape = {"rows": self.height} if self.height > 1 else {}
        registers = (*steps("col", 1, self.vector), *rest[own:])
        return Layout({**shape, "col": self.width}, registers, rest[:wave], rest[wave:own])

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """The vector stays as the candidate has it."""
        for height in 1, 4, 16, 64:
            for elements, threads in (4096, 256), (2048, 256), (8192, 256), (2048, 128):
                yield {"threads": threads, "height": height, "width": elements // height}


pointwise = family("pointwise", PointwiseRequest, Tiling, is_pure=True)


@pointwise.kernel
def kernel(
    out: Tensor, formula: str, numbers: str, rank: int, config: Tiling, **others: Any
) -> None:
    if rank == 1 and config.height > 1:
        raise SpecError(f"one axis has no tiles of {config.height} rows")
    tile = dict.fromkeys(AXES, 1) | {"rows": config.height, "col": config.width}
    blocks: dict[str, Any] = {axis: tile[axis] for axis in AXES[-rank:]}
    ranges = grid(**blocks, layout=config.layout(current_target().wave_size))
    at = dict.fromkeys(AXES, 0) | dict(zip(blocks, ranges if rank > 1 else [ranges], strict=True))
    operands: dict[str, Tile] = {}
    for name in TENSORS:
        if others[name]:
            once = dict.fromkeys(REPEATS[others[f"{name}_repeats"]], 0)
            operands[name] = others[name][(*(at | once).values(),)]
    types = tuple(_name(operand.dtype) for operand in operands.values())
    working = _WORKING[working_type(formula, types, numbers, _name(out.dtype))]
    for name, kind in zip(NUMBERS, numbers.split(",") if numbers else (), strict=False):
        operands[name] = others[name].bitcast(f64) if kind == "float" else others[name]

    def compute(*values: Value) -> Value:
        def number(value: float) -> Value:
            return const(value if working.kind == "float" else int(value), values[0].type)

        arguments = dict(zip(operands, values, strict=True))
        return evaluate(steps_of(DIALECT, formula), arguments, OPERATIONS, number)

    first, *rest = (operand.to(working) for operand in operands.values())
    out[(*at.values(),)] = first.map(compute, *rest).to(out.dtype)


def _name(dtype: object) -> str:
    return "bool" if dtype is i1 else dtype_name(dtype)


@pointwise.candidate
def by_strides(problem: type[PointwiseRequest], target: Any) -> Tiling:
    """Takes a run of one long axis, or some rows; or a square, if an operand is transposed."""
    col, is_transposed = problem.col, field("is_transposed")
    elements = where(field("most_itemsize") > 4, 2048, 4096)
    is_run = (problem.rows == 1) | (col > 2**17) | ((problem.rows < 8) & (col >= elements))
    vector = gcd(
        ALIGNMENT // field("least_itemsize"),
        field("row_alignment"),
        elements // 256,
        where(is_run, 0, col),
    )
    # Each row costs a thread an address, which weighs more the narrower its accesses are.
    is_narrow = (vector == 1) & ~(is_run | is_transposed)
    width = minimum(Tiling.width.at_least(col), where(is_narrow, 512, 256))
    width = where(is_run, elements, where(is_transposed, 64, width))
    elements = where(is_narrow & (width < 512), 2048, elements)
    threads = where(is_narrow, 128, 256)
    return Tiling(threads=threads, height=elements // width, width=width, vector=vector)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_NUMPY: dict[str, Callable[..., Any]] = {
    "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "erf": _erf,
    "lt": lambda a, b: 1 * (a < b), "le": lambda a, b: 1 * (a <= b), "sigmoid": _sigmoid,
    "eq": lambda a, b: 1 * (a == b), "ne": lambda a, b: 1 * (a != b), "rsqrt": lambda x: x**-0.5,
    "and": lambda a, b: 1 * np.logical_and(a, b), "or": lambda a, b: 1 * np.logical_or(a, b),
    "relu": lambda x: np.maximum(x, 0), "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0), "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
}  # fmt: skip
"""The operations that NumPy does not have under the same names."""


@pointwise.reference(
    cases=[
        PointwiseRequest(
            outer1=2, outer0=3, rows=19, col=33, formula="where(x2, x0 * x1, gelu(x3))",
            inputs="x1:fp32,x2:bool,x3:bf16", x1_repeats="rows", x2_repeats="col",
        ),
        PointwiseRequest(
            col=5001, dtype="int16", formula="maximum(x0, n0) * 3", numbers="int", n0=4
        ),
        PointwiseRequest(col=8192, dtype="bf16", formula="x0 + x1", inputs="x1:bf16"),
    ]
)  # fmt: skip
def reference(formula: str, numbers: str, out_dtype: str, **others: Any) -> Any:
    operands = {name: others[name] * 1 for name in TENSORS if name in others}
    for name, kind in zip(NUMBERS, numbers.split(","), strict=False):
        bits = struct.pack("q", others[name])
        operands[name] = struct.unpack("d" if kind == "float" else "q", bits)[0]
    operations = {name: _NUMPY.get(name) or getattr(np, name) for name in OPERATIONS}
    with np.errstate(all="ignore"):
        result = evaluate(steps_of(DIALECT, formula), operands, operations, np.float64)
        result = np.broadcast_to(result, [others[axis] for axis in AXES])
        return result.astype(out_dtype) if "int" in out_dtype or out_dtype == "bool" else result
