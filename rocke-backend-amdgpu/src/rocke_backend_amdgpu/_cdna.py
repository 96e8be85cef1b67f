"""The instructions that CDNA chips share, as atoms with their ops, and a target made of them."""

from __future__ import annotations

from collections.abc import Sequence

from rocke.ir import OpDef, Queue, Scalar, Vector, bf16, f32, i16
from rocke.layout import Layout, steps
from rocke.target import BankRule, CopyAtom, MmaAtom, Target, TransposeAtom
from rocke_backend_amdgpu._dialect import IS_COPY, IS_READ, MASKED_OFFSET, dialect
from rocke_backend_amdgpu._target import Instruction, amd_target

_WAVE = 64
_QUEUE = "vmem"

_WAITCNT = OpDef(
    "amdgpu.waitcnt",
    llvm="call void @llvm.amdgcn.s.waitcnt(i32 $immediate)",
    attributes={"immediate": "int"},
    effect="write",
)


def _waitcnt(*, vm: int = 63, lgkm: int = 15) -> int:
    """The immediate of gfx9's `s_waitcnt`. A counter at its largest value is not waited for."""
    return vm & 15 | 7 << 4 | lgkm << 8 | vm >> 4 << 14


_DIALECT = dialect(
    lanes=_WAVE,
    lds_wait=f"call void @llvm.amdgcn.s.waitcnt(i32 {_waitcnt(lgkm=0)})",
    buffer_flags=0x27000,  # 32-bit data, no swizzle
    has_agprs=True,
)


def mfma(size: int, depth: int, dtype: Scalar, intrinsic: str) -> tuple[MmaAtom, OpDef]:
    """A `size` x `size` x `depth` MFMA with fp32 sums, by LLVM's name after `llvm.amdgcn.mfma.`."""
    held, groups = size * depth // _WAVE, _WAVE // size

    def operand(axis: str) -> Layout:
        lanes = steps(axis, 1, size) + steps("k", held, depth)
        return Layout({axis: size, "k": depth}, steps("k", 1, held), lanes)

    # Four rows a lane, then the groups of lanes, then more registers.
    acc = Layout(
        {"m": size, "n": size},
        register=steps("m", 1, 4) + steps("m", 4 * groups, size),
        lane=steps("n", 1, size) + steps("m", 4, 4 * groups),
    )
    # The intrinsics that predate LLVM's bfloat type take its bits as integers.
    terms = Vector(i16 if dtype == bf16 and intrinsic.endswith(".1k") else dtype, held)
    sums = Vector(f32, size * size // _WAVE)
    op = OpDef(
        f"amdgpu.mfma_f32_{size}x{size}x{depth}_{dtype}",
        {"a": str(terms), "b": str(terms), "acc": str(sums)},
        {"out": str(sums)},
        f"$out = call ${{out.type}} @llvm.amdgcn.mfma.{intrinsic}"
        "(${a.type} $a, ${b.type} $b, ${acc.type} $acc, i32 0, i32 0, i32 0)",
    )
    listing, a, b = f"v_mfma_f32_{size}x{size}x{depth}_?{dtype}", operand("m"), operand("n")
    return MmaAtom(op=op.name, dtype=dtype, acc_dtype=f32, a=a, b=b, acc=acc, listing=listing), op


def load_to_lds(size: int) -> tuple[CopyAtom, OpDef]:
    """`buffer_load ... lds`, of `size` bytes a lane."""
    op = OpDef(
        f"amdgpu.load_to_lds_b{8 * size}",
        {"window": "ptr<window>", "offset": "i32", "mask": "i1", "destination": "ptr<shared>"},
        {"token": f"token<{_QUEUE}>"},
        MASKED_OFFSET + "call void @llvm.amdgcn.raw.ptr.buffer.load.lds(ptr addrspace(8) $window, "
        f"ptr addrspace(3) $destination, i32 {size}, i32 $tmp, i32 0, i32 0, i32 0){IS_COPY}",
        effect="write",
        queue=_QUEUE,
    )
    listing = rf"buffer_load_dword{f'x{size // 4}' * (size > 4)} .* lds"
    return CopyAtom(op=op.name, bytes=size, listing=listing), op


def transposing_read() -> tuple[TransposeAtom, OpDef]:
    """`ds_read_b64_tr_b16`: `result[l][n] = read[(l & 48) + 4 * n + l % 16 // 4][l % 4]`."""
    op = OpDef(
        "amdgpu.ds_read_b64_tr_b16",
        {"address": "ptr<shared>"},
        {"out": "i16x4"},
        "$out = call <4 x i16> @llvm.amdgcn.ds.read.tr16.b64.v4i16(ptr addrspace(3) $address)"
        + IS_READ,
        effect="read",
    )
    lane = (("lane", 2), ("lane", 3), ("register", 0), ("register", 1), ("lane", 4), ("lane", 5))
    register, listing = (("lane", 0), ("lane", 1)), "ds_read_b64_tr_b16"
    return TransposeAtom(op=op.name, bits=16, register=register, lane=lane, listing=listing), op


def cdna_target(
    name: str,
    *,
    description: str,
    lds_bytes: int,
    compute_units: int,
    dies: int,
    banks: BankRule,
    instructions: Sequence[Instruction],
    is_default: bool = False,
    processor: str | None = None,
) -> Target:
    """A wave64 target that waits with `s_waitcnt`. `processor` is LLVM's name, if not `name`."""
    # 63 would not wait at all, so 62 is the loosest count.
    queue = Queue(_WAITCNT.name, tuple(_waitcnt(vm=left) for left in range(63)))
    return amd_target(
        [(None, _WAITCNT), *instructions],
        name=name,
        processor=processor or name,
        description=description,
        is_default=is_default,
        wave_size=_WAVE,
        shared_bytes=lds_bytes,
        compute_units=compute_units,
        dies=dies,
        banks=banks,
        queues={_QUEUE: queue},
        dialect=_DIALECT,
    )
