"""Reads the main loop out of an AMD code object, and counts what it does."""

from __future__ import annotations

import graphlib
import itertools
import math
import re
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from rocke_emulator._driver import Driver
from rocke_emulator._run import load_module

_ITERATIONS = 50
_MATRIX = re.compile("v_mfma|v_wmma")
_WORK = re.compile(f"{_MATRIX.pattern}|buffer_|global_|s_load")
_WORK_WITH_COPIES = re.compile(f"{_MATRIX.pattern}|global_|s_load")

_Graph = dict[int, set[int]]


class Instruction(NamedTuple):
    offset: int
    """In the file."""
    mnemonic: str
    word: int
    """The first 32 bits."""

    @property
    def flops(self) -> int:
        shape = re.match(r"v_(?:mfma|wmma)_.*?(\d+)x(\d+)x(\d+)", self.mnemonic)
        return 2 * math.prod(map(int, shape.groups())) if shape else 0

    @property
    def target(self) -> int | None:
        """Of a branch: the offset that it leads to."""
        if not re.match("s_c?branch", self.mnemonic):
            return None
        return self.offset + 4 + 4 * ((self.word & 0x7FFF) - (self.word & 0x8000))

    @property
    def counts(self) -> dict[str, int]:
        """Of an `s_waitcnt`: how many operations may be left, for each counter that it limits."""
        vm, lgkm = self.word & 15 | (self.word >> 14 & 3) << 4, self.word >> 8 & 15
        limits = {"vm": (vm, 63), "lgkm": (lgkm, 15)} if self.mnemonic == "s_waitcnt" else {}
        return {counter: count for counter, (count, most) in limits.items() if count < most}


def _shift(binary: bytes) -> int:
    """From an address in the code to its offset in the file."""
    (table,), (count,) = struct.unpack_from("<Q", binary, 32), struct.unpack_from("<H", binary, 56)
    segments = (struct.unpack_from("<IIQQ", binary, table + 56 * n) for n in range(count))
    (shift,) = (
        offset - address for kind, flags, offset, address in segments if kind == flags & 1 == 1
    )
    return shift


def instructions(binary: bytes) -> list[Instruction]:
    driver = Driver()
    with load_module(driver, binary) as module:
        listing = driver.library.rocke_emulator_listing(module).decode()
    shift = _shift(binary)
    rows = [(int(row[0]) + shift, row[3]) for row in map(str.split, listing.splitlines())]
    return [Instruction(at, name, *struct.unpack_from("<I", binary, at)) for at, name in rows]


def _blocks(code: list[Instruction]) -> tuple[dict[int, list[Instruction]], _Graph]:
    """The basic blocks by their offsets, and where each may lead."""
    starts = {code[0].offset}
    for instruction, following in itertools.pairwise(code):
        if instruction.target is not None:
            starts |= {instruction.target, following.offset}
        elif instruction.mnemonic == "s_endpgm":
            starts.add(following.offset)
    blocks: dict[int, list[Instruction]] = {}
    for instruction in code:
        if instruction.offset in starts:
            block = blocks[instruction.offset] = []
        block.append(instruction)
    graph: _Graph = {}
    for at, following_at in itertools.zip_longest(blocks, list(blocks)[1:]):
        last = blocks[at][-1]
        goes_on = last.mnemonic not in ("s_branch", "s_endpgm")
        graph[at] = {last.target, following_at if goes_on else None} & blocks.keys()
    return blocks, graph


def _loops(graph: _Graph) -> _Graph:
    """The blocks of each loop, by its head. Their order in the file says little."""
    sources: _Graph = {at: set() for at in graph}
    loops: _Graph = {}
    latches, entry = [], next(iter(graph))
    path = {entry: iter(sorted(graph[entry]))}
    while path:
        at = next(reversed(path))
        if (to := next(path[at], None)) is None:
            path.popitem()
            continue
        if to in path:
            latches.append((to, at))
        elif not sources[to]:
            path[to] = iter(sorted(graph[to]))
        sources[to].add(at)
    for head, latch in latches:
        body, found = loops.setdefault(head, {head}), {latch}
        while found := found - body:
            body |= found
            found = {source for at in found for source in sources[at]}
    return loops


