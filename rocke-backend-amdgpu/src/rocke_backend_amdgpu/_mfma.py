"""CDNA's matrix instructions, as atoms with their ops."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from rocke.ir import OpDef, Scalar, Vector, bf16, f32, i8, i16, i32, i64
from rocke.layout import Layout, steps
from rocke.target import MmaAtom, ScaledMmaAtom
from rocke_backend_amdgpu._float8 import FORMATS, Variant

WAVE = 64

_OPERANDS = "${a.type} $a, ${b.type} $b, ${acc.type} $acc"
_SCALED_TERMS = 32
_FLOAT4 = "float4_e2m1fn_x2"
_CODES = {"fp8": 0, "bf8": 1, "fp4": 4}
"""How CBSZ and BLGP name the formats of f8f6f4."""


@functools.cache
def _layouts(size: int, depth: int, run: int = 0) -> dict[str, Any]:
    """The groups of lanes take the terms in turn, a `run` at a time. By default, all at once."""
    groups = WAVE // size
    run = run or depth // groups

    def operand(axis: str) -> Layout:
        register = steps("k", 1, run) + steps("k", run * groups, depth)
        lane = steps(axis, 1, size) + steps("k", run, run * groups)
        return Layout({axis: size, "k": depth}, register, lane)

    # Four rows a lane, then the groups of lanes, then more registers.
    acc = Layout(
        {"m": size, "n": size},
        register=steps("m", 1, 4) + steps("m", 4 * groups, size),
        lane=steps("n", 1, size) + steps("m", 4, 4 * groups),
    )
    return {"a": operand("m"), "b": operand("n"), "acc": acc}


def _op(name: str, terms: Scalar | Vector, sums: Vector, call: str, **more: str) -> OpDef:
    operands = {"a": str(terms), "b": str(terms), "acc": str(sums), **more}
    llvm = f"$out = call ${{out.type}} @llvm.amdgcn.mfma.{call}"
    return OpDef(f"amdgpu.{name}", operands, {"out": str(sums)}, llvm)


def mfma(size: int, depth: int, dtype: Scalar, intrinsic: str) -> tuple[MmaAtom, OpDef]:
    """A `size` x `size` x `depth` MFMA, by LLVM's name after `llvm.amdgcn.mfma.`.

    The sums of floats are fp32, and those of i8 are i32.
    """
    acc_dtype, held = i32 if dtype == i8 else f32, size * depth // WAVE
    terms: Scalar | Vector = Vector(dtype, held)
    if dtype == i8:
        terms = i64 if held == 8 else Vector(i32, held // 4)
    elif dtype == bf16 and intrinsic.endswith(".1k"):  # these predate LLVM's bfloat type
        terms = Vector(i16, held)
    stem, call = f"mfma_{acc_dtype}_{size}x{size}x{depth}", f"({_OPERANDS}, i32 0, i32 0, i32 0)"
    op = _op(f"{stem}_{dtype}", terms, Vector(acc_dtype, size * size // WAVE), intrinsic + call)
    fields = {"dtype": dtype, "acc_dtype": acc_dtype, **_layouts(size, depth)}
    return MmaAtom(op=op.name, listing=f"v_{stem}_?{dtype}", **fields), op


def float8_mfmas(variant: Variant, sum_error: float = 0) -> Iterator[tuple[MmaAtom, OpDef]]:
    """Those of CDNA 3, for each pair of formats."""
    formats = FORMATS[variant]
    for (size, depth), a, b in itertools.product(((16, 32), (32, 16)), formats, formats):
        name = f"f32_{size}x{size}x{depth}_{a}_{b}"
        call = f"{name.replace('_', '.')}({_OPERANDS}, i32 0, i32 0, i32 0)"
        op = _op(f"mfma_{name}", i64, Vector(f32, size * size // WAVE), call)
        kinds = _float_bytes(formats[a], formats[b], sum_error)
        yield MmaAtom(op=op.name, listing=f"v_mfma_{name}", **kinds, **_layouts(size, depth)), op


def f8f6f4_mfmas(sum_error: float = 0) -> Iterator[tuple[MmaAtom, OpDef]]:
    """Those of CDNA 4, which are twice as fast: with no scales, and with one for each 32 terms.

    `sum_error` is that of the 8-bit ones.
    """
    pairs = list(itertools.product(FORMATS["ocp"], repeat=2))
    for size, (a, b) in itertools.product((16, 32), pairs):
        yield _f8f6f4(size, a, b, sum_error, is_scaled=False)
    for size, (a, b) in itertools.product((16, 32), [*pairs, ("fp4", "fp4")]):
        yield _f8f6f4(size, a, b, sum_error if a != "fp4" else 0, is_scaled=True)


def _f8f6f4(
    size: int, a: str, b: str, sum_error: float, *, is_scaled: bool
) -> tuple[MmaAtom, OpDef]:
    """A lane has 32 terms, in runs of 16 bytes (section 7.1.5.1), and the scale of one block."""
    groups, block = WAVE // size, _SCALED_TERMS // (2 if a == "fp4" else 1)
    shape = f"{size}x{size}x{groups * _SCALED_TERMS}"
    stem = f"mfma{'_scale' * is_scaled}_f32_{shape}_f8f6f4"
    scales = dict.fromkeys(("a_scale", "b_scale") * is_scaled, "i32")
    # With a constant 0 for both scales, LLVM picks the instruction that has none.
    x, y = (f"${name}" for name in scales) if is_scaled else "00"
    call = (
        f"scale.f32.{shape}.f8f6f4.${{a.suffix}}.${{b.suffix}}"
        f"({_OPERANDS}, i32 {_CODES[a]}, i32 {_CODES[b]}, i32 0, i32 {x}, i32 0, i32 {y})"
    )
    sums = Vector(f32, size * size // WAVE)
    op = _op(f"{stem}_{a}_{b}", Vector(i32, block // 4), sums, call, **scales)
    formats = {**FORMATS["ocp"], "fp4": _FLOAT4}
    fields = _float_bytes(formats[a], formats[b], sum_error) | _layouts(size, groups * block, 16)
    if not is_scaled:
        return MmaAtom(op=op.name, listing=f"v_{stem}", **fields), op
    own = _layouts(size, groups)
    scaling = {"a_scale": own["a"], "b_scale": own["b"]}
    return ScaledMmaAtom(op=op.name, listing=f"v_{stem}", may_sink=True, **fields, **scaling), op


def _float_bytes(a: str, b: str, sum_error: float) -> dict[str, Any]:
    return {"dtype": i8, "acc_dtype": f32, "encoding": a, "b_encoding": b, "sum_error": sum_error}
