"""Each schedule of the core's pipeline, on a tiny kernel and on every target."""

import numpy as np
import pytest

import rocke
from rocke.ir import f32, global_ptr, i32
from rocke.lang import KernelBuilder
from rocke.tile import (
    Schedule,
    Stream,
    TensorView,
    Tile,
    coalesced,
    pipeline,
    shared_memory,
    store_tile,
)

SHAPE, STRIDES = {"row": 32, "col": 16}, {"row": 16, "col": 1}
SCHEDULES = {
    "serial": Schedule(buffers=1, prefetch=False),
    "in registers": Schedule(buffers=1),
    "double": Schedule(buffers=2),
    "unswizzled": Schedule(buffers=2, swizzle=False),
    "ping-pong": Schedule(pingpong=True),
    "direct, serial": Schedule(buffers=1, prefetch=False, direct=True),
    **{f"direct, {n} deep": Schedule(buffers=n, direct=True) for n in (1, 2, 3, 5)},
    **{f"ping-pong, {n} deep": Schedule(buffers=n, direct=True, pingpong=True) for n in (3, 4)},
}


def build(target, schedule, threads, last_first):
    """Sums `(x - y) * (start + 1)` with changing signs, so a tile out of its turn spoils it."""
    with KernelBuilder("walk", threads=threads, target=target) as builder:
        pointers = [builder.parameter(name, global_ptr) for name in ("x", "y", "out")]
        rows = builder.parameter("rows", i32)
        x, y, out = (
            TensorView(pointer, f32, {"row": n, "col": 16}, STRIDES, width=4, near=True)
            for pointer, n in zip(pointers, (rows, rows, 32), strict=True)
        )
        layout = coalesced(SHAPE, out)

        def add(total, tiles, start):
            left, right = (tile.read(layout) for tile in tiles)
            return (left - right) * (start.to(i32) + 1).to(f32) - total

        streams = [Stream(view, SHAPE, layout) for view in (x, y)]
        memory, zeros = shared_memory(4096 * schedule.buffers), Tile.full(layout, 0, f32)
        total, _ = pipeline(
            streams, add, zeros, memory, over="row", schedule=schedule, last_first=last_first
        )
        store_tile(out, total)
    return builder.kernel


@pytest.mark.sample(18)
@pytest.mark.every_arch
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("last_first", [False, True], ids=["in order", "last first"])
def test_every_tile_comes_once_and_in_its_turn(arch, schedule, last_first):
    target = rocke.get_target(arch)
    if schedule.direct and not target.copy_atoms:
        pytest.skip("the target has no direct copies")
    threads = target.wave_size * (8 if schedule.pingpong else 2)
    try:
        schedule.require(target, threads)
    except rocke.SpecError as error:
        pytest.skip(str(error))
    kernel = rocke.compile_kernel(build(target, schedule, threads, last_first), target)
    for steps in range(3 * schedule.buffers + 2):
        rows = max(32 * steps - 5 * (steps % 2), 0)
        x, y = (np.random.default_rng(n).integers(-9, 10, (rows, 16)).astype("f4") for n in (0, 1))
        kernel.launch(1, x, y, out := np.full((32, 16), np.nan, np.float32), rows)
        tiles = np.pad(x - y, ((0, -rows % 32), (0, 0))).reshape(steps, 32, 16)
        expected = np.zeros((32, 16))
        for step in np.roll(np.arange(steps), int(last_first)):
            expected = tiles[step] * (32 * step + 1) - expected
        np.testing.assert_array_equal(out, expected)
