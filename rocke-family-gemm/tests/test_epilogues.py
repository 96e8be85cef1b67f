"""Fused epilogues as a user meets them: their values, their identity, their errors, bundles."""

import functools
import math

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke.plugin import Expected
from rocke.testing import run_plan
from rocke_family_gemm import GemmRequest, matmul
from rocke_family_gemm import elementwise as ew

from .helpers import ACTIVATIONS, BF16, assert_fused, eighths, erf, run_in_c

RANDOM = np.random.default_rng(0)
A, B = eighths(RANDOM, (24, 40)), eighths(RANDOM, (48, 40)).T
SUMS = A.astype(float) @ B.astype(float)

EDGES = [0, 1e-30, 1e-6, 0.25, 6.5, 9, 20, 88, 104, 1e3, 1e10, 1e19, 1e30, 3e38, np.inf, np.nan]
POINTS = np.float32([*np.linspace(-12, 12, 4064), *EDGES, *np.negative(EDGES)])


def on_points(arch, **options):
    """With K = 0, the bias is all of the sum."""
    a, b = np.zeros((1, 0), BF16), np.zeros((0, POINTS.size), BF16)
    return matmul(a, b, bias=POINTS, out_dtype="fp32", arch=arch, **options)[0].astype(float)


def assert_near(result, function, bound):
    x = POINTS.astype(float)
    with np.errstate(all="ignore"):
        exact = function(x)
        exact = np.where(abs(exact) < 2.0**128, exact, exact * np.inf)
        is_same = (result == exact) | (np.isnan(result) & np.isnan(exact))
        is_near = np.isfinite(exact) & (abs(result - exact) <= bound(x, exact) + 2.0**-126)
    assert list(x[~(is_same | is_near)]) == []


@pytest.mark.sample(1)
@pytest.mark.parametrize("activation", list(filter(None, ACTIVATIONS)))
def test_an_activation_is_within_its_bound_and_has_torchs_nans_and_infinities(arch, activation):
    result = on_points(arch, activation=activation)
    assert_near(result, ACTIVATIONS[activation], lambda x, _: abs(x) * 2**-21)
    assert not result[np.isfinite(POINTS) & (POINTS <= -104)].any()


@pytest.mark.sample(1)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
@pytest.mark.parametrize(
    ("function", "reference", "bound"),
    [
        (ew.exp, np.exp, lambda x, y: y * (1 + abs(x) / 4)),
        (ew.sigmoid, lambda x: 1 / (1 + np.exp(-x)), lambda x, y: y * (1 + abs(x) / 4)),
        (ew.log, np.log, lambda x, y: 1 + abs(y)),
        (ew.sqrt, np.sqrt, lambda x, y: y / 8),
        (ew.tanh, np.tanh, lambda x, y: np.minimum(2 * abs(y), 1)),
        (ew.erf, erf, lambda x, y: np.minimum(2 * abs(y), 1)),
        (lambda x: ew.clamp(x, -1, 6), lambda x: np.clip(x, -1, 6), lambda x, y: 0),
    ],
    ids=["exp", "sigmoid", "log", "sqrt", "tanh", "erf", "clamp"],
)
def test_a_function_is_within_its_bound(arch, function, reference, bound):
    assert_near(on_points(arch, epilogue=function), reference, lambda x, y: bound(x, y) * 2**-21)


def test_a_function_written_for_numpy_runs_in_the_kernel_with_inputs_that_broadcast(arch):
    def function(x, row, column, element, number):
        y = np.where((x > row) & ~(column == 0), x**2, np.minimum(x, column) / 4)
        return (abs(y) - np.float32(2) * element) * number + (x <= 0)

    shapes = [((24, 1), np.float32), ((48,), np.float16), ((24, 48), BF16)]
    inputs = [*(eighths(RANDOM, *each) for each in shapes), 0.5]
    result = matmul(A, B, epilogue=function, epilogue_inputs=inputs, out_dtype="fp32", arch=arch)
    assert (result == function(SUMS, *(np.asarray(x, float) for x in inputs))).all()


def identity(epilogue, **fields):
    request = GemmRequest(64, 64, 64, epilogue=epilogue, arch="gfx950", **fields)
    return rocke.dispatch(request).kernel_id


def test_a_kernel_is_known_by_what_its_function_computes():
    def times(factor):
        return lambda x: x * factor

    def roundabout(value):
        _ = ew.exp(value)
        return value * (1 + 1)

    assert identity(times(2)) == identity(roundabout) == identity(" (x)*2 ")
    functions = [*map(times, (2, 3, 0.0, -0.0)), lambda x: x + 2, lambda x: 2 - x, lambda x: x - 2]
    assert len({identity(None), *map(identity, functions)}) == len(functions) + 1
    assert identity("x + y0", inputs="y0:fp32_row") != identity("x + y0", inputs="y0:fp32_column")


