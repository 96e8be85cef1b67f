"""The instructions that CDNA chips share, as atoms with their ops, and a target made of them."""

from __future__ import annotations

from collections.abc import Sequence

from rocke.ir import Dialect, OpDef, Queue
from rocke.target import BankRule, CopyAtom, Target, TransposeAtom
from rocke_backend_amdgpu._dialect import (
    HAS_ERRATA,
    IS_COPY,
    IS_READ,
    MASKED_OFFSET,
    NO_PACKED_F32,
    dialect,
)
from rocke_backend_amdgpu._lanes import WAVE64_EXCHANGES
from rocke_backend_amdgpu._mfma import WAVE
from rocke_backend_amdgpu._target import Instruction, amd_target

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


def _dialect(processor: str) -> Dialect:
    return dialect(
        lanes=WAVE,
        lds_wait=f"call void @llvm.amdgcn.s.waitcnt(i32 {_waitcnt(lgkm=0)})",
        store_wait=f"call void @llvm.amdgcn.s.waitcnt(i32 {_waitcnt(vm=0)})",
        buffer_flags=0x27000,  # 32-bit data, no swizzle
        has_agprs=True,
        attributes=NO_PACKED_F32 if processor == HAS_ERRATA else "",
    )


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


def transposing_read(bits: int = 16) -> tuple[TransposeAtom, OpDef]:
    """`ds_read_b64_tr_b16` or `_b8`. With c elements in a lane's 64 bits,
    `result[l][n] = read[(l & 48) + 16 // c * n + l % 16 // c][l % c]`.
    """
    name, result = f"ds_read_b64_tr_b{bits}", {16: "i16x4", 8: "i32x2"}[bits]
    op = OpDef(
        f"amdgpu.{name}",
        {"address": "ptr<shared>"},
        {"out": result},
        f"$out = call ${{out.type}} @llvm.amdgcn.ds.read.tr{bits}.b64.${{out.suffix}}"
        f"(ptr addrspace(3) $address){IS_READ}",
        effect="read",
    )
    own, lanes = (64 // bits).bit_length() - 1, [("lane", bit) for bit in range(6)]
    lane = (*lanes[own:4], *(("register", bit) for bit in range(own)), *lanes[4:])
    register = tuple(lanes[:own])
    return TransposeAtom(op=op.name, bits=bits, register=register, lane=lane, listing=name), op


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
        [(None, _WAITCNT), *WAVE64_EXCHANGES, *instructions],
        name=name,
        processor=processor or name,
        description=description,
        is_default=is_default,
        wave_size=WAVE,
        max_registers=512,  # with the accumulation registers
        shared_bytes=lds_bytes,
        compute_units=compute_units,
        dies=dies,
        banks=banks,
        queues={_QUEUE: queue},
        dialect=_dialect(processor or name),
    )
