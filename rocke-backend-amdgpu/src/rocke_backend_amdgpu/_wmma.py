"""The instructions of the wave32 chips, as atoms with their ops, and a target made of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from rocke.ir import OpDef, Queue, Scalar, Vector, bf16, f16, f32, i8, i16, i32
from rocke.layout import Layout, Point, steps
from rocke.target import BankRule, CopyAtom, MmaAtom, Target, TransposeAtom
from rocke_backend_amdgpu._dialect import IS_COPY, IS_READ, dialect
from rocke_backend_amdgpu._float8 import FORMATS
from rocke_backend_amdgpu._lanes import WAVE32_EXCHANGES
from rocke_backend_amdgpu._target import Instruction, amd_target

Generation = Literal["gfx11", "gfx12", "gfx12.5"]
Terms = Literal["f16", "bf16", "iu8", "fp8", "bf8"]

_WAVE, _SIZE = 32, 16
_QUEUE = "async"
_ENCODINGS = FORMATS["ocp"]

_RAW_BUFFER = 0x31027000  # a valid format, and only the offset is held against the size
_WAIT_FOR_DS = "call void @llvm.amdgcn.s.wait.dscnt(i16 0)"
# LLVM 22 gives packed bf16 arithmetic inline constants that gfx1250 reads as zero.
_NO_BF16_ARITHMETIC = '"target-features"="-bf16-pk-insts,-bf16-trans-insts"'
_DIALECTS = {
    # Bits 4 to 9 are lgkmcnt. The other counters are at their largest, and so are not waited for.
    "gfx11": dialect(
        lanes=_WAVE,
        lds_wait=f"call void @llvm.amdgcn.s.waitcnt(i32 {0xFC07})",
        buffer_flags=_RAW_BUFFER,
        has_agprs=False,
    ),
    "gfx12": dialect(lanes=_WAVE, lds_wait=_WAIT_FOR_DS, buffer_flags=_RAW_BUFFER, has_agprs=False),
    "gfx12.5": dialect(
        lanes=_WAVE,
        lds_wait=_WAIT_FOR_DS,
        buffer_flags=0,
        has_agprs=False,
        attributes=_NO_BF16_ARITHMETIC,
        has_banks=True,
        first_llvm=22,
    ),
}

_WAIT_FOR_COPIES = OpDef(
    "amdgpu.wait_asynccnt",
    llvm="call void @llvm.amdgcn.s.wait.asynccnt(i16 $immediate)",
    attributes={"immediate": "int"},
    effect="write",
)


def wmma(generation: Generation, terms: Terms) -> tuple[MmaAtom, OpDef]:
    """That generation's 16 x 16 WMMA with 32-bit sums. Its integers are signed."""
    dtype = {"f16": f16, "bf16": bf16}.get(terms, i8)
    acc_dtype = i32 if terms == "iu8" else f32
    depth = 64 // dtype.bytes if generation == "gfx12.5" else 16
    a, b = (_operand(generation, axis, depth, dtype) for axis in "mn")
    # On gfx11 the halves of the wave take the rows in turn.
    half = Point(m=1 if generation == "gfx11" else 8)
    rows = [basis for basis in steps("m", 1, _SIZE) if basis != half]
    acc = Layout({"m": _SIZE, "n": _SIZE}, rows, (*steps("n", 1, _SIZE), half))

    held, sums = Vector(dtype, len(a.elements)), Vector(acc_dtype, len(acc.elements))
    if dtype == i8:
        held = Vector(i32, held.bits // 32)
    elif dtype == bf16 and generation != "gfx12.5":  # these predate LLVM's bfloat type
        held = Vector(i16, held.length)
    name = f"wmma_{acc_dtype}_16x16x{depth}_{terms}" + f"_{terms}" * (terms in _ENCODINGS)
    op = OpDef(
        f"amdgpu.{name}",
        {"a": str(held), "b": str(held), "acc": str(sums)},
        {"out": str(sums)},
        f"$out = call ${{out.type}} @llvm.amdgcn.{name.replace('_', '.')}"
        f".${{out.suffix}}.${{a.suffix}}({_arguments(generation, terms)})",
    )
    kinds: dict[str, Any] = {"dtype": dtype, "acc_dtype": acc_dtype, "may_sink": True}
    encoding = _ENCODINGS.get(terms, "")
    return MmaAtom(op=op.name, a=a, b=b, acc=acc, encoding=encoding, listing=name, **kinds), op


def _operand(generation: Generation, axis: str, depth: int, dtype: Scalar) -> Layout:
    """On gfx11 both halves of the wave hold it all. Later they take runs of terms in turn."""
    run = {"gfx11": 0, "gfx12": 8 // dtype.bytes, "gfx12.5": 8}[generation]
    register = [basis for basis in steps("k", 1, depth) if basis["k"] != run]
    return Layout({axis: _SIZE, "k": depth}, register, (*steps(axis, 1, _SIZE), Point(k=run)))


def _arguments(generation: Generation, terms: Terms) -> str:
    """The flags ask for signed integers, and for no negation, clamping or reuse of operands."""
    a, b, acc = (f"${{{name}.type}} ${name}" for name in ("a", "b", "acc"))
    reuse = ", i1 false, i1 false" * (generation == "gfx12.5")
    if terms == "iu8":
        return f"i1 true, {a}, i1 true, {b}, {acc}{reuse}, i1 false"
    if generation != "gfx12.5":
        return f"{a}, {b}, {acc}"
    plain = "" if terms in _ENCODINGS else "i1 false, "
    return f"{plain}{a}, {plain}{b}, i16 0, {acc}{reuse}"


def async_load_to_lds(size: int) -> tuple[CopyAtom, OpDef]:
    """`global_load_async_to_lds`, of `size` bytes a lane. It has no range check."""
    op = OpDef(
        f"amdgpu.global_load_async_to_lds_b{8 * size}",
        {"source": "ptr<global>", "destination": "ptr<shared>"},
        {"token": f"token<{_QUEUE}>"},
        f"call void @llvm.amdgcn.global.load.async.to.lds.b{8 * size}"
        f"(ptr addrspace(1) $source, ptr addrspace(3) $destination, i32 0, i32 0){IS_COPY}",
        effect="write",
        queue=_QUEUE,
    )
    return CopyAtom(op=op.name, bytes=size, can_mask=False, listing=op.name.split(".")[1]), op


def transposing_load() -> tuple[TransposeAtom, OpDef]:
    """`ds_load_tr16_b128`: `result[l][n] = read[(l & 24) + n][l % 8]`."""
    op = OpDef(
        "amdgpu.ds_load_tr16_b128",
        {"address": "ptr<shared>"},
        {"out": "i16x8"},
        "$out = call <8 x i16> @llvm.amdgcn.ds.load.tr16.b128.v8i16(ptr addrspace(3) $address)"
        + IS_READ,
        effect="read",
    )
    register, listing = tuple(("lane", bit) for bit in range(3)), "ds_load_tr16_b128"
    lane = (*(("register", bit) for bit in range(3)), ("lane", 3), ("lane", 4))
    return TransposeAtom(op=op.name, bits=16, register=register, lane=lane, listing=listing), op


def wmma_target(
    name: str,
    *,
    generation: Generation,
    description: str,
    lds_bytes: int,
    compute_units: int,
    dies: int = 1,
    banks: BankRule,
    instructions: Sequence[Instruction],
    processor: str | None = None,
) -> Target:
    """A wave32 target. `processor` is LLVM's name, if not `name`."""
    copies = any(op.queue == _QUEUE for _, op in instructions)
    return amd_target(
        [*[(None, _WAIT_FOR_COPIES)] * copies, *WAVE32_EXCHANGES, *instructions],
        name=name,
        processor=processor or name,
        description=description,
        wave_size=_WAVE,
        max_registers=1024 if generation == "gfx12.5" else 256,
        shared_bytes=lds_bytes,
        compute_units=compute_units,
        dies=dies,
        banks=banks,
        queues={_QUEUE: Queue(_WAIT_FOR_COPIES.name, tuple(range(63)))} if copies else {},
        dialect=_DIALECTS[generation],
    )
