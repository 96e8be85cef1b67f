"""The layout algebra, against plain enumeration."""

import itertools
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocke import IRError
from rocke.ir import f16
from rocke.layout import Layout, Point, steps
from rocke.tile import dense, swizzled


def test_lanes_and_registers_cover_a_tile_with_an_odd_repeat():
    layout = Layout(
        {"row": 12, "col": 8}, steps("col", 1, 2), steps("col", 2, 8) + steps("row", 1, 4)
    )
    for register, lane in itertools.product(range(6), range(16)):
        row, col = register // 2 * 4 + lane // 4, lane % 4 * 2 + register % 2
        assert layout.element(register, lane) == Point(row=row, col=col)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=20))
def test_offset_of_inverts_any_shared_layout(additions):
    bases = list(steps("col", 1, 8) + steps("row", 1, 8))
    for to, other in additions:
        if to != other:
            bases[to] ^= bases[other]
    layout = Layout({"row": 8, "col": 8}, offset=bases)
    for offset in range(64):
        point = Point()
        for bit in range(6):
            point ^= bases[bit] if offset >> bit & 1 else Point()
        assert layout.offset_of(point) == offset


def test_padding_follows_each_row():
    layout = dense({"row": 6, "col": 16}, "col", padding=4)
    assert layout.padded(layout.offset_of(Point(row=5, col=3))) == 5 * 20 + 3
    assert layout.size == 6 * 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lane": steps("x", 1, 4)}, "miss or repeat"),
        ({"lane": steps("x", 1, 16)}, "outside the span"),
        ({"lane": steps("y", 1, 8)}, "outside the span"),
        ({"offset": (*steps("x", 1, 8), Point())}, "miss or repeat"),
        ({"offset": steps("x", 1, 4), "lane": steps("x", 4, 8)}, "not for both"),
        ({"offset": steps("x", 1, 8), "padding": (3, 1)}, "power of two"),
    ],
)
def test_a_layout_that_is_no_map_of_its_tile_is_refused(arguments, message):
    with pytest.raises(IRError, match=message):
        Layout({"x": 8}, **arguments)


@pytest.mark.parametrize("columns", [16, 32, 64, 128])
def test_a_swizzle_removes_the_conflicts_of_reading_down_a_column(target, columns):
    shape = {"row": 32, "col": columns}
    reader = Layout(shape, steps("col", 1, columns), steps("row", 1, 32))

    def turns(shared):
        """The most different words that any 8 consecutive lanes want from one bank."""
        banks = defaultdict(set)
        for lane, register in itertools.product(range(32), range(columns)):
            word = shared.offset_of(reader.element(register, lane)) // 2
            banks[lane // 8, register // 8, word % 32].add(word)
        return max(map(len, banks.values()))

    assert turns(dense(shape, "col")) == min(8, columns // 8)
    assert turns(swizzled(shape, "col", f16, target, reads=[reader])) == 1
