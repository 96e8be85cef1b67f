"""The portable ops. Those without a template are spelt by each target's `Dialect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from attrs import evolve

from rocke.ir._opdef import OpDef

BARRIER_QUEUE = "barrier"
MAP_RANKS = (3, 4, 5)

_UNARY = {"a": "T"}
_BINARY = {"a": "T", "b": "T"}
_SAME = {"out": "T"}
_INT = {"T": "int"}
_FLOAT = {"T": "float"}


def _instruction(name: str, where: Mapping[str, str], llvm: str | None = None) -> OpDef:
    return OpDef(name, _BINARY, _SAME, f"$out = {llvm or name} ${{a.type}} $a, $b", where)


def _intrinsic(name: str, llvm: str, operands: Mapping[str, str], kind: str) -> OpDef:
    arguments = ", ".join(f"${{out.type}} ${operand}" for operand in operands)
    call = f"$out = call ${{out.type}} @llvm.{llvm}.${{out.suffix}}({arguments})"
    return OpDef(name, operands, _SAME, call, {"T": kind})


def _arithmetic() -> Iterator[OpDef]:
    for name in ("add", "sub", "mul", "udiv", "urem", "and", "or", "xor", "shl", "lshr", "ashr"):
        yield _instruction(name, _INT)
    for name in ("fadd", "fsub", "fmul", "fdiv"):
        yield _instruction(name, _FLOAT)
    yield _instruction("truncdiv", _INT, "sdiv")
    yield _intrinsic("min", "smin", _BINARY, "int")
    yield _intrinsic("max", "smax", _BINARY, "int")
    yield _intrinsic("umin", "umin", _BINARY, "int")
    yield _intrinsic("umax", "umax", _BINARY, "int")
    yield _intrinsic("popcount", "ctpop", _UNARY, "int")
    count = "$out = call ${a.type} @llvm.ctlz.${a.suffix}(${a.type} $a, i1 false)"
    yield OpDef("leading_zeros", _UNARY, _SAME, count, _INT)
    yield _intrinsic("fmin", "minnum", _BINARY, "float")
    yield _intrinsic("fmax", "maxnum", _BINARY, "float")
    yield _intrinsic("fma", "fma", {"a": "T", "b": "T", "c": "T"}, "float")
    for name in ("fabs", "sqrt", "exp2", "log2", "floor", "ceil", "rint"):
        yield _intrinsic(name, name, _UNARY, "float")
    yield _intrinsic("ftrunc", "trunc", _UNARY, "float")
    yield _intrinsic("copysign", "copysign", _BINARY, "float")
    yield OpDef("fneg", _UNARY, _SAME, "$out = fneg ${a.type} $a", _FLOAT)
    for name, where, predicates in (
        ("icmp", _INT, ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")),
        ("fcmp", _FLOAT, ("oeq", "une", "olt", "ole", "ogt", "oge")),
    ):
        llvm = f"$out = {name} $predicate ${{a.type}} $a, $b"
        yield OpDef(name, _BINARY, {"out": "mask(T)"}, llvm, where, {"predicate": predicates})
    yield OpDef(
        "select",
        {"condition": "mask(T)", "a": "T", "b": "T"},
        _SAME,
        "$out = select ${condition.type} $condition, ${a.type} $a, ${b.type} $b",
    )


def _approximations() -> Iterator[OpDef]:
    """Each is one instruction on a GPU, which its dialect names. These templates are exact."""
    root = "call float @llvm.sqrt.f32(float $a)"
    radians = "$tmp = fmul float $a, 0x401921FB60000000\n"
    for name, llvm in {
        "approx_log2": "$out = call float @llvm.log2.f32(float $a)",
        "approx_sqrt": f"$out = {root}",
        "approx_rsqrt": f"$tmp = {root}\n$out = fdiv float 1.0, $tmp",
        "approx_reciprocal": "$out = fdiv float 1.0, $a",
        "approx_sin": radians + "$out = call float @llvm.sin.f32(float $tmp)",
        "approx_cos": radians + "$out = call float @llvm.cos.f32(float $tmp)",
    }.items():
        yield OpDef(name, {"a": "f32"}, {"out": "f32"}, llvm)


def _conversions() -> Iterator[OpDef]:
    for name, source, result, rules in (
        ("sext", "int", "int", ("same_shape", "wider")),
        ("zext", "int", "int", ("same_shape", "wider")),
        ("trunc", "int", "int", ("same_shape", "narrower")),
        ("fpext", "float", "float", ("same_shape", "wider")),
        ("fptrunc", "float", "float", ("same_shape", "narrower")),
        ("sitofp", "int", "float", ("same_shape",)),
        ("uitofp", "int", "float", ("same_shape",)),
        ("fptosi", "float", "int", ("same_shape",)),
        ("bitcast", "number", "number", ("same_bits",)),
    ):
        llvm = f"$out = {name} ${{a.type}} $a to ${{out.type}}"
        yield OpDef(name, _UNARY, {"out": "U"}, llvm, {"T": source, "U": result}, rules=rules)
    for name in ("fptosi", "fptoui"):
        callee = f"@llvm.{name}.sat.${{out.suffix}}.${{a.suffix}}"
        llvm = f"$out = call ${{out.type}} {callee}(${{a.type}} $a)"
        where = {"T": "float", "U": "int"}
        yield OpDef(f"{name}_sat", _UNARY, {"out": "U"}, llvm, where, rules=("same_shape",))


def _vectors() -> Iterator[OpDef]:
    vector = {"T": "vector"}
    yield OpDef(
        "extract",
        _UNARY,
        {"out": "element(T)"},
        "$out = extractelement ${a.type} $a, i32 $index",
        vector,
        {"index": "int"},
        ("index",),
    )
    yield OpDef(
        "insert",
        {"a": "T", "item": "element(T)"},
        _SAME,
        "$out = insertelement ${a.type} $a, ${item.type} $item, i32 $index",
        vector,
        {"index": "int"},
        ("index",),
    )
    yield OpDef(
        "shuffle",
        _BINARY,
        {"out": "U"},
        "$out = shufflevector ${a.type} $a, ${b.type} $b, $indices",
        {"T": "vector", "U": "vector"},
        {"indices": "ints"},
        ("shuffle",),
    )


def _memory() -> Iterator[OpDef]:
    number, aligned = {"T": "number"}, {"align": "int"}
    yield OpDef(
        "shared_alloc",
        results={"out": "ptr<shared>"},
        attributes={"bytes": "int", "align": "int"},
        rules=("size", "align"),
        effect="read",
    )
    yield OpDef(
        "offset",
        {"base": "P", "bytes": "T"},
        {"out": "P"},
        "$out = getelementptr i8, ${base.type} $base, ${bytes.type} $bytes",
        {"P": "address", "T": "index"},
    )
    load = "$out = load ${out.type}, ${address.type} $address, align $align"
    store = "store ${value.type} $value, ${address.type} $address, align $align"
    for space in ("global", "shared"):
        address = {"address": f"ptr<{space}>"}
        stored = {**address, "value": "T"}
        yield OpDef(f"{space}_load", address, _SAME, load, number, aligned, ("align",), "read")
        yield OpDef(f"{space}_store", stored, {}, store, number, aligned, ("align",), "write")

    access = {"window": "ptr<window>", "offset": "i32", "mask": "i1"}
    yield OpDef("window", {"base": "ptr<global>", "enabled": "i1"}, {"out": "ptr<window>"})
    words, plus = {"T": "words"}, {"immediate": "int"}
    yield OpDef("window_load", access, _SAME, None, words, plus, effect="read")
    yield OpDef("window_store", {**access, "value": "T"}, {}, None, words, plus, effect="write")


def _threads() -> Iterator[OpDef]:
    index = {"out": "i32"}
    yield OpDef("thread_id", results=index)
    yield OpDef("block_id", results=index, attributes={"axis": ("x", "y", "z")})
    yield OpDef("uniform", {"a": "i32"}, index)
    yield OpDef("lane_read", {"a": "i32", "lane": "i32"}, index, effect="read")
    truth = {"a": "i1"}, {"out": "i1"}
    yield OpDef("lane_any", *truth, effect="read")
    yield OpDef("rarely", *truth, "$out = call i1 @llvm.expect.i1(i1 $a, i1 false)")
    yield OpDef("debug_sites", llvm="", attributes={"json": "ints"}, effect="write")
    yield OpDef("schedule_fence", effect="write")
    yield OpDef("schedule_turn", attributes={"exponentials": "int"}, effect="write")
    yield OpDef("schedule_join", effect="write")
    yield OpDef("barrier", effect="write", queue=BARRIER_QUEUE)
    order = {"order": ("release", "acquire")}
    yield OpDef("global_fence", llvm="fence $order", attributes=order, effect="write")

    yield OpDef("mark", results={"out": f"token<{BARRIER_QUEUE}>"}, llvm="", effect="read")
    yield OpDef("settled", results=_SAME, llvm="", where={"T": "token"})
    wait = OpDef("wait", {"token": "T"}, where={"T": "token"}, effect="write")
    yield wait

    team = {"threads": "int"}
    yield OpDef("team_barrier", attributes=team, effect="write", queue=BARRIER_QUEUE)
    yield evolve(wait, name="team_wait", attributes=team)


def _between_workgroups() -> Iterator[OpDef]:
    address, number = {"address": "ptr<global>"}, {"T": "number"}
    operations = "add min max umin umax and or xor xchg fadd fmin fmax"
    operation = {"operation": tuple(operations.split())}
    given = {**address, "value": "T"}
    yield OpDef("atomic", given, _SAME, None, number, operation, rules=("atomic",), effect="write")
    compared = {**address, "expected": "T", "value": "T"}
    yield OpDef("atomic_compare_exchange", compared, _SAME, None, {"T": "index"}, effect="write")
    yield OpDef("store_wait", effect="write")
    yield OpDef("device_fence", attributes={"order": ("release", "acquire")}, effect="write")


def _signals() -> Iterator[OpDef]:
    signal = {"signal": "ptr<shared>"}
    yield OpDef("signal_init", signal, attributes={"count": "int"}, effect="write")
    yield OpDef("signal_arrive", signal, effect="write")
    yield OpDef("signal_announce", signal, attributes={"bytes": "int"}, effect="write")
    yield OpDef("signal_wait", {**signal, "parity": "i32"}, effect="write")
    yield OpDef("tensor_copy_fence", effect="write")
    for rank in MAP_RANKS:
        box = {"shared": "ptr<shared>", "map": "ptr<tensor_map>"}
        box |= {f"x{axis}": "i32" for axis in range(rank)}
        yield OpDef(f"tensor_copy_{rank}d", box | signal, effect="write")
        yield OpDef(f"tensor_store_{rank}d", box, effect="write")
    yield OpDef("tensor_store_wait", effect="write")


def _clusters() -> Iterator[OpDef]:
    yield OpDef("cluster", attributes={"workgroups": "int"}, effect="write")
    yield OpDef("cluster_rank", results={"out": "i32"})
    yield OpDef("cluster_barrier", effect="write", queue=BARRIER_QUEUE)
    remote, aligned = {"address": "ptr<shared>", "rank": "i32"}, {"align": "int"}
    yield OpDef("cluster_load", remote, _SAME, None, {"T": "number"}, aligned, ("align",), "read")
    signal = {"signal": "ptr<shared>"}
    yield OpDef("exchange_init", signal, attributes={"waves": "int"}, effect="write")
    yield OpDef("exchange_begin", effect="write")
    yield OpDef("exchange_send", {**signal, **remote, "word": "i32"}, effect="write")
    yield OpDef("exchange_end", {**signal, "bytes": "i32"}, effect="write")
    yield OpDef("signal_arrive_at", {"signal": "ptr<shared>", "rank": "i32"}, effect="write")
    for rank in MAP_RANKS:
        box = {"shared": "ptr<shared>", "map": "ptr<tensor_map>"}
        box |= {f"x{axis}": "i32" for axis in range(rank)}
        box |= {"signal": "ptr<shared>", "ranks": "i32"}
        yield OpDef(f"tensor_multicast_{rank}d", box, effect="write")


def _roles() -> Iterator[OpDef]:
    for name in ("registers_shrink", "registers_grow"):
        yield OpDef(name, attributes={"count": "int"}, effect="write")
    for name in ("turn_wait", "turn_give"):
        yield OpDef(name, {"team": "i32"}, attributes={"threads": "int"}, effect="write")


_CONST = OpDef("const", {}, _SAME, None, {"T": "number"}, {"value": "int"}, ("constant",))

_DOCS = {
    "const": "A vector has the value in every element. A float's value is its bit pattern.",
    "exp2": "Good to about 22 bits. A subnormal fp32 result becomes 0.",
    "leading_zeros": "Of 0, it is the number of bits.",
    "fptosi": "Rounds towards zero. It is undefined for NaN and past the integer's range.",
    "fptosi_sat": "Rounds towards zero, and clamps to the integer's range. NaN gives 0.",
    "fptoui_sat": "As `fptosi_sat`, to an unsigned integer.",
    **{
        f"approx_{name}": "Good to about 22 bits. A subnormal number may count as 0."
        for name in ("log2", "sqrt", "rsqrt", "reciprocal")
    },
    **{
        f"approx_{name}": "Of an angle in turns. It is within 2**-20 for up to half a turn."
        for name in ("sin", "cos")
    },
    "shared_alloc": "Shared memory, for the whole kernel.",
    "window": "2**31 - 16 bytes of global memory, at an address that a whole wave shares.",
    "window_load": "Zeros unless the window is enabled and the mask is true. The immediate is "
    "added to the offset, and neither is negative.",
    "window_store": "It does nothing where `window_load` would give zeros.",
    "thread_id": "Within the workgroup.",
    "block_id": "The workgroup's place in the grid.",
    "uniform": "A value that all the lanes of a wave agree on, kept once for them.",
    "lane_read": "The value of another lane. Every lane takes part.",
    "lane_any": "Whether it holds in any lane. Every lane takes part.",
    "rarely": "A hint: the condition is seldom true.",
    "debug_sites": "The bytes of a JSON text that tells a launcher what the kernel's prints, "
    "assertions and watches record in its last parameter.",
    "schedule_fence": "A hint: move no instruction across this point.",
    "schedule_turn": "A hint: one matrix instruction, and then so many exponentials.",
    "schedule_join": "A hint: keep the work before this point ahead of the waits after it.",
    "barrier": "Waits for the workgroup, and for its accesses to shared memory.",
    "global_fence": "A release before a barrier and an acquire after it make it order the "
    "workgroup's accesses to global memory too.",
    "atomic": "Combines the value into memory in one step, and gives what was there. It is "
    "relaxed, at the scope of the device.",
    "atomic_compare_exchange": "Likewise, stores the value if memory holds the expected one.",
    "store_wait": "Waits for the wave's stores and write-backs, where a `global_fence` does not.",
    "device_fence": "A release before an atomic, and an acquire after a later atomic at that "
    "address, order the accesses of two workgroups.",
    "mark": "A point that every wave will pass. A `wait` on it returns once they all have.",
    "settled": "A token with nothing to wait for.",
    "wait": "`derive_waits` makes it a counted wait, a barrier, or nothing.",
    "team_barrier": "`barrier`, among the workgroup's first so many threads.",
    "team_wait": "`wait`, likewise.",
    "signal_init": "A signal is 8 bytes of shared memory. Its phase ends once `count` waves have "
    "arrived and all announced bytes are copied. A whole wave executes each signal op, and it "
    "takes effect once.",
    "signal_arrive": "The wave arrives.",
    "signal_announce": "The wave arrives, and so many bytes are to come.",
    "signal_wait": "Returns when the last phase of that parity has ended. At first, parity 1 has.",
    "tensor_copy_fence": "Orders the thread's own accesses to shared memory against the copy "
    "engine's, which a signal does not.",
    "tensor_copy_3d": "The copy engine brings a box of the tensor, and tells the signal.",
    "tensor_store_3d": "The copy engine starts to write a box that the wave has left in shared "
    "memory. Nothing past the tensor's edges is written.",
    **{
        f"tensor_{verb}_{rank}d": f"As `tensor_{verb}_3d`, for a map of {rank} axes."
        for verb in ("copy", "store", "multicast")
        for rank in MAP_RANKS[1:]
    },
    "tensor_store_wait": "Returns when the engine has read all the wave's boxes.",
    "cluster": "The kernel runs in clusters of so many workgroups, along x. Its template is not an "
    "instruction, but the function's attributes.",
    "cluster_rank": "The workgroup's place in its cluster.",
    "cluster_barrier": "Waits for all the cluster's threads, and for their loads and stores.",
    "cluster_load": "Reads that address in the shared memory of the workgroup of that rank.",
    "exchange_init": "Readies a signal for the exchanges of a workgroup of so many waves.",
    "exchange_begin": "Waits for all the cluster's threads, but not for their loads and stores.",
    "exchange_send": "Writes a word at that address in the workgroup of that rank, and counts it "
    "at that one's signal.",
    "exchange_end": "Waits for the workgroup's waves, and for the sum of their `bytes` to come.",
    "signal_arrive_at": "The wave arrives at that signal of the workgroup of that rank, to say "
    "that it has finished reading. It publishes no stores to that workgroup.",
    "tensor_multicast_3d": "`tensor_copy_3d` into the same address, and to the same signal, of "
    "each workgroup whose rank is a set bit of `ranks`.",
    "registers_shrink": "A group of waves keeps only so many registers a thread.",
    "registers_grow": "It waits until it can have so many.",
    "turn_wait": "A team waits until it is given the turn. `threads` counts both teams.",
    "turn_give": "Gives the turn to that team, and goes on.",
}

CORE_OPS: Mapping[str, OpDef] = {
    op.name: evolve(op, doc=_DOCS.get(op.name, ""))
    for group in (
        [_CONST],
        _arithmetic(),
        _approximations(),
        _conversions(),
        _vectors(),
        _memory(),
        _threads(),
        _between_workgroups(),
        _signals(),
        _clusters(),
        _roles(),
    )
    for op in group
}
