"""How the portable ops are spelt for LLVM's NVPTX target, much of it as inline PTX."""

from __future__ import annotations

from collections.abc import Iterator

from rocke.ir import Dialect, Flavor

TRIPLE = "nvptx64-nvidia-cuda"


def asm(result: str, text: str, constraints: str, *arguments: str) -> str:
    """A call of inline PTX that keeps its place among memory accesses. `#0` is an operand."""
    clobbers = ",".join(filter(None, (constraints, "~{memory}")))
    body = text.replace("#", "$$")
    return f'call {result} asm sideeffect "{body}", "{clobbers}"({", ".join(arguments)}) convergent'


def shared_address(name: str) -> str:
    """Defines `$tmp.NAME`, the 32 bits by which PTX addresses shared memory."""
    return f"$tmp.{name} = ptrtoint ptr addrspace(3) ${name} to i32\n"


# A window is its base address, or null where it is not enabled.
WINDOW_ACCESS = (
    "$tmp.enabled = icmp ne ptr addrspace(1) $window, null\n"
    "$tmp.on = and i1 $tmp.enabled, $mask\n"
    "$tmp.bytes = zext i32 $offset to i64\n"
    "$tmp.at = getelementptr i8, ptr addrspace(1) $window, i64 $tmp.bytes\n"
)
_AT, _ON = "ptr addrspace(1) $tmp.at", "i1 $tmp.on"


def _window_templates() -> Iterator[tuple[str, str]]:
    """Predicated loads and stores. LLVM has none, and a branch round each would serialise them."""
    for type, width, register in ("i8", "b8", "h"), ("i16", "b16", "h"), ("i32", "b32", "r"):
        held = "i32" if register == "r" else "i16"
        text = f"@#2 ld.global.{width} #0, [#1+$immediate];"
        load = asm(held, text, f"={register},l,b,0", _AT, _ON, f"{held} 0")
        narrow = f"{'trunc' if type == 'i8' else 'bitcast'} {held} $tmp to {type}"
        yield f"window_load.{type}", f"{WINDOW_ACCESS}$tmp = {load}\n$out = {narrow}"
        widen = f"{'zext' if type == 'i8' else 'bitcast'} {type} $value to {held}"
        text = f"@#1 st.global.{width} [#0+$immediate], #2;"
        store = asm("void", text, f"l,b,{register}", _AT, _ON, f"{held} $tmp")
        yield f"window_store.{type}", f"{WINDOW_ACCESS}$tmp = {widen}\n{store}"
    for count in (2, 4):
        words = range(count)
        text = f"@#{count + 1} ld.global.v{count}.b32 {listed(0, count)}, [#{count}+$immediate];"
        constraints = ",".join([*["=r"] * count, "l", "b", *map(str, words)])
        load = asm(struct("i32", count), text, constraints, _AT, _ON, *["i32 0"] * count)
        yield f"window_load.i32x{count}", f"{WINDOW_ACCESS}$tmp = {load}\n{packed('i32', count)}"
        text = f"@#1 st.global.v{count}.b32 [#0+$immediate], {listed(2, count)};"
        store = asm(
            "void", text, "l,b" + ",r" * count, _AT, _ON, *(f"i32 $tmp.value{n}" for n in words)
        )
        yield f"window_store.i32x{count}", f"{WINDOW_ACCESS}{unpacked('value', count)}{store}"


def listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"#{first + index}" for index in range(count)) + "}"


def struct(type: str, count: int) -> str:
    return "{" + ", ".join([type] * count) + "}"


def unpacked(name: str, count: int) -> str:
    """Defines `$tmp.NAME0` and so on, the elements of a vector operand."""
    lines = (
        f"$tmp.{name}{n} = extractelement ${{{name}.type}} ${name}, i32 {n}\n" for n in range(count)
    )
    return "".join(lines)


def packed(type: str, count: int) -> str:
    """Defines the vector `$out` from the struct `$tmp`."""
    names = ["poison", *(f"$tmp.first{n}" for n in range(1, count)), "$out"]
    return "\n".join(
        f"$tmp.{n} = extractvalue {struct(type, count)} $tmp, {n}\n"
        f"{names[n + 1]} = insertelement ${{out.type}} {names[n]}, {type} $tmp.{n}, i32 {n}"
        for n in range(count)
    )


def _elected(instruction: str) -> str:
    """The instruction for one elected lane of the wave, once they are all here."""
    return f"{{ .reg .pred one; elect.sync _|one, -1; @one {instruction}; }}"


def _on_mbarrier(text: str, constraints: str = "", *arguments: str) -> str:
    return shared_address("signal") + asm(
        "void", text, "r" + constraints, "i32 $tmp.signal", *arguments
    )