def test_a_constant_may_be_numpys_and_a_formula_may_clamp():
    def function(x):
        return ew.clamp(x * BF16(2), 0, 6) + (np.float32(1) < x)

    assert identity(function) == identity("clamp(x * 2, 0, 6) + (x > 1)")


def test_torch_functions_and_methods_mean_what_ours_do():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    def theirs(x):
        y = torch.where(x > 0, functional.gelu(x, approximate="tanh"), functional.relu(-x))
        return torch.clamp(y, max=6) * functional.sigmoid(x) + x.clamp(-1, 1).pow(2)

    def ours(x):
        y = ew.where(x > 0, ew.gelu_tanh(x), ew.relu(-x))
        return ew.minimum(y, 6) * ew.sigmoid(x) + ew.clamp(x, -1, 1) ** 2

    assert identity(theirs) == identity(ours)
    for function, message in (
        (lambda x: torch.add(x, x, alpha=2), "add cannot be traced with 2 operands, alpha"),
        (lambda x: functional.relu(x, inplace=True), "with 1 operands, inplace"),
        (lambda x: torch.ones(3) * x, "pass an array in epilogue_inputs"),
        (torch.sin, "torch's sin cannot be traced"),
    ):
        with pytest.raises(rocke.ArgumentError, match=message):
            identity(function)


def test_a_function_follows_what_it_closes_over():
    settings = {}

    def function(x):
        return x * settings["factor"]

    for settings["factor"] in (2, 3, 2):
        result = matmul(A, B, epilogue=function, out_dtype="fp32")
        assert (result == SUMS * settings["factor"]).all()


def squared_often(x):
    for _ in range(100):
        x = x * x - 1
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -((-x) ** -3) - -0.1 * ew.where(x != math.nan, -math.inf, 1e-45),
        lambda x: ew.maximum(x + 1, x + 1) / (x <= 1) | -(x * 1e39),
        lambda x: sum(x * n for n in range(80)),
        lambda x: 7,
        lambda x: x + -(x**0),
        squared_often,
    ],
)
def test_a_formula_reads_back_as_itself(function):
    formula = GemmRequest(8, 8, 8, epilogue=function).epilogue
    assert GemmRequest(8, 8, 8, epilogue=formula).epilogue == formula


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": np.ones(47, BF16)}, r"bias has the shape \(47,\).* \(24, 48\)"),
        ({"bias": np.ones(48)}, "bias's dtype 'fp64' is not supported"),
        ({"bias": [1] * 48}, "bias is a list; pass an array or a number"),
        ({"residual": np.ones((2, 24, 48), BF16)}, "residual has the shape"),
        ({"output_scale": 10**400}, "pass a number that a float holds"),
        ({"activation": "gelu_than"}, "did you mean 'gelu_tanh'"),
        ({"activation": np.tanh}, "a function as epilogue"),
        ({"activation": "gated_silu"}, r"out has the shape \(24, 48\), but .* \(24, 24\)"),
        ({"epilogue": lambda x: max(x, 0)}, r"test_epilogues.py:\d+: .*use where\(\), maximum"),
        ({"epilogue": lambda x: math.exp(x) + 1}, "rocke_family_gemm.elementwise"),
        ({"epilogue": lambda x: np.sin(x) + 1}, "NumPy's sin cannot be traced"),
        ({"epilogue": lambda x: x * np.ones(48)}, "pass an array in epilogue_inputs"),
        ({"epilogue": lambda x: x + 1 / 0}, r"py:\d+: ZeroDivisionError"),
        ({"epilogue": lambda x: x**1.5}, "write exp"),
        ({"epilogue": lambda x: 10**400}, "too large for a float"),
        ({"epilogue": lambda x: x.sum()}, "a traced value has no 'sum'"),
        ({"epilogue": lambda x: None}, "returned None"),
        ({"epilogue": lambda x, y: x}, "cannot take x and 0 epilogue_inputs"),
        ({"epilogue": lambda x: sum([x] * 300)}, "steps > 256 cap"),
        ({"epilogue": "x + y1", "epilogue_inputs": [1]}, "reads y1"),
        ({"epilogue": "print(x)"}, "there is no function 'print'"),
        ({"epilogue": "x.real"}, "a formula cannot have 'x.real'"),
        ({"epilogue": "x +"}, "is no formula"),
        ({"epilogue": "cshuffle"}, "give it as the spec's epilogue"),
        ({"epilogue": "gelu"}, "pass 'gelu' as the activation"),
        ({"spec": {"epilogue": lambda x: x}}, "A spec's epilogue is how C is stored"),
        ({"bias": np.str_("3")}, "pass an array or a number"),
        ({"epilogue_inputs": [1]}, "there is no epilogue to read y0"),
        ({"epilogue": "x", "epilogue_inputs": np.ones(3)}, "must be a tuple of up to 4"),
    ],
)
def test_a_bad_epilogue_says_why_and_leaves_out_untouched(options, message):
    out = np.zeros((24, 48), BF16)
    with pytest.raises(rocke.ArgumentError, match=message):
        matmul(A, B, out=out, **options)
    assert not out.any()


