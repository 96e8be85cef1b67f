"""Exchanges between lanes that take no trip through the LDS: DPP, `permlane` and `readlane`.

LLVM folds a DPP move into the instruction that uses it, and inserts the wait states of all three.
"""

from __future__ import annotations

from rocke.ir import OpDef

_ROW_SHL, _ROW_SHR, _ROW_ROR, _ROW_SHARE, _ROW_XMASK = 0x100, 0x110, 0x120, 0x150, 0x160
_WAVE_ROL, _WAVE_ROR, _ROW_MIRROR, _ROW_HALF_MIRROR = 0x134, 0x13C, 0x140, 0x141
_ROW_BCAST_15, _ROW_BCAST_31 = 0x142, 0x143


def _quad_xor(mask: int) -> int:
    return sum((lane ^ mask) << 2 * lane for lane in range(4))


def _dpp(
    control: int, source: str = "$a", result: str = "$out", old: str = "poison", quads: int = 15
) -> str:
    """`quads` has a bit for each four lanes of a row. Where that is clear, they keep `old`."""
    arguments = f"i32 {old}, i32 {source}, i32 {control}, i32 15, i32 {quads}, i1 true"
    return f"{result} = call i32 @llvm.amdgcn.update.dpp.i32({arguments})"


def _from_group(size: int, place: int) -> str:
    """CDNA's name for `row_share` is `row_newbcast`."""
    if size <= 4:
        return _dpp(sum((lane & -size | place) << 2 * lane for lane in range(4)))
    if size == 16:
        return _dpp(_ROW_SHARE + place)
    upper = _dpp(_ROW_SHARE + 8 + place, old="$tmp", quads=0b1100)
    return f"{_dpp(_ROW_SHARE + place, result='$tmp')}\n{upper}"


def _from_other_row(low: int, high: int) -> str:
    """Each lane of a row picks its source by four bits of these two words."""
    arguments = f"i32 poison, i32 $a, i32 {low}, i32 {high}, i1 false, i1 true"
    return f"$out = call i32 @llvm.amdgcn.permlanex16.i32({arguments})"


def _exchange(name: str, llvm: str, **attributes: str) -> tuple[None, OpDef]:
    return None, OpDef(name, {"a": "i32"}, {"out": "i32"}, llvm, {}, attributes, effect="read")


_READ_LANE = "$out = call i32 @llvm.amdgcn.readlane.i32(i32 $a, i32 $lane)"
_EVERYWHERE = (
    *(_exchange(f"lane_up_{count}", _dpp(_ROW_SHR + count)) for count in (1, 2, 4, 8)),
    *(_exchange(f"lane_down_{count}", _dpp(_ROW_SHL + count)) for count in (1, 2, 4, 8)),
    *(
        _exchange(f"lane_{place}_of_{size}", _from_group(size, place))
        for size in (2, 4, 8, 16)
        for place in (0, size - 1)
    ),
    _exchange("lane_broadcast", _READ_LANE, lane="int"),
)

WAVE64_EXCHANGES = (
    *(_exchange(f"lane_xor_{mask}", _dpp(_quad_xor(mask))) for mask in (1, 2, 3)),
    _exchange("lane_xor_7", _dpp(_ROW_HALF_MIRROR)),
    _exchange("lane_xor_8", _dpp(_ROW_ROR + 8)),
    _exchange("lane_xor_15", _dpp(_ROW_MIRROR)),
    _exchange(
        "lane_xor_4", f"{_dpp(_ROW_HALF_MIRROR, result='$tmp')}\n{_dpp(_quad_xor(3), '$tmp')}"
    ),
    _exchange("lane_last_16", _dpp(_ROW_BCAST_15)),
    _exchange("lane_last_32", _dpp(_ROW_BCAST_31)),
    _exchange("lane_rotate", _dpp(_WAVE_ROL)),
    _exchange("lane_rotate_back", _dpp(_WAVE_ROR)),
    *_EVERYWHERE,
)

WAVE32_EXCHANGES = (
    *(_exchange(f"lane_xor_{mask}", _dpp(_ROW_XMASK + mask)) for mask in (1, 2, 4, 8)),
    _exchange("lane_xor_16", _from_other_row(0x76543210, 0xFEDCBA98 - 2**32)),
    _exchange("lane_last_16", _from_other_row(-1, -1)),
    *_EVERYWHERE,
)


def permlane_swaps() -> list[tuple[None, OpDef]]:
    """`v_permlane16_swap` and `v_permlane32_swap`, with which reductions cross rows of lanes."""

    def swap(lanes: int) -> OpDef:
        pair = "{ i32, i32 }"
        llvm = (
            f"$tmp = call {pair} @llvm.amdgcn.permlane{lanes}.swap"
            "(i32 $a, i32 $a, i1 false, i1 false)\n"
            f"$low = extractvalue {pair} $tmp, 0\n$high = extractvalue {pair} $tmp, 1"
        )
        results = {"low": "i32", "high": "i32"}
        return OpDef(f"lane_pair_{lanes}", {"a": "i32"}, results, llvm, effect="read")

    return [(None, swap(lanes)) for lanes in (16, 32)]


def pinned_permlanes(lanes: int) -> dict[str, str]:
    """Templates for LLVM before 21, in which `permlane` is not convergent once it is selected.

    It sinks into a branch that alone uses it, and there reads inactive lanes. A use holds it back.
    """
    own = WAVE32_EXCHANGES if lanes == 32 else permlane_swaps()
    use = '\ncall void asm sideeffect "", "v"(i32 ${})'
    return {
        op.name: op.llvm + "".join(map(use.format, op.results))
        for _, op in own
        if op.llvm and "permlane" in op.llvm
    }