def _tma_templates(rank: int) -> Iterator[tuple[str, str]]:
    """TMA's load and store. A store joins a group of the elected thread, always the same one."""
    start, box = f"cp.async.bulk.tensor.{rank}d", f"[#1, {listed(2, rank)}]"
    constraints = "r,l" + ",r" * rank
    operands = ["i32 $tmp.shared", "ptr $map", *(f"i32 $x{axis}" for axis in range(rank))]
    copy = f"{start}.shared::cluster.global.mbarrier::complete_tx::bytes [#0], {box}, [#{rank + 2}]"
    call = asm("void", _elected(copy), constraints + ",r", *operands, "i32 $tmp.signal")
    yield f"tensor_copy_{rank}d", shared_address("shared") + shared_address("signal") + call
    copy = copy.replace("::bytes", "::bytes.multicast::cluster") + f", #{rank + 3}"
    operands_of_all = *operands, "i32 $tmp.signal", "i16 $tmp.ranks"
    yield (
        f"tensor_multicast_{rank}d",
        shared_address("shared")
        + shared_address("signal")
        + "$tmp.ranks = trunc i32 $ranks to i16\n"
        + asm("void", _elected(copy), constraints + ",r,h", *operands_of_all),
    )
    store = _elected(f"{start}.global.shared::cta.bulk_group {box}, [#0]")
    call = asm("void", f"bar.warp.sync -1; {store} {_COMMIT_STORES}", constraints, *operands)
    yield f"tensor_store_{rank}d", shared_address("shared") + call


def _approximations() -> Iterator[tuple[str, str]]:
    """These are inline PTX because LLVM renames their intrinsics from one version to the next."""

    def call(instruction: str, operand: str) -> str:
        text = f'"{instruction}.approx.ftz.f32 $$0, $$1;", "=f,f"'
        return f"$out = call float asm {text}(float {operand}) nounwind willreturn memory(none)"

    for name, own in {"log2": "lg2", "sqrt": "sqrt", "rsqrt": "rsqrt", "reciprocal": "rcp"}.items():
        yield f"approx_{name}", call(own, "$a")
    for name in ("sin", "cos"):
        yield f"approx_{name}", "$tmp = fmul float $a, 0x401921FB60000000\n" + call(name, "$tmp")


def _remote_address(name: str) -> str:
    """Defines `$tmp.remote`, the address of that operand in the workgroup of `$rank`."""
    mapped = asm(
        "i32", "mapa.shared::cluster.u32 #0, #1, #2;", "=r,r,r", f"i32 $tmp.{name}", "i32 $rank"
    )
    return f"{shared_address(name)}$tmp.remote = {mapped}\n"


def _on_named_barrier(verb: str) -> str:
    """A wait or an arrival at a team's ping-pong barrier. 0 and 1 are the general barriers."""
    return "$tmp = add i32 $team, 2\n" + asm("void", f"bar.{verb} #0, $threads;", "r", "i32 $tmp")


# ptxas would hoist a wait above the work that is meant to overlap it, but not above a loop.
# This one never repeats, because no launch asks for exactly one byte of shared memory.
_NEVER_LOOPS = (
    "{ .reg .pred on; .reg .b32 x; mov.b32 x, %dynamic_smem_size; setp.eq.u32 on, x, 1; "
    "again: @on mov.b32 x, %clock; setp.eq.u32 on, x, 1; @on bra again; }"
)
_COMMIT_STORES = "cp.async.bulk.commit_group;"
_SHUFFLE = "$out = call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 $a, i32 {}, i32 31)"

