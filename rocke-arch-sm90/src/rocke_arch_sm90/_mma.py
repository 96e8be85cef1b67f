"""Hopper's matrix instructions. The lane maps are those of the PTX manual's matrix fragments."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rocke.ir import OpDef, Scalar, bf16, f16, f32, i8, i32
from rocke.layout import Layout, Point, span, steps
from rocke.target import MmaAtom, SharedMmaAtom, TensorCopyAtom
from rocke_arch_sm90._dialect import asm, listed, packed, shared_address, struct, unpacked

# TMA with the 128-byte swizzle. The launcher's tensor maps and wgmma's descriptors name that mode.
TMA = TensorCopyAtom(
    row_bytes=128,
    max_rows=256,
    flips=((7, 4), (8, 5), (9, 6)),
    alignment=16,
    listing="cp.async.bulk.tensor",
)

_COLUMNS = (64, 128, 160, 192, 256)
_FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_FLOAT8_SUM_BITS = 14
"""The manual says only that wgmma accumulates 8-bit floats in less than fp32's precision."""

_COMMIT = OpDef(
    "sm90.wgmma_commit",
    results={"token": "token<wgmma>"},
    llvm=asm("void", "wgmma.commit_group.sync.aligned;", ""),
    effect="write",
    queue="wgmma",
)


class _Types(NamedTuple):
    """The types of an instruction, and what PTX calls those of a and b."""

    dtype: Scalar
    acc_dtype: Scalar
    a: str
    b: str

    @property
    def depth(self) -> int:
        return 32 // self.dtype.bytes

    @property
    def acc(self) -> str:
        return "s32" if self.acc_dtype == i32 else "f32"

    @property
    def fields(self) -> dict[str, Any]:
        encodings = {"encoding": _FLOAT8.get(self.a, ""), "b_encoding": _FLOAT8.get(self.b, "")}
        return {"dtype": self.dtype, "acc_dtype": self.acc_dtype, **encodings}


_TYPES = (
    _Types(f16, f32, "f16", "f16"),
    _Types(bf16, f32, "bf16", "bf16"),
    _Types(i8, i32, "s8", "s8"),
    *(_Types(i8, f32, a, b) for a, b in itertools.product(_FLOAT8, repeat=2)),
)


@functools.cache
def _operand(axis: str, rows: int, depth: int) -> Layout:
    """An operand's fragment: four lanes hold 16 neighbouring bytes of each of eight rows."""
    word = depth // 8
    register = (*steps("k", 1, word), *steps(axis, 8, min(rows, 16)), Point(k=4 * word))
    lane = steps("k", word, 4 * word) + steps(axis, 1, 8)
    return Layout({axis: rows, "k": depth}, register, lane, steps(axis, 16, rows))


@functools.cache
def _accumulator(rows: int, columns: int) -> Layout:
    register = (Point(n=1), Point(m=8), *steps("n", 8, span(columns)))
    lane = steps("n", 2, 8) + steps("m", 1, 8)
    return Layout({"m": rows, "n": columns}, register, lane, steps("m", 16, rows))


def _mma(types: _Types) -> tuple[MmaAtom, OpDef]:
    counts, depth, acc = {"a": 4, "b": 2, "acc": 4}, types.depth, types.acc_dtype
    arguments = [
        f"{acc.llvm if name == 'acc' else 'i32'} $tmp.{name}{index}"
        for name, count in counts.items()
        for index in range(count)
    ]
    name = f"mma.sync.aligned.m16n8k{depth}.row.col.{types.acc}.{types.a}.{types.b}.{types.acc}"
    text = f"{name} {listed(0, 4)}, {listed(4, 4)}, {listed(8, 2)}, {listed(0, 4)};"
    constraints = ("=r," if acc == i32 else "=f,") * 4 + "r,r,r,r,r,r,0,1,2,3"
    call = asm(struct(acc.llvm, 4), text, constraints, *arguments)
    op = OpDef(
        f"sm90.mma_16x8x{depth}_{types.a}" + f"_{types.b}" * (types.b in _FLOAT8),
        {"a": "i32x4", "b": "i32x2", "acc": f"{acc}x4"},
        {"out": f"{acc}x4"},
        "".join(map(unpacked, counts, counts.values())) + f"$tmp = {call}\n{packed(acc.llvm, 4)}",
    )
    a, b = _operand("m", 16, depth), _operand("n", 8, depth)
    return MmaAtom(op=op.name, listing=name, a=a, b=b, acc=_accumulator(16, 8), **types.fields), op


class _Registers(NamedTuple):
    """The text that all ops on so many accumulators share. It is slow to make for each."""

    ins: Mapping[str, str]
    outs: Mapping[str, str]
    arguments: str
    ties: str
    listed: str
    extraction: str


@functools.cache
def _registers(count: int) -> _Registers:
    each, result = range(count), struct("float", count)
    return _Registers(
        {f"in{n}": "f32" for n in each},
        {f"out{n}": "f32" for n in each},
        ", ".join(f"float $in{n}" for n in each),
        ",".join(map(str, each)),
        listed(0, count),
        "\n".join(f"$out{n} = extractvalue {result} $tmp, {n}" for n in each),
    )


