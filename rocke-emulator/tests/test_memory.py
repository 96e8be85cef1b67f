"""Every atomic, load and store, through each kind of address, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from .toolchain import LANES, buffer_over_memory, on_registers

INTEGER_UPDATES = [
    ("add_u", "add", np.add),
    ("sub_u", "sub", np.subtract),
    ("rsub_u", None, lambda old, x: x - old),
    ("min_i", "smin", np.minimum),
    ("min_u", "umin", np.minimum),
    ("max_i", "smax", np.maximum),
    ("max_u", "umax", np.maximum),
    ("and_b", "and", np.bitwise_and),
    ("or_b", "or", np.bitwise_or),
    ("xor_b", "xor", np.bitwise_xor),
    ("wrxchg_b", "swap", lambda old, x: x),
    ("inc_u", "inc", lambda old, x: np.where(old >= x, 0, old + 1)),
    ("dec_u", "dec", lambda old, x: np.where((old == 0) | (old > x), x, old - 1)),
]
# The names for LDS and for global memory, the type, and the new value from the old and the operand.
ATOMICS = [
    *(
        (f"{lds}{8 * size}", name and name + suffix, f"{lds[-1].replace('b', 'u')}{size}", update)
        for lds, name, update in INTEGER_UPDATES
        for size, suffix in [(4, ""), (8, "_x2")]
    ),
    ("add_f32", "add_f32", "f4", np.add),
    ("add_f64", "add_f64", "f8", np.add),
    ("min_f32", None, "f4", np.minimum),
    ("max_f32", None, "f4", np.maximum),
    ("min_f64", "min_f64", "f8", np.minimum),
    ("max_f64", "max_f64", "f8", np.maximum),
    ("pk_add_f16", "pk_add_f16", "f2", np.add),
    ("pk_add_bf16", "pk_add_bf16", ml_dtypes.bfloat16, np.add),
]
# Makes v[100:101] the address of v0 bytes into the memory, and s[8:11] a buffer over it all.
ADDRESSES = f"""{buffer_over_memory(4096)}
    v_mov_b32 v100, v0
    v_mov_b32 v101, 0
    v_lshl_add_u64 v[100:101], v[100:101], 0, s[6:7]