_TEMPLATES = {
    "thread_id": "$out = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
    "block_id": "$out = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.${axis}()",
    "uniform": _SHUFFLE.format(0),
    "lane_read": _SHUFFLE.format("$lane"),
    "lane_any": "$out = call i1 @llvm.nvvm.vote.any.sync(i32 -1, i1 $a)",
    "exp2.f32": "$out = call float @llvm.nvvm.ex2.approx.ftz.f32(float $a)",
    **dict(_approximations()),
    # ptxas does the scheduling, and takes no hints.
    "schedule_fence": "",
    "schedule_turn": "",
    "schedule_join": asm("void", _NEVER_LOOPS, ""),
    "barrier": asm("void", "bar.sync 0;", ""),
    "team_barrier": asm("void", "bar.sync 1, $threads;", ""),
    "global_fence": "",  # `bar.sync` orders all its threads' accesses, in any memory
    "atomic": (
        "$out = atomicrmw $operation ptr addrspace(1) $address, ${value.type} $value "
        'syncscope("device") monotonic'
    ),
    "atomic_compare_exchange": (
        "$tmp = cmpxchg ptr addrspace(1) $address, ${value.type} $expected, ${value.type} $value "
        'syncscope("device") monotonic monotonic\n'
        "$out = extractvalue { ${value.type}, i1 } $tmp, 0"
    ),
    "store_wait": "",
    "device_fence": asm("void", "fence.acq_rel.gpu;", ""),
    "window": "$out = select i1 $enabled, ptr addrspace(1) $base, ptr addrspace(1) null",
    **dict(_window_templates()),
    "tensor_copy_fence": asm("void", "fence.proxy.async.shared::cta;", ""),
    "signal_init": _on_mbarrier(_elected("mbarrier.init.shared::cta.b64 [#0], $count")),
    "signal_arrive": _on_mbarrier(
        "bar.warp.sync -1; " + _elected("mbarrier.arrive.shared::cta.b64 _, [#0]")
    ),
    "signal_announce": _on_mbarrier(
        _elected("mbarrier.arrive.expect_tx.shared::cta.b64 _, [#0], $bytes")
    ),
    "signal_wait": _on_mbarrier(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [#0], #1; "
        "@!done bra again; }",
        ",r",
        "i32 $parity",
    ),
    **{name: text for rank in (3, 4, 5) for name, text in _tma_templates(rank)},
    "tensor_store_wait": asm("void", "cp.async.bulk.wait_group.read 0; bar.warp.sync -1;", ""),
    "cluster": '"nvvm.cluster_dim"="$workgroups,1,1"',
    "cluster_rank": '$out = call i32 asm "mov.u32 $$0, %cluster_ctarank;", "=r"()',
    "cluster_barrier": asm("void", "barrier.cluster.arrive; barrier.cluster.wait;", ""),
    "cluster_load": (
        _remote_address("address") + "$tmp = inttoptr i32 $tmp.remote to ptr addrspace(7)\n"
        "$out = load ${out.type}, ptr addrspace(7) $tmp, align $align"
    ),
    "exchange_init": _on_mbarrier(
        "{ .reg .pred first; .reg .b32 x; mov.b32 x, %tid.x; setp.eq.u32 first, x, 0; "
        "@first mbarrier.init.shared::cta.b64 [#0], $waves; }"
    ),
    "exchange_begin": asm(
        "void",
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
        "barrier.cluster.wait;",
        "",
    ),
    "exchange_send": shared_address("address")
    + _on_mbarrier(
        "{ .reg .b32 to, at; mapa.shared::cluster.u32 at, #0, #2; "
        "mapa.shared::cluster.u32 to, #1, #2; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], #3, [at]; }",
        ",r,r,r",
        *("i32 $tmp.address", "i32 $rank", "i32 $word"),
    ),
    # The token of its own arrival tells a wave which phase to wait for.
    "exchange_end": _on_mbarrier(
        "{ .reg .pred one, done; .reg .b64 token; bar.warp.sync -1; elect.sync _|one, -1; "
        "@!one bra past; mbarrier.arrive.expect_tx.shared::cta.b64 token, [#0], #1; "
        "again: mbarrier.try_wait.acquire.cluster.shared::cta.b64 done, [#0], token; "
        "@!done bra again; past: bar.warp.sync -1; }",
        ",r",
        "i32 $bytes",
    ),
    "signal_arrive_at": _remote_address("signal")
    + asm(
        "void",
        "bar.warp.sync -1; " + _elected("mbarrier.arrive.shared::cluster.b64 _, [#0]"),
        "r",
        "i32 $tmp.remote",
    ),
    "registers_shrink": asm("void", "setmaxnreg.dec.sync.aligned.u32 $count;", ""),
    "registers_grow": asm("void", "setmaxnreg.inc.sync.aligned.u32 $count;", ""),
    "turn_wait": _on_named_barrier("sync"),
    "turn_give": _on_named_barrier("arrive"),
}

_FLAVOR = Flavor(
    datalayout="e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64",
    kernel_attributes='nounwind "nvvm.reqntid"="$threads" "nvvm.minctasm"="1"',
)

DIALECT = Dialect(
    triple=TRIPLE,
    calling_convention="ptx_kernel",
    address_spaces={"tensor_map": 0, "global": 1, "window": 1, "shared": 3},
    # LLVM 20 spells a kernel's attributes as metadata, which a dialect cannot.
    flavors=dict.fromkeys(("llvm22", "llvm23", "llvm24"), _FLAVOR),
    line_tables="DebugDirectivesOnly",  # whole tables would mark the PTX as a debug build
    default_flavor="llvm22",
    templates=_TEMPLATES,
    parameter_attributes={"tensor_map": 'byval([128 x i8]) align 64 "nvvm.grid_constant"'},
)
