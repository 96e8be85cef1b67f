"""What every AMD target has, whatever its generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocke.ir import OpDef
from rocke.target import CopyAtom, MmaAtom, ScaledMmaAtom, Target, TransposeAtom
from rocke_backend_amdgpu._dialect import MAY_WRITE

_TURNS = (
    OpDef("turn_barrier", effect="write"),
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

# From the number of the wave's first thread, so no vector register has to keep the thread's own.
# LLVM may bring that number out of a branch in a vector register, which the asm could not take.
_THREAD_AFRESH = OpDef(
    "thread_afresh",
    {"first": "i32"},
    {"out": "i32"},
    "$tmp.first = call i32 @llvm.amdgcn.readfirstlane.i32(i32 $first)\n"
    '$tmp = call i32 asm sideeffect "", "=s,0"(i32 $tmp.first)\n'
    "$tmp.low = call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 $tmp)\n"
    "$out = call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 $tmp.low)",
    effect="write",
)

# It is no part of every fence, where it would double the time that LLVM's scheduler takes.
_LOADS_STAY = OpDef("loads_stay", llvm=MAY_WRITE, effect="write")

_PIN = OpDef("pin", {"a": "i32"}, llvm='call void asm sideeffect "", "v"(i32 $a)', effect="write")

Instruction = tuple[MmaAtom | CopyAtom | TransposeAtom | None, OpDef]


def bf16_by_addition() -> tuple[None, OpDef]:
    """For a chip that cannot convert to bf16: 3 instructions a pair, where LLVM's way takes 11."""
    rounded = "".join(
        f"$tmp.{x} = bitcast float ${x} to i32\n$tmp.{x}.up = add i32 $tmp.{x}, 32768\n"
        for x in ("low", "high")
    )
    halves = f"call i32 @llvm.amdgcn.perm(i32 $tmp.high.up, i32 $tmp.low.up, i32 {0x07060302})"
    operands = {"low": "f32", "high": "f32"}
    return None, OpDef("narrow_finite_bf16", operands, {"out": "i32"}, f"{rounded}$out = {halves}")


def amd_target(instructions: Sequence[Instruction], **fields: Any) -> Target:
    atoms = [atom for atom, _ in instructions]
    return Target(
        backend="amdgpu",
        api="hip",
        max_threads=1024,
        max_grid_threads=2**32 - 1,
        mma_atoms=tuple(atom for atom in atoms if type(atom) is MmaAtom),
        scaled_mma_atoms=tuple(atom for atom in atoms if isinstance(atom, ScaledMmaAtom)),
        copy_atoms=tuple(atom for atom in atoms if isinstance(atom, CopyAtom)),
        transpose_atoms=tuple(atom for atom in atoms if isinstance(atom, TransposeAtom)),
        ops=(
            _UNIFORM_LOAD,
            _THREAD_AFRESH,
            _LOADS_STAY,
            _PIN,
            *_TURNS,
            *(op for _, op in instructions),
        ),
        **fields,
    )
