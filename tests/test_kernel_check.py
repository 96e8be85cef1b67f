"""A kernel's `check`: the cases that it makes, and the faults that it finds."""

from __future__ import annotations

import numpy as np
import pytest

import rocke
from rocke.dsl import (
    In,
    InOut,
    Out,
    explicit,
    f32,
    grid,
    i32,
    where,
)
from rocke.lang import const, store

ARCH = "gfx950"
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


@rocke.kernel
def scaled(a: float, x: In["n", f32], y: Out["n", f32]):
    n = grid(n=256)
    y[n] = a * x[n]


@rocke.kernel(tune={"flaw": ["", "wrong", "illegal"]})
def scale(x: In["m n", f32], y: Out["m n", f32], *, flaw):
    assert flaw != "illegal", "not this one"
    m, n = grid(m=4, n=32)
    value = 3 * x[m, n] + (m if flaw == "race" else 0)
    if flaw == "wrong":
        value = where((m == 2) & (n == 5), 1000, value)
    if flaw == "stray":
        explicit(lambda view: store(view.base, const(7, f32)), x)
    y[m if flaw != "race" else m % 4, n if flaw != "missing" else n.before(32)] = value


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("wrong", r"y\[2, 5\] is 1000, but should be 3, an error of \S+ times its tolerance"),
        ("missing", r"16 of 144 elements are wrong, within \[0:4, 32:36\]; .* never written"),
        ("race", r"race between workgroups(.|\n)*test_kernel_check.py:\d+"),
        ("stray", r"write .* is to read-only memory.*\n.*test_kernel_check.py:\d+"),
    ],
)
def test_check_fails_and_says_where(flaw, message):
    x = np.ones((4, 36) if flaw == "missing" else (8, 32), np.float32)
    with pytest.raises(rocke.CheckError, match=message) as raised:
        scale.check(lambda x: 3 * x, x, flaw=flaw, archs=ARCH)
    assert "FAILED" in str(raised.value.report) and (x == 1).all()


def test_check_tries_ragged_sliced_and_transposed_arrays_and_each_choice():
    report = scale.check(lambda x: 3 * x, archs=ARCH)
    assert [row.case for row in report.rows] == [
        sizes + lie
        for sizes, lie in (
            ("m=7 n=51", ""),
            *(("m=10 n=80", lie) for lie in ("", " sliced", " transposed")),
            ("m=8 n=64", ""),
        )
    ]
    with pytest.raises(rocke.CheckError, match="flaw=illegal: .*not this one") as raised:
        scale.check(lambda x: 3 * x, normal(4, 32), archs=[ARCH], tuned=True)
    results = [row.cells[2] for row in raised.value.report.rows]
    assert results == ["right, emulated", "FAILED", "declined"]
    with pytest.raises(rocke.CheckError, match="FAILED"):
        scale.check(lambda x: 3 * x, archs=ARCH, flaw="illegal")
    with pytest.raises(rocke.CheckError, match=r"but the reference gives \(32, 4\)"):
        scale.check(lambda x: x.T, normal(4, 32), archs=ARCH)
    with pytest.raises(rocke.PluginError, match="the reference names 'z'"):
        scale.check(lambda z: z, archs=ARCH)


def test_each_type_is_checked_to_its_own_precision():
    @rocke.kernel
    def cubic(x: In["n"], y: Out["n"]):
        n = grid(n=64)
        y[n] = ((x[n] + 0.3) * x[n] - 0.7) * x[n]

    def reference(x, off=0):
        return ((x + 0.3) * x - 0.7) * x * (1 + off)

    def failures(off):
        try:
            report = cubic.check(lambda x: reference(x, off), archs=ARCH)
        except rocke.CheckError as error:
            report = error.report
        return [row.case.split()[0] for row in report.rows if row.failure]

    assert failures(0) == []
    assert failures(2e-5) == ["dtype=fp32"]
    assert failures(6e-3) == ["dtype=fp32", "dtype=fp16"]
    assert len(failures(5e-2)) == 3


def test_check_makes_indices_that_fit_and_inputs_that_the_author_shapes():
    @rocke.kernel
    def move(x: In["i", f32], source: In["n", i32], to: In["n", i32], y: InOut["j", f32]):
        n = grid(n=64)
        y[to[n]] = x[source[n]]

    def reference(x, source, to, y):
        seen.append((x.min(), source.max() > 8, len(set(to)) == len(to)))
        y[to] = x[source]
        return y

    seen, above_i = [], lambda random, shape, i: i + random.random(shape)
    move.check(reference, archs=ARCH, sizes={"i": (50, 60, 70)}, random={"x": above_i})
    assert [(int(least), *rest) for least, *rest in seen] == [(x, True, True) for x in (50, 60, 70)]
    for wrong in lambda shape: 0, lambda random, shape, k: 0, np.zeros(3):
        with pytest.raises(rocke.ArgumentError, match="'x' must take a generator, a shape"):
            move.check(reference, random={"x": wrong})
    with pytest.raises(rocke.ArgumentError, match="no size or scalar 'k'"):
        move.check(reference, sizes={"k": 1})
    with pytest.raises(rocke.ArgumentError, match="a has no default, so give it values"):
        scaled.check(lambda a, x: a * x)