def test_an_input_may_overlap_out_in_any_way():
    buffer = eighths(RANDOM, (25, 48), np.float32)
    fused = {"bias": buffer[3], "residual": buffer[:-1]}
    before = {name: array.copy() for name, array in fused.items()}
    assert_fused(matmul(A, B, out=buffer[1:], **fused), SUMS, **before)


def test_vectors_take_an_epilogue():
    bias = eighths(RANDOM, 48)
    fused = {"bias": bias, "activation": "gated_silu"}
    assert_fused(matmul(A[0], B, **fused), SUMS[0], **fused)
    assert_fused(matmul(A, B[:, 0], residual=bias[:24]), SUMS[:, 0], residual=bias[:24])


FUSED = {"inputs": "residual:bf16, bias, output_scale:number", "activation": "silu"}


def test_a_plan_keeps_its_epilogue_and_takes_inputs_that_lie_otherwise():
    plan = rocke.dispatch(GemmRequest(24, 48, 40, "bf16", **FUSED)).compile()
    bias, residual = eighths(RANDOM, 49, np.float32), eighths(RANDOM, (48, 24))
    for scale in (2, 0.125):
        fused = {"bias": bias[1:], "residual": residual.T, "output_scale": scale}
        assert_fused(plan(A, B, **fused), SUMS, activation="silu", **fused)
    with pytest.raises(rocke.ArgumentError, match="inputs is '', but the spec has bias:fp32,"):
        plan(A, B)
    with pytest.raises(rocke.ArgumentError, match="activation is 'relu', but the spec has silu"):
        plan(A, B, activation="relu", **fused)


def test_a_bundle_serves_its_epilogues_to_python_and_to_c_and_no_others(tmp_path, monkeypatch):
    sizes = {"M": 24, "N": 48, "K": 40, "dtype": "bf16"}
    request = GemmRequest(**sizes, **FUSED, epilogue=lambda x: -x, arch="gfx942")
    bundle = rocke.build_bundle(tmp_path, [request])
    arrays = {"bias": eighths(RANDOM, 48, np.float32), "residual": eighths(RANDOM, (24, 48))}
    options = {**arrays, "activation": "silu", "arch": "gfx942"}
    with rocke.serve(bundle, compile=False):
        result = matmul(A, B, output_scale=3, epilogue=lambda y: -y, **options)
        with pytest.raises(rocke.CompileError, match="no bundle with binaries has"):
            matmul(A, B, output_scale=3, epilogue=lambda y: y, **options)
    assert_fused(result, SUMS, activation="silu", output_scale=-3, **arrays)

    arrays |= {"a": A, "b": B, "c": np.empty_like(result)}
    fields = {**sizes, **FUSED, "value_output_scale": 3.0}
    with pytest.raises(RuntimeError) as caught:
        run_in_c(tmp_path, "gemm", fields, arrays, monkeypatch)
    assert "epilogue is '', but the spec's formula is -x" in caught.value.args[1]
    run_in_c(tmp_path, "gemm", {**fields, "epilogue": "-x"}, arrays, monkeypatch)
    assert (arrays["c"] == result).all()


def test_a_result_that_overflows_is_right_only_as_an_infinity():
    exact = Expected(np.array([7e4, -7e4, 65519, 6e4]), 2)
    for result, is_right in (
        ([np.inf, -np.inf, np.inf, 6e4], True),
        ([np.inf, np.inf, np.inf, 6e4], False),
        ([np.inf, -np.inf, np.inf, np.inf], False),
        ([65504, -np.inf, np.inf, 6e4], False),
    ):
        _, _, failure = run_plan(functools.partial(np.float16, result), {}, [exact])
        assert (failure is None) == is_right


def test_the_command_line_takes_an_epilogue():
    options = "--m 40 --n 48 --k 32 --inputs bias,y0:bf16_row --activation gelu --epilogue x*y0"
    result = CliRunner().invoke(main, ["run", "gemm", *options.split(), "--arch", "gfx950"])
    assert result.exit_code == 0, result.output
    assert "_bias_y0_" in result.output


@pytest.mark.parametrize("arch", ["sm90"])
def test_a_replay_follows_its_function_its_numbers_and_a_residual_that_is_out(arch):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(x.astype(np.float32)).bfloat16().cuda() for x in (A, B))
    out, other = torch.ones(24, 48, device="cuda"), torch.ones(24, 48, device="cuda")
    for residual, scale, factor in [(other, 1, 1), (out, 1, 1), (out, 2, 1), (other, 2, 3)] * 2:
        exact = (SUMS + residual.cpu().numpy()) * scale * factor
        options = {"residual": residual, "output_scale": scale, "out": out}
        matmul(a, b, epilogue=lambda x, factor=factor: x * factor, **options)
        assert (out.cpu().numpy() == exact).all()
