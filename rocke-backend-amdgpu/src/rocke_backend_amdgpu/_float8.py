"""The narrow floats. To the instructions, bytes are `fp8` and `bf8`, in the chip's own variant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from rocke.ir import OpDef, Scalar, bf16, f16, f32

Variant = Literal["ocp", "fnuz"]

FORMATS: dict[Variant, dict[str, str]] = {
    "ocp": {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"},
    "fnuz": {"fp8": "float8_e4m3fnuz", "bf8": "float8_e5m2fnuz"},
}

# LLVM 20 selects the wrong byte for fp4's bytes 1 and 2, so those are moved to 0 and 3.
_INNER_BYTES_OUTSIDE = f"$tmp = call i32 @llvm.amdgcn.perm(i32 $a, i32 $a, i32 {0x02000001})\n"
# Read as e4m3, the bytes 0 to 15 are themselves over 512.
_NIBBLES_AS_BYTES = (
    f"$tmp.even = and i32 $a, {0x0F0F0F0F}\n"
    "$tmp = lshr i32 $a, 4\n"
    f"$tmp.odd = and i32 $tmp, {0x0F0F0F0F}\n"
    f"$tmp.first = call i32 @llvm.amdgcn.perm(i32 $tmp.odd, i32 $tmp.even, i32 {0x05010400})\n"
    f"$tmp.second = call i32 @llvm.amdgcn.perm(i32 $tmp.odd, i32 $tmp.even, i32 {0x07030602})\n"
)


def float8_conversions(
    variant: Variant, *, to_halves: bool = False
) -> Iterator[tuple[None, OpDef]]:
    """The ops of `rocke.lang.encode` and `decode`. `to_halves` is for CDNA 4's `cvt_scalef32`."""
    for word, name in FORMATS[variant].items():
        yield None, _encode(word, name)
        yield None, _decode(name, f32, f"cvt.pk.f32.{word}(i32 $a")
        for half in (f16, bf16) * to_halves:
            yield None, _decode(name, half, f"cvt.scalef32.pk.{half}.{word}(i32 $a, float 1.0")
    for to in (f32, f16, bf16) * to_halves:
        places = ("$a", 0), ("$tmp", 0), ("$tmp", 3), ("$a", 3)
        calls = [f"fp4(i32 {word}, float 1.0, i32 {byte})" for word, byte in places]
        yield None, _decode_eight("float4_e2m1fn_x2", to, _INNER_BYTES_OUTSIDE, calls)
    for to in (f16, bf16) * to_halves:
        calls = [
            f"fp8(i32 $tmp.{word}, float 512.0, i1 {upper})"
            for word in ("first", "second")
            for upper in ("false", "true")
        ]
        yield None, _decode_eight("uint4", to, _NIBBLES_AS_BYTES, calls)


def _decode_eight(name: str, to: Scalar, start: str, calls: list[str]) -> OpDef:
    """Each of the calls converts two numbers."""
    pair = f"<2 x {to.llvm}>"

    def joined(result: str, count: int, low: str, high: str) -> str:
        half, indices = f"<{count // 2} x {to.llvm}>", ", ".join(f"i32 {n}" for n in range(count))
        return f"{result} = shufflevector {half} {low}, {half} {high}, <{count} x i32> <{indices}>"

    lines = [
        *(
            f"$tmp.{n} = call {pair} @llvm.amdgcn.cvt.scalef32.pk.{to}.{call}"
            for n, call in enumerate(calls)
        ),
        joined("$tmp.low", 4, "$tmp.0", "$tmp.1"),
        joined("$tmp.high", 4, "$tmp.2", "$tmp.3"),
        joined("$out", 8, "$tmp.low", "$tmp.high"),
    ]
    return OpDef(f"decode_{name}_{to}", {"a": "i32"}, {"out": f"{to}x8"}, start + "\n".join(lines))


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
