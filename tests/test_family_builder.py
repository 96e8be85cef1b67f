"""A family that is a signature, a kernel and a reference: every kind of declaration, run."""

import pickle
import types

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke.dsl import grid, i8, rint, size, where, whole
from rocke.expr import Condition
from rocke.family import (
    Config,
    Constant,
    DType,
    Flag,
    Float,
    In,
    Out,
    Scratch,
    Signature,
    Size,
    choice,
    family,
    hooks,
)
from rocke.testing import cases, run_case, use_plugins


class Affine(Signature):
    x = In("... col", dtypes=("fp16", "fp32"))
    scale = In("...", dtype="fp32")
    shift = In("... col", dtypes=("bf16", "fp32"), optional=True, broadcast=True)
    gain = In("", dtype="fp32")
    offset = Float(0.25)
    negate = Flag(False)
    out_dtype = DType(("fp16", "fp32", "float8_e4m3fn"), x.dtype, option=True)
    y = Out("... col", dtype=out_dtype, in_place=("x",))
    sums = Out("...", dtype="fp32")


class Tiling(Config):
    height = choice(4, 1)
    width = choice(64, 512)


affine = family("affine", Affine, Tiling)


@affine.kernel
def kernel(x, scale, shift, gain, offset, negate, y, sums, *, height, width):
    row, col = grid(rows=height), whole(col=width)
    values = x[row, col]
    result = values * scale[row] * gain + offset + (shift[row, col] if shift else 0)
    y[row, col] = -result if negate else result
    sums[row] = values.sum(col)


@affine.candidate
def rows(problem, target):
    return Tiling(width=Tiling.width.at_least(problem.col))


@affine.reference(sizes={"rows": (1, 9), "col": (5, 200, 64)})
def reference(x, scale, gain, offset, negate, shift=0):
    return (x * scale[:, None] * gain + offset + shift) * (-1 if negate else 1), x.sum(1)


@pytest.fixture(autouse=True)
def installed():
    families, candidates = hooks(affine)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"affine": plugin}):
        yield


@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_the_cases_cover_every_variant_and_pass(name):
    every = cases("affine", name)
    kinds = {
        (c.request.dtype, c.request.out_dtype, c.request.negate, c.request.inputs) for c in every
    }
    assert len(kinds) == 2 * 3 * 2 * 2
    for case in every[:: 5 if name == "gfx950" else 11]:
        assert run_case(case).failure is None, case.name


def test_a_call_takes_any_leading_axes_strides_and_overlap():
    random = np.random.default_rng(0)
    buffer = random.standard_normal((3, 3, 40)).astype(np.float32)
    x, scale = buffer[:2, :, 1:34], np.float32([[1, 2, 3], [4, 5, 6]])
    shift, gain = np.float32([[10], [20], [30]]), np.array(2, np.float32)
    wanted = x * scale[..., None] * 2 + 1 + shift, x.sum(-1)
    out = buffer[1:, :, :33]
    y, sums = affine(x, scale, shift, gain, offset=1, y=out, arch="gfx950")
    assert y is out
    np.testing.assert_allclose(y, wanted[0], 1e-6, 1e-5)
    np.testing.assert_allclose(sums, wanted[1], 1e-6, 1e-5)


def test_a_row_that_no_tile_holds_is_declined():
    with pytest.raises(rocke.UnsupportedError, match="col is 513 > a tile of 512"):
        rocke.dispatch(Affine(rows=1, col=513, arch="gfx950"))


def test_a_spec_is_checked_against_the_choices():
    request = Affine(rows=1, col=8, arch="gfx950")
    assert rocke.dispatch(request, spec=Tiling(height=1)).spec.height == 1
    with pytest.raises(rocke.SpecError, match="height 2 is not legal"):
        rocke.dispatch(request, spec={"height": 2})
    with pytest.raises(rocke.PluginError, match="did you mean 'width'"):
        Tiling(widht=64)


def test_a_spec_can_be_sent_to_a_process_that_compiles():
    spec = rocke.dispatch(Affine(rows=1, col=100, arch="gfx950")).spec
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_an_empty_row_has_a_sum():
    x, ones, sums = np.ones((3, 0), np.float32), np.ones(3, np.float32), np.ones(3, np.float32)
    affine(x, ones, None, np.ones((), np.float32), sums=sums, arch="gfx950")
    assert not sums.any()


class Select(Signature):
    n = Size(at_most=2**40)
    gain = In("", dtype="fp32")
    x = In("n", dtype="fp32")
    keep = In("n", dtype="bool")
    rounded = Out("n", dtype="int8")
    is_nonzero = Out("n", dtype="bool")
    total = Out("", dtype="fp32")


def select(is_whole=True, reduces=True):
    made = family("select", Select)

    @made.kernel
    def kernel(gain, x, keep, rounded, is_nonzero, total):
        n = whole(n=64) if is_whole else grid(n=64)
        kept = where(keep[n], x[n] * gain, 0)
        rounded[n] = rint(kept).to(i8)
        is_nonzero[n] = kept
        total[()] = kept.sum() if reduces else kept

    made.candidate(lambda problem, target: Config())
    made.reference(sizes={"n": (1,)})(lambda: None)
    families, candidates = hooks(made)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    arrays = np.array(2, np.float32), np.float32([0.375, 128, 9]), np.array([True, True, False])
    with use_plugins({"select": plugin}):
        with pytest.raises(rocke.UnsupportedError, match="a tile of 64"):
            rocke.dispatch(Select(n=2**32 + 1, arch="gfx950"))
        return [each.tolist() for each in made(*arrays, arch="gfx950")]


