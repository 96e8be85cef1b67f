"""The instructions that CDNA chips share, as atoms with their ops, and a target made of them."""

from __future__ import annotations

from collections.abc import Sequence

from rocke.ir import OpDef, Queue, Scalar, Vector, bf16, f32, i16
from rocke.layout import Layout, steps
from rocke.target import BankRule, CopyAtom, MmaAtom, Target, TransposeAtom
from rocke_backend_amdgpu._dialect import DIALECT, IS_COPY, IS_READ, MASKED_OFFSET, barrier, waitcnt

_WAVE = 64
_QUEUE = "vmem"

_WAITCNT = OpDef(
    "amdgpu.waitcnt",
    llvm="call void @llvm.amdgcn.s.waitcnt(i32 $immediate)",
    attributes={"immediate": "int"},
    effect="write",
)

_TURNS = (
    OpDef("turn_barrier", llvm=barrier(), effect="write"),
    OpDef(
        "wave_priority",
        llvm="call void @llvm.amdgcn.s.setprio(i16 $level)",
        attributes={"level": "int"},
        effect="write",
    ),
)

# From the constant address space LLVM loads by the scalar unit, which `vmcnt` does not count.
_UNIFORM_LOAD = OpDef(
    "uniform_load",
    {"address": "ptr<global>"},
    {"out": "i32"},
    "$tmp = addrspacecast ptr addrspace(1) $address to ptr addrspace(4)\n"
    "$out = load i32, ptr addrspace(4) $tmp, align 4",
    effect="read",
)

Instruction = tuple[MmaAtom | CopyAtom | TransposeAtom | None, OpDef]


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


def bf16_by_addition() -> tuple[None, OpDef]:
    """For a chip that cannot convert to bf16: 3 instructions a pair, where LLVM's way takes 11."""
    rounded = "".join(
        f"$tmp.{x} = bitcast float ${x} to i32\n$tmp.{x}.up = add i32 $tmp.{x}, 32768\n"
        for x in ("low", "high")
    )
    halves = f"call i32 @llvm.amdgcn.perm(i32 $tmp.high.up, i32 $tmp.low.up, i32 {0x07060302})"
    operands = {"low": "f32", "high": "f32"}
    return None, OpDef("narrow_finite_bf16", operands, {"out": "i32"}, f"{rounded}$out = {halves}")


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
    atoms = [atom for atom, _ in instructions]
    return Target(
        name=name,
        processor=processor or name,
        description=description,
        backend="amdgpu",
        api="hip",
        is_default=is_default,
        wave_size=_WAVE,
        max_threads=1024,
        max_grid_threads=2**32 - 1,
        shared_bytes=lds_bytes,
        compute_units=compute_units,
        dies=dies,
        banks=banks,
        mma_atoms=tuple(atom for atom in atoms if isinstance(atom, MmaAtom)),
        copy_atoms=tuple(atom for atom in atoms if isinstance(atom, CopyAtom)),
        transpose_atoms=tuple(atom for atom in atoms if isinstance(atom, TransposeAtom)),
        # 63 would not wait at all, so 62 is the loosest count.
        queues={_QUEUE: Queue(_WAITCNT.name, tuple(waitcnt(vm=left) for left in range(63)))},
        ops=(_WAITCNT, _UNIFORM_LOAD, *_TURNS, *(op for _, op in instructions)),
        dialect=DIALECT,
    )
