"""Hopper's facts and instructions. The lane maps are those of the PTX manual's matrix fragments."""

from __future__ import annotations

from rocke.ir import OpDef, Queue, Scalar, bf16, f16, f32
from rocke.layout import Layout, Point, span, steps
from rocke.target import (
    BankRule,
    CopyAtom,
    MmaAtom,
    RegisterPool,
    SharedMmaAtom,
    Target,
    TensorCopyAtom,
)
from rocke_arch_sm90._dialect import (
    DIALECT,
    WINDOW_ACCESS,
    asm,
    listed,
    packed,
    shared_address,
    struct,
    unpacked,
)

# TMA with the 128-byte swizzle. The launcher's tensor maps and wgmma's descriptors name that mode.
_TMA = TensorCopyAtom(
    row_bytes=128,
    max_rows=256,
    flips=((7, 4), (8, 5), (9, 6)),
    alignment=16,
    listing="cp.async.bulk.tensor",
)

_WGMMA_COLUMNS = (64, 128, 160, 192, 256)
_A_REGISTERS = (Point(k=1), Point(m=8), Point(k=8))

_COMMIT = OpDef(
    "sm90.wgmma_commit",
    results={"token": "token<wgmma>"},
    llvm=asm("void", "wgmma.commit_group.sync.aligned;", ""),
    effect="write",
    queue="wgmma",
)


def _lanes(row: str, column: str) -> tuple[Point, ...]:
    """Each group of four lanes holds eight neighbours in one of eight rows."""
    return steps(column, 2, 8) + steps(row, 1, 8)


def _mma(dtype: Scalar) -> tuple[MmaAtom, OpDef]:
    counts = {"a": 4, "b": 2, "acc": 4}
    arguments = [
        f"{'float' if name == 'acc' else 'i32'} $tmp.{name}{index}"
        for name, count in counts.items()
        for index in range(count)
    ]
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 "
        f"{listed(0, 4)}, {listed(4, 4)}, {listed(8, 2)}, {listed(0, 4)};"
    )
    call = asm(struct("float", 4), text, "=f,=f,=f,=f,r,r,r,r,r,r,0,1,2,3", *arguments)
    op = OpDef(
        f"sm90.mma_16x8x16_{dtype}",
        {"a": "i32x4", "b": "i32x2", "acc": "f32x4"},
        {"out": "f32x4"},
        "".join(map(unpacked, counts, counts.values())) + f"$tmp = {call}\n{packed('float', 4)}",
    )
    atom = MmaAtom(
        op=op.name,
        listing=f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}",
        dtype=dtype,
        acc_dtype=f32,
        a=Layout({"m": 16, "k": 16}, _A_REGISTERS, _lanes("m", "k")),
        b=Layout({"n": 8, "k": 16}, [Point(k=1), Point(k=8)], _lanes("n", "k")),
        acc=Layout({"m": 16, "n": 8}, [Point(n=1), Point(m=8)], _lanes("m", "n")),
    )
    return atom, op


def _on_sums(name: str, count: int, text: str, shared: str = "") -> OpDef:
    """An op that updates a warpgroup's sums in place. To LLVM they are tied results.

    `shared` names the operands that it reads from shared memory. With only b, a is in registers.
    """
    each, words = range(count), 4 * (shared == "b")
    constraints = [*["=f"] * count, *["r"] * words, *["l"] * len(shared), *map(str, each)]
    arguments = [
        *(f"i32 $tmp.a{n}" for n in range(words)),
        *(f"i64 $tmp.{x}.whole" for x in shared),
        *(f"float $in{n}" for n in each),
    ]
    call = asm(sums := struct("float", count), text, ",".join(constraints), *arguments)
    attributes = [f"{x}_{what}" for x in shared for what in ("offset", "panel", "transposed")]
    return OpDef(
        name,
        ({"a": f"i32x{words}"} if words else {})
        | dict.fromkeys(shared, "ptr<shared>")
        | {f"in{n}": "f32" for n in each},
        {f"out{n}": "f32" for n in each},
        unpacked("a", words)
        + "".join(map(_descriptor, shared))
        + f"$tmp = {call}\n"
        + "\n".join(f"$out{n} = extractvalue {sums} $tmp, {n}" for n in each),
        attributes=dict.fromkeys([*attributes, "accumulate"] if shared else [], "int"),
        effect="write",
    )


