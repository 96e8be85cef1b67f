"""Hopper's facts, and its instructions other than the matrix ones."""

from __future__ import annotations

from rocke.ir import OpDef, Queue
from rocke.target import BankRule, CopyAtom, RegisterPool, Target
from rocke_arch_sm90._dialect import DIALECT, WINDOW_ACCESS, asm, packed, shared_address, struct
from rocke_arch_sm90._mma import MMA_ATOMS, OPS, SHARED_MMA_ATOMS, TMA


def _cp_async(size: int) -> tuple[CopyAtom, OpDef]:
    """The `cp.async` of that size. Each copy is a group of its own, so a wait can count copies."""
    level = "cg" if size == 16 else "ca"
    text = f"cp.async.{level}.shared.global [#0], [#1], {size}, #2; cp.async.commit_group;"
    op = OpDef(
        f"sm90.cp_async_b{8 * size}",
        {"window": "ptr<window>", "offset": "i32", "mask": "i1", "destination": "ptr<shared>"},
        {"token": "token<cp_async>"},
        f"{WINDOW_ACCESS}{shared_address('destination')}"
        "$tmp.lane = call i32 @llvm.nvvm.read.ptx.sreg.laneid()\n"
        f"$tmp.own = mul i32 $tmp.lane, {size}\n"
        "$tmp.to = add i32 $tmp.destination, $tmp.own\n"
        f"$tmp.size = select i1 $tmp.on, i32 {size}, i32 0\n"
        + asm("void", text, "r,l,r", "i32 $tmp.to", "ptr addrspace(1) $tmp.at", "i32 $tmp.size"),
        effect="write",
        queue="cp_async",
    )
    return CopyAtom(op=op.name, bytes=size, listing=rf"cp.async.{level}.*\], {size},"), op


def _nibbles_to_bf16(name: str, offset: int) -> OpDef:
    """An op of `rocke.lang.decode`. In the last bits of bf16's 128, a nibble adds itself to it."""
    magic = (0x4300 + offset) * 0x10001
    pairs = "".join(
        f"prmt.b32 $${n}, word, odd, {0x4400 + 0x1111 * n}; "
        f"lop3.b32 $${n}, $${n}, {0x000F000F}, {magic}, 0x6A; "  # (a & b) ^ c
        f"sub.rn.bf16x2 $${n}, $${n}, base; "
        for n in range(4)
    )
    start = f"mov.b32 word, $$4; shr.u32 odd, word, 4; mov.b32 base, {magic};"
    text = f"{{ .reg .b32 word, odd, base; {start} {pairs}}}"
    words = packed("i32", 4).replace("${out.type}", "<4 x i32>").replace("$out", "$tmp.words")
    return OpDef(
        f"decode_{name}_bf16",
        {"a": "i32"},
        {"out": "bf16x8"},
        f'$tmp = call {struct("i32", 4)} asm "{text}", "=r,=r,=r,=r,r"(i32 $a)\n{words}\n'
        "$out = bitcast <4 x i32> $tmp.words to <8 x bfloat>",
    )


_NIBBLES = _nibbles_to_bf16("uint4", 0), _nibbles_to_bf16("int4", 8)
_COPIES = [_cp_async(size) for size in (4, 8, 16)]


def _shuffle(name: str, mode: str, lanes: int, clamp: int) -> OpDef:
    call = f"call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 -1, i32 $a, i32 {lanes}, i32 {clamp})"
    return OpDef(f"{name}_{lanes}", {"a": "i32"}, {"out": "i32"}, f"$out = {call}", effect="read")


_SHUFFLES = (
    *(_shuffle("lane_xor", "bfly", mask, 31) for mask in (1, 2, 4, 8, 16)),
    *(_shuffle("lane_up", "up", count, 0) for count in (1, 2, 4, 8)),
)

_REGISTER_LIMIT = OpDef(
    "register_limit",
    llvm='"nvvm.maxnreg"="$registers"',
    attributes={"registers": "int"},
    effect="write",
    doc="A thread takes no more. As for `cluster`, its template is the function's attributes.",
)

# LLVM cannot share this reading of the thread's number with another, or move it out of a loop.
_THREAD_AFRESH = OpDef(
    "thread_afresh",
    {"first": "i32"},
    {"out": "i32"},
    '$out = call i32 asm sideeffect "mov.u32 $$0, %tid.x;", "=r"()',
    effect="write",
)

_WAITS = {
    queue: OpDef(
        f"sm90.{queue}_wait",
        llvm=asm("void", f"{instruction} $immediate;", ""),
        attributes={"immediate": "int"},
        effect="write",
    )
    for queue, instruction in (
        ("cp_async", "cp.async.wait_group"),
        ("wgmma", "wgmma.wait_group.sync.aligned"),
    )
}
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}

TARGET = Target(
    name="sm90",
    aliases=("sm90a", "sm_90", "sm_90a"),
    description="NVIDIA H100 and H200 (Hopper)",
    backend="nvptx",
    api="cuda",
    wave_size=32,
    max_threads=1024,
    max_grid_threads=2**36 - 32,
    max_registers=255,
    shared_bytes=227 * 1024,
    compute_units=132,
    min_atomic_bytes=2,
    max_cluster=8,  # which every Hopper part can place
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    mma_atoms=MMA_ATOMS,
    shared_mma_atoms=SHARED_MMA_ATOMS,
    tensor_copy=TMA,
    register_pool=RegisterPool(registers=65536, waves=4, step=8, most=248),
    copy_atoms=tuple(atom for atom, _ in _COPIES),
    queues={
        "cp_async": Queue(_WAITS["cp_async"].name, tuple(range(63))),
        "wgmma": Queue(_WAITS["wgmma"].name, tuple(range(8))),
    },
    ops=(
        *(_REGISTER_LIMIT, _THREAD_AFRESH, *_SHUFFLES, *OPS, *_NIBBLES, *_WAITS.values()),
        *(op for _, op in _COPIES),
    ),
    dialect=DIALECT,
)
