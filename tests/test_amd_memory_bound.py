"""benchmarks/amd_memory_bound.py passes a good kernel, and finds each kind of miss."""

import pytest

import rocke
from rocke.dsl import In, Out, f32, grid, tiles

pytest.importorskip("rocke_emulator")
pytest.importorskip("rocke_arch_gfx950")
import amd_memory_bound
import memory_bound


@rocke.kernel
def scaled(x: In["row col"], weight: In["col"], y: Out["row col"], *, twice=False):
    row, total = grid("row"), 0.0
    if twice:
        for col in tiles(col=2048):
            total += x[row, col].to(f32).sum()
    for col in tiles(col=2048):
        y[row, col] = x[row, col] * weight[col] + total


def case(step=1, **options):
    def scaling(new, rows, width):
        x, weight = new.normal(rows, width * step)[:, ::step], new.normal(width)
        return memory_bound.Work(
            lambda **more: scaled(x, weight, **options, **more), x.nbytes, x.nbytes, None
        )

    return scaling


def test_weights_are_counted_apart(rocke_cache):
    assert amd_memory_bound.count(case(), "gfx950", 2, 2048) == (1, 1, 16, True, [])


def test_a_row_that_does_not_fit_may_be_read_again(rocke_cache):
    assert str(amd_memory_bound.count(case(twice=True), "gfx950", 2, 2**17)) == "2.00/16~"


@pytest.mark.parametrize(
    ("wrong", "miss"),
    [(case(twice=True), "reads 2.000 times"), (case(step=2), "in accesses of 2 bytes")],
)
def test_a_miss_is_the_exit_status(rocke_cache, monkeypatch, wrong, miss):
    monkeypatch.setattr(memory_bound, "cases", lambda names: [wrong])
    with pytest.raises(SystemExit, match=miss):
        amd_memory_bound.main(["--archs", "gfx950", "--widths", "2048", "--rows", "2"])