def _descriptor(operand: str) -> str:
    """The address and the panels' stride in 16 bytes, the stride of eight rows, and the swizzle."""
    name, fixed = f"$tmp.{operand}", _TMA.period // 16 << 32 | 1 << 62
    return (
        f"{shared_address(operand)}"
        f"{name}.units = lshr i32 {name}, 4\n"
        f"{name}.base = and i32 {name}.units, 16383\n"
        f"{name}.offset = lshr i32 ${operand}_offset, 4\n"
        f"{name}.panel = shl i32 ${operand}_panel, 12\n"
        f"{name}.constant = or i32 {name}.offset, {name}.panel\n"
        f"{name}.both = add i32 {name}.base, {name}.constant\n"
        f"{name}.low = zext i32 {name}.both to i64\n"
        f"{name}.whole = or i64 {name}.low, {fixed}\n"
    )


def _wgmma(columns: int, dtype: Scalar) -> tuple[SharedMmaAtom, OpDef, OpDef]:
    count, name = columns // 2, f"sm90.wgmma_64x{columns}x16_{dtype}"
    start = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {listed(0, count)}"
    shared = f"{start}, #{count}, #{count + 1}, $accumulate, 1, 1, $a_transposed, $b_transposed;"
    held = f"{start}, {listed(count, 4)}, #{count + 4}, $accumulate, 1, 1, $b_transposed;"
    register, waves = (Point(n=1), Point(m=8), *steps("n", 8, span(columns))), steps("m", 16, 64)
    atom = SharedMmaAtom(
        op=name,
        listing=f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}",
        op_from_registers=f"{name}_held",
        begin=f"sm90.wgmma_begin_{columns}",
        commit=_COMMIT.name,
        end=f"sm90.wgmma_end_{columns}",
        dtype=dtype,
        acc_dtype=f32,
        a=Layout({"m": 64, "k": 16}, _A_REGISTERS, _lanes("m", "k"), waves),
        acc=Layout({"m": 64, "n": columns}, register, _lanes("m", "n"), waves),
    )
    return atom, _on_sums(name, count, shared, "ab"), _on_sums(f"{name}_held", count, held, "b")


def _cp_async(size: int) -> tuple[CopyAtom, OpDef]:
    """Each copy is a group of its own, so a wait can count copies."""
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


_MMAS = [_mma(dtype) for dtype in (f16, bf16)]
_WGMMAS = [_wgmma(columns, dtype) for dtype in (f16, bf16) for columns in _WGMMA_COLUMNS]
_COPIES = [_cp_async(size) for size in (4, 8, 16)]
_BRACKETS = {"begin": "wgmma.fence.sync.aligned;", "end": ""}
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
    shared_bytes=227 * 1024,
    compute_units=132,
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    mma_atoms=tuple(atom for atom, _ in _MMAS),
    shared_mma_atoms=tuple(atom for atom, *_ in _WGMMAS),
    tensor_copy=_TMA,
    register_pool=RegisterPool(registers=65536, waves=4, step=8, most=248),
    copy_atoms=tuple(atom for atom, _ in _COPIES),
    queues={
        "cp_async": Queue(_WAITS["cp_async"].name, tuple(range(63))),
        "wgmma": Queue(_WAITS["wgmma"].name, tuple(range(8))),
    },
    ops=(
        _COMMIT,
        *_WAITS.values(),
        *(op for _, op in (*_MMAS, *_COPIES)),
        *(op for _, *ops in _WGMMAS for op in ops),
        *(
            _on_sums(f"sm90.wgmma_{side}_{columns}", columns // 2, text)
            for side, text in _BRACKETS.items()
            for columns in _WGMMA_COLUMNS
        ),
    ),
    dialect=DIALECT,
)