def _on_accumulator(
    name: str, count: int, text: str, shared: str = "", **words: tuple[str, ...]
) -> OpDef:
    """An op that updates a warpgroup's accumulators in place. To LLVM they are tied results.

    `shared` names the operands that it reads from shared memory. With only b, a is in registers.
    PTX's registers are untyped, so integer accumulators pass as f32 too.
    """
    acc, held = _registers(count), 4 * (shared == "b")
    constraints = "=f," * count + "r," * held + "l," * len(shared) + acc.ties
    arguments = [*(f"i32 $tmp.a{n}" for n in range(held)), *(f"i64 $tmp.{x}.whole" for x in shared)]
    call = asm(struct("float", count), text, constraints, *arguments, acc.arguments)
    numbers = [f"{x}_{what}" for x in shared for what in ("offset", "panel", "transposed")]
    return OpDef(
        name,
        {**({"a": "i32x4"} if held else {}), **dict.fromkeys(shared, "ptr<shared>"), **acc.ins},
        acc.outs,
        f"{unpacked('a', held)}{''.join(map(_descriptor, shared))}$tmp = {call}\n{acc.extraction}",
        attributes={**dict.fromkeys([*numbers, "accumulate"] if shared else [], "int"), **words},
        effect="write",
    )


def _descriptor(operand: str) -> str:
    """wgmma's matrix descriptor: the address, the strides of panels and of 8 rows, the swizzle."""
    name, fixed = f"$tmp.{operand}", TMA.period // 16 << 32 | 1 << 62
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


def _wgmma_name(columns: int, types: _Types) -> str:
    return f"sm90.wgmma_64x{columns}x{types.depth}_{'f8' if types.a in _FLOAT8 else types.a}"


def _wgmma_text(columns: int, types: _Types) -> str:
    shape = f"m64n{columns}k{types.depth}"
    return f"wgmma.mma_async.sync.aligned.{shape}.{types.acc}.{types.a}.{types.b}"


def _wgmma_atom(columns: int, types: _Types) -> SharedMmaAtom:
    name, is_float8 = _wgmma_name(columns, types), types.a in _FLOAT8
    return SharedMmaAtom(
        op=name,
        listing=_wgmma_text(columns, types),
        attributes={"a_format": types.a, "b_format": types.b} if is_float8 else {},
        op_from_registers=f"{name}_held",
        begin=f"sm90.wgmma_begin_{columns}",
        commit=_COMMIT.name,
        end=f"sm90.wgmma_end_{columns}",
        a=_operand("m", 64, types.depth),
        acc=_accumulator(64, columns),
        can_transpose=types.dtype != i8,
        sum_bits=_FLOAT8_SUM_BITS if is_float8 else None,
        **types.fields,
    )


def _wgmma_ops(columns: int) -> Iterator[OpDef]:
    """The wgmma ops of that width. The 8-bit floats share theirs, which keeps the pack small."""
    count = columns // 2
    for types in _TYPES[:4]:
        name, words = _wgmma_name(columns, types), {}
        if types.a in _FLOAT8:
            types = types._replace(a="${a_format}", b="${b_format}")
            words = dict.fromkeys(("a_format", "b_format"), tuple(_FLOAT8))
        start = f"{_wgmma_text(columns, types)} {_registers(count).listed}"
        signs, can_transpose = ", 1, 1" * (types.acc_dtype == f32), types.dtype != i8
        for suffix, shared, operands in (
            ("", "ab", f"#{count}, #{count + 1}"),
            ("_held", "b", f"{listed(count, 4)}, #{count + 4}"),
        ):
            orders = "".join(f", ${x}_transposed" for x in shared) * can_transpose
            text = f"{start}, {operands}, $accumulate{signs}{orders};"
            yield _on_accumulator(name + suffix, count, text, shared, **words)
    yield _on_accumulator(f"sm90.wgmma_begin_{columns}", count, "wgmma.fence.sync.aligned;")
    yield _on_accumulator(f"sm90.wgmma_end_{columns}", count, "")


def _conversions(word: str, name: str) -> Iterator[OpDef]:
    """The ops of `rocke.lang.encode` and `decode`. A pair's second number is its first operand."""
    pack = f"cvt.rn.satfinite.{word}x2.f32"
    text = f"{{ .reg .b16 x, y; {pack} x, $$2, $$1; {pack} y, $$4, $$3; mov.b32 $$0, {{x, y}}; }}"
    four = ", ".join(f"float $tmp.a{n}" for n in range(4))
    call = f'{unpacked("a", 4)}$out = call i32 asm "{text}", "=r,f,f,f,f"({four})'
    yield OpDef(f"encode_clamped_{name}", {"a": "f32x4"}, {"out": "i32"}, call)

    widen = f"cvt.rn.f16x2.{word}x2"
    text = (
        f"{{ .reg .b16 x, y; .reg .b32 u, v; mov.b32 {{x, y}}, $$1; {widen} u, x; {widen} v, y; "
        "mov.b64 $$0, {u, v}; }"
    )
    call = f'$tmp = call i64 asm "{text}", "=l,r"(i32 $a)\n$out = bitcast i64 $tmp to <4 x half>'
    yield OpDef(f"decode_{name}_f16", {"a": "i32"}, {"out": "f16x4"}, call)


_MMAS = list(map(_mma, _TYPES))

MMA_ATOMS = tuple(atom for atom, _ in _MMAS)
SHARED_MMA_ATOMS = tuple(_wgmma_atom(columns, types) for types in _TYPES for columns in _COLUMNS)
OPS = (
    _COMMIT,
    *(op for _, op in _MMAS),
    *(op for columns in _COLUMNS for op in _wgmma_ops(columns)),
    *(op for word, name in _FLOAT8.items() for op in _conversions(word, name)),
)