def _usual_path(
    blocks: Mapping[int, list[Instruction]], graph: _Graph, loops: _Graph, head: int
) -> list[Instruction]:
    # Beside an asynchronous copy, a buffer load only stands in for it at a tensor's edge.
    copies = any("_async_" in i.mnemonic for at in loops[head] for i in blocks[at])
    work = _WORK_WITH_COPIES if copies else _WORK

    def merit(path: list[Instruction]) -> tuple[int, int]:
        return sum(bool(work.match(i.mnemonic)) for i in path), -len(path)

    paths: dict[int, list[Instruction]] = {}
    body = loops[head]
    onward = {at: {to for to in graph[at] & body if at not in loops.get(to, ())} for at in body}
    for at in graphlib.TopologicalSorter(onward).static_order():
        ways = [paths[to] for to in sorted(onward[at]) if to in paths] + [[]] * (head in graph[at])
        if ways:
            paths[at] = blocks[at] + max(ways, key=merit)
    return paths[head]


def main_loop(binary: bytes, holding: str = _MATRIX.pattern) -> list[Instruction]:
    """One usual lap of the innermost loop that has the largest share of such instructions.

    Where the loop branches, that is the shortest way that skips no matrix instruction and no
    global access. So it leaves out the rescaling of a lazy softmax, but not the tests for it.
    """

    def holds(instruction: Instruction) -> bool:
        return bool(re.search(holding, instruction.mnemonic))

    blocks, graph = _blocks(instructions(binary))
    holders = {at for at, block in blocks.items() if any(map(holds, block))}
    loops = _loops(graph)
    heads = {head for head, body in loops.items() if body & holders}
    inner = sorted(head for head in heads if loops[head] & heads == {head})
    laps = (_usual_path(blocks, graph, loops, head) for head in inner)
    return max(laps, key=lambda lap: mean(map(holds, lap)))


def others_per_mflop(loop: list[Instruction]) -> float:
    """The instructions beside the matrix ones, for each million operations of one wave."""
    return sum(not i.flops for i in loop) / sum(i.flops for i in loop) * 1e6


def vm_waits(loop: list[Instruction]) -> list[int]:
    """How many global accesses each wait for them leaves in flight."""
    return [i.counts["vm"] for i in loop if "vm" in i.counts]


def conflicts_per_mflop(
    loop: list[Instruction], short: Mapping[str, int], long: Mapping[str, int], *, times: int = 1
) -> float:
    """The extra LDS cycles of the loop alone, from the emulator's counters for two runs.

    The long run does all that the short one does, so many `times`, and then only more of the loop.
    """
    conflicts, products = (long[key] - times * short[key] for key in ("lds_bank_conflicts", "mfma"))
    if products <= 0:
        raise ValueError("the long run spends no more time in the loop")
    return conflicts / (products * mean(i.flops for i in loop if i.flops)) * 1e6


def matrix_busy(binary: bytes, loop: list[Instruction], arch: str) -> float:
    """The share of `llvm-mca`'s cycles in which the matrix unit works. It sees one wave only."""

    def tool(name: str, *arguments: str, text: str = "") -> str:
        command = [f"llvm-{name}-22", f"--mcpu={arch}", *arguments]
        # On some loops llvm-mca never ends.
        return subprocess.check_output(command, input=text, text=True, timeout=60)

    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = tool("objdump", "--disassemble", file.name)
    lines = {int(at, 16): line for line, at in re.findall(r"^\t(.*?)// (\w+):", listing, re.M)}
    source = "\n".join(lines[i.offset - _shift(binary)] for i in loop)
    report = tool("mca", "--mtriple=amdgcn", f"--iterations={_ITERATIONS}", text=source)
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
    (unit,) = re.findall(r"\[(\d+)\] +- HWXDL", report)
    (pressures,) = re.findall(r"Resource pressure per iteration:\n.*\n(.*)", report)
    return float(pressures.split()[int(unit)]) * _ITERATIONS / int(cycles)
