"""The 8-bit floats. To the instructions they are `fp8` and `bf8`, in the chip's own variant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from rocke.ir import OpDef, Scalar, bf16, f16, f32

Variant = Literal["ocp", "fnuz"]

FORMATS: dict[Variant, dict[str, str]] = {
    "ocp": {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"},
    "fnuz": {"fp8": "float8_e4m3fnuz", "bf8": "float8_e5m2fnuz"},
}


def float8_conversions(
    variant: Variant, *, to_halves: bool = False
) -> Iterator[tuple[None, OpDef]]:
    """The ops of `rocke.lang.encode` and `decode`. `to_halves` is for CDNA 4's `cvt_scalef32`."""
    for word, name in FORMATS[variant].items():
        yield None, _encode(word, name)
        yield None, _decode(name, f32, f"cvt.pk.f32.{word}(i32 $a")
        for half in (f16, bf16) * to_halves:
            yield None, _decode(name, half, f"cvt.scalef32.pk.{half}.{word}(i32 $a, float 1.0")


def _encode(word: str, name: str) -> OpDef:
    """Past the range it gives NaN or infinity, unless a mode is set that changes fp16 too."""
    call = f"call i32 @llvm.amdgcn.cvt.pk.{word}.f32"
    return OpDef(
        f"encode_{name}",
        {"a": "f32x4"},
        {"out": "i32"},
        "".join(f"$tmp.{n} = extractelement <4 x float> $a, i32 {n}\n" for n in range(4))
        + f"$tmp = {call}(float $tmp.0, float $tmp.1, i32 undef, i1 false)\n"
        f"$out = {call}(float $tmp.2, float $tmp.3, i32 $tmp, i1 true)",
    )


def _decode(name: str, to: Scalar, call: str) -> OpDef:
    pair = f"<2 x {to.llvm}>"
    return OpDef(
        f"decode_{name}_{to}",
        {"a": "i32"},
        {"out": f"{to}x4"},
        f"$tmp.low = call {pair} @llvm.amdgcn.{call}, i1 false)\n"
        f"$tmp.high = call {pair} @llvm.amdgcn.{call}, i1 true)\n"
        f"$out = shufflevector {pair} $tmp.low, {pair} $tmp.high, "
        "<4 x i32> <i32 0, i32 1, i32 2, i32 3>",
    )