"""


@pytest.mark.sample(8)
@pytest.mark.parametrize(("lds", "name", "dtype", "update"), ATOMICS, ids=[a[0] for a in ATOMICS])
def test_an_atomic_updates_memory_and_returns_the_old_value(lds, name, dtype, update, rng):
    size = max(4, np.dtype(dtype).itemsize)
    shape = (2, 64, size // np.dtype(dtype).itemsize)
    old, operand = rng.integers(-9, 9, shape).astype(dtype)
    registers = np.zeros((18, 64), np.uint32)
    registers[0] = size * LANES
    for first, values in [(2, old), (4, operand), (16, operand)]:
        registers[first:][: size // 4] = values.view("u4").T
    v = {n: f"v[{n}:{n + size // 4 - 1}]" for n in range(2, 18, 2)}
    stem, _, kind = lds.rpartition("_")
    returning = f"ds_{stem}_rtn_{kind} {v[6]}, v0, {v[4]}"
    body = f"""{ADDRESSES}
        ds_write_b{8 * size} v0, {v[2]}
        {returning}
        ds_read_b{8 * size} {v[8]}, v0
        ds_write_b{8 * size} v0, {v[2]}
        {returning if stem == "wrxchg" else f"ds_{lds} v0, {v[4]}"}
        ds_read_b{8 * size} {v[10]}, v0
    """
    if name:
        body += f"""
            global_atomic_{name} {v[12]}, v0, {v[4]}, s[6:7] sc0
            flat_atomic_{name} {v[14]}, v[100:101], {v[4]} offset:{64 * size} sc0
            buffer_atomic_{name} {v[16]}, v0, s[8:11], 0 offen offset:{128 * size} sc0
        """
    memory = np.array([old] * 3)
    got = on_registers(body, registers, memory=memory)
    held = {n: got[n:][: size // 4].T.copy().view(dtype) for n in v}
    new = update(old, operand)
    np.testing.assert_array_equal([held[6], held[8], held[10]], [old, new, new])
    if name:
        np.testing.assert_array_equal(
            [held[12], held[14], held[16], *memory], [old] * 3 + [new] * 3
        )


# A load's name for memory and for LDS, its type, and the register that results.
LOADS = [
    ("sbyte", "i8", "i1", lambda x: x),
    ("ubyte", "u8", "u1", lambda x: x),
    ("sshort", "i16", "i2", lambda x: x),
    ("ushort", "u16", "u2", lambda x: x),
    ("sbyte_d16", "i8_d16", "i1", lambda x: x % 2**16),
    ("ubyte_d16", "u8_d16", "u1", lambda x: x),
    ("short_d16", "u16_d16", "u2", lambda x: x),
    ("sbyte_d16_hi", "i8_d16_hi", "i1", lambda x: x << 16),
    ("ubyte_d16_hi", "u8_d16_hi", "u1", lambda x: x << 16),
    ("short_d16_hi", "u16_d16_hi", "u2", lambda x: x << 16),
]
# Each of a lane's five places has 16 bytes.
READS = [
    "global_load_{name} {data}, v0, s[6:7]",
    "flat_load_{name} {data}, v[100:101] offset:1024",
    "buffer_load_{name} {data}, v0, s[8:11], 0 offen offset:2048",
    "scratch_load_{name} {data}, off, off",
    "ds_read_{lds} {data}, v0",
]
WRITES = [
    "global_store_{name} v0, {data}, s[6:7]",
    "flat_store_{name} v[100:101], {data} offset:1024",
    "buffer_store_{name} {data}, v0, s[8:11], 0 offen offset:2048",
    "scratch_store_{name} off, {data}, off",
    "ds_write_{lds} v0, {data}",
]


def after_moving(words, store, load):
    """Fill each place with `words`, store their complement, and load.

    `store` and `load` each give the name for memory, the name for LDS, and the dwords.
    """

    def in_each_place(forms, name, lds, dwords, firsts):
        data = (f"v[{first}:{first + dwords - 1}]" for first in firsts)
        return [form.format(name=name, lds=lds, data=next(data)) for form in forms]

    registers = np.ones((32, 64), np.uint32)
    registers[0], registers[4:8], registers[8:12] = 16 * LANES, words.T, ~words.T
    lines = [
        ADDRESSES,
        *in_each_place(WRITES, "dwordx4", "b128", 4, [4] * 5),
        *(in_each_place(WRITES, *store, [8] * 5) if store else []),
        *in_each_place(READS, *load, range(12, 32, 4)),
    ]
    got = on_registers("\n".join(lines), registers, memory=np.zeros(3072, np.uint8))
    return got[12:].reshape(5, 4, 64).swapaxes(1, 2)


@pytest.fixture
def words(rng):
    return rng.integers(0, 2**32, (64, 4), np.uint32)


@pytest.mark.parametrize(("name", "lds", "dtype", "place"), LOADS, ids=[row[0] for row in LOADS])
def test_a_narrow_load_is_extended_and_placed(name, lds, dtype, place, words):
    expected = place(words.view(dtype)[:, 0].astype(np.int64)).astype(np.uint32)
    got = after_moving(words, None, (name, lds, 1))
    np.testing.assert_array_equal(got[:, :, 0], [expected] * 5)


@pytest.mark.parametrize(("name", "dwords"), [("dword", 1), ("dwordx2", 2), ("dwordx3", 3)])
def test_a_load_fills_only_its_own_registers(name, dwords, words):
    got = after_moving(words, None, (name, f"b{32 * dwords}", dwords))
    np.testing.assert_array_equal(got, [np.where(np.arange(4) < dwords, words, 1)] * 5)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *[
            (name + half, size)
            for name, size in [("byte", 1), ("short", 2)]
            for half in ("", "_d16_hi")
        ],
        *[("dword", 4), ("dwordx2", 8), ("dwordx3", 12)],
    ],
)
def test_a_store_changes_only_its_own_bytes(name, size, words):
    high = name.endswith("_hi")
    store = (name, f"b{8 * size}{'_d16_hi' * high}", (size + 3) // 4)
    expected = words.copy()
    expected.view(np.uint8)[:, :size] = (~words).view(np.uint8)[:, 2 * high :][:, :size]
    np.testing.assert_array_equal(
        after_moving(words, store, ("dwordx4", "b128", 4)), [expected] * 5
    )


def test_a_global_load_to_lds_fills_consecutive_lanes(rng):
    memory = rng.integers(0, 2**32, (65, 4), np.uint32)
    body = """
        s_mov_b32 m0, 32
        v_lshlrev_b32 v0, 2, v255
        global_load_lds_dwordx4 v0, s[6:7] offset:16
        s_waitcnt vmcnt(0)
        ds_read_b128 v[0:3], v0 offset:48
    """
    got = on_registers(body, np.zeros((4, 64), np.uint32), memory=memory)
    np.testing.assert_array_equal(got.T, memory[1:])