def test_truth_values_bytes_and_tensors_with_no_axes_are_read_and_written():
    assert select() == [[1, 127, 0], [True, True, False], 256.75]


def test_a_store_that_threads_would_race_for_is_refused():
    with pytest.raises(rocke.IRError, match="along 'n' would overwrite each other in total"):
        select(is_whole=False)
    with pytest.raises(rocke.IRError, match="but total's indices have no such axis"):
        select(reduces=False)


def test_a_kernel_may_name_only_what_is_declared():
    image = family("image", Affine)
    image.kernel(lambda x, gian: None)
    with pytest.raises(rocke.PluginError, match="takes 'gian'.*did you mean 'gain'"):
        image.specs  # noqa: B018


class Update(Signature):
    gradient = In("n", dtype="fp32")
    seed = Float(0.5)
    weight = Out("n", dtype="fp32", partial=True)
    before = Out("n", dtype="fp32", optional=True)


def test_an_update_with_an_optional_output_goes_through_the_cases_and_the_commands():
    update = family("sgd-step", Update)

    @update.kernel
    def kernel(gradient, seed, weight, before):
        n = grid(n=256)
        old = weight[n]
        weight[n] = old - gradient[n] * seed
        if before:
            before[n] = old

    update.candidate(lambda problem, target: Config())
    update.reference(sizes={"n": (300,)})(
        lambda gradient, seed, weight: (weight - seed * gradient, weight)
    )
    families, candidates = hooks(update)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"update": plugin}):
        assert [run_case(case).failure for case in cases("sgd-step", "gfx950")] == [None, None]
        with pytest.raises(rocke.ArgumentError, match="pass weight, since this call updates it"):
            update(np.ones(3, np.float32), arch="gfx950")
        for command in (
            "check sgd-step --arch gfx950 --seed 1 --request-seed 0.25",
            "warm --family sgd-step --arch gfx950 --set sgd-step.n=300",
        ):
            result = CliRunner().invoke(main, command.split())
            assert result.exit_code == 0, result.output


def test_a_ragged_tensor_keeps_its_vectors_but_in_the_last_tile():
    class Centred(Signature):
        x = In("m n", dtype="fp32", ragged=True)
        y = Out("m n", dtype="fp32", ragged=True)

    def centred(x, y):
        m, n = grid(m=4, n=512)
        y[m, n] = x[m, n] - x[m, n].max(n)

    made = family("centred", Centred)
    made.kernel(centred)
    made.candidate(lambda problem, target: Config())
    made.reference(sizes={"m": (1,), "n": (1,)})(lambda x: x)
    families, candidates = hooks(made)
    x, y = np.random.default_rng(0).random((2, 6, 1032), np.float32)
    expected = y.copy()
    for start in range(0, 1027, 512):
        part = x[:, start : min(start + 512, 1027)]
        expected[:, start : start + part.shape[1]] = part - part.max(1, keepdims=True)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"centred": plugin}):
        made(x[:, :1027], y[:, :1027], arch="gfx950")
        assert (y == expected).all()
        with pytest.raises(rocke.RockeError, match="rows do not start at multiples of 4"):
            rocke.dispatch(Centred(m=6, n=1027, arch="gfx950"), spec={"x_aligned": 4})


class Mirror(Signature):
    x = In("n", dtype="fp32")
    last = x.size("n") - 1
    y = Out("n", dtype="fp32")


class Limited(Config):
    longest = choice(8, 4)

    def conditions(self):
        yield Condition(Mirror.n <= self.longest, f"n is {{n}}, not up to {self.longest}")


def test_a_kernel_reads_a_fact_as_a_size_and_a_config_has_conditions():
    mirror = family("mirror", Mirror, Limited)

    @mirror.kernel
    def kernel(x, y):
        n = grid(n=64)
        y[n] = x[size("last") - n]

    mirror.candidate(lambda problem, target: Limited())
    mirror.reference(sizes={"n": (5,)})(lambda x: x[::-1])
    families, candidates = hooks(mirror)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"mirror": plugin}):
        x = np.arange(5, dtype=np.float32)
        assert mirror(x, arch="gfx950").tolist() == [4, 3, 2, 1, 0]
        with pytest.raises(rocke.RockeError, match="n is 5, not up to 4"):
            mirror(x, spec={"longest": 4}, arch="gfx950")


class Share(Signature):
    x = In("n", dtype="fp32")
    block = Constant(64, values=(64, 256))
    is_plain = Flag(False)
    total = Scratch("")
    y = Out("n", dtype="fp32")


share = family("share", Share)
share.add_candidate("only", "the one way", {}, 10)
share.reference(cases=[Share(n=300)])(lambda x: x / (x * x).sum())


@share.kernel
def add_up(x, total, block, is_plain):
    if not is_plain:
        part = x[grid(n=block)]
        total.at[()].atomic_add((part * part).sum())


@share.kernel
def divide(x, y, total, **others):
    n = grid(n=others["block"])
    y[n] = x[n] if others["is_plain"] else x[n] / total[()]


def test_kernels_run_in_turn_and_a_scratch_tensor_starts_as_zeros(arch):
    families, candidates = hooks(share)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    x, workspace = np.full(1024, 2, np.float32), np.full(64, -1, np.int8)
    with use_plugins({"share": plugin}):
        assert (share(x, block=256, arch=arch, workspace=workspace) == 2 / 4096).all()
        both, plain = (rocke.dispatch(Share(n=9, is_plain=x, arch=arch)) for x in (False, True))
        assert (len(both.build()), len(plain.build())) == (3, 1)
        assert not plain.compile().workspace_bytes
        with pytest.raises(rocke.ArgumentError, match="block is 100; choose from 64, 256"):
            share(x, block=100)
