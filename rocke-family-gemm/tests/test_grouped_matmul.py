"""Grouped GEMM as a user meets it: plans, errors, bundles, commands and graphs."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke_family_gemm import GroupedGemmRequest, grouped_matmul

from .helpers import BF16, assert_fused, eighths, run_in_c

RANDOM = np.random.default_rng(0)
A, B = eighths(RANDOM, (30, 40)), eighths(RANDOM, (3, 40, 40)).swapaxes(1, 2)
SIZES, GROUP_OF = np.int32([7, 0, 23]), np.repeat([0, 2], [7, 23])
SUMS = np.einsum("mk,mkn->mn", A.astype(float), B[GROUP_OF].astype(float))


def test_one_launch_serves_any_count_of_groups_and_either_type_of_sizes():
    plan = rocke.dispatch(GroupedGemmRequest(64, 40, 40, 16, "bf16")).compile()
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)
    assert_fused(plan(A, B, np.int64(SIZES)), SUMS)
    assert_fused(plan(np.asfortranarray(A), B.copy(), SIZES), SUMS)
    assert_fused(plan(A[:7], B[:1], SIZES[:1]), SUMS[:7])
    assert plan(A, B[:0], SIZES[:0]).shape == (30, 40)


def test_a_nan_stays_in_its_own_group():
    a, b = A.copy(), B.copy()
    a[7:], b[1] = np.nan, np.nan
    assert_fused(grouped_matmul(a, b, SIZES)[:7], SUMS[:7])
    assert_fused(grouped_matmul(A, b, SIZES), SUMS)


def test_inputs_may_be_shared_or_of_each_group():
    bias, scales = eighths(RANDOM, 40), np.float32([2, 3, 4]).reshape(3, 1, 1)
    options = {"bias": bias, "epilogue": lambda x, y: x * y, "epilogue_inputs": [scales]}
    result = grouped_matmul(A, B, SIZES, **options)
    assert_fused(result, SUMS, bias, output_scale=scales[GROUP_OF, 0])


def test_int8_gives_exact_sums(arch):
    result = grouped_matmul(*((x * 8).astype(np.int8) for x in (A, B)), SIZES, arch=arch)
    assert result.dtype == np.int32
    assert (result == SUMS * 64).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("shape", [(3, 1), (3, 40), (40,)])
def test_fp8_takes_scales_for_each_token_and_each_group(arch, shape):
    a, b = (x.astype(ml_dtypes.float8_e4m3fn) for x in (A, B))
    of_a, of_b = (np.exp2(RANDOM.integers(-2, 3, x), dtype=np.float32) for x in (30, shape))
    result = grouped_matmul(a, b, SIZES, scale_a=of_a, scale_b=of_b, arch=arch)
    assert_fused(result, SUMS * of_a[:, None] * np.broadcast_to(of_b, (3, 40))[GROUP_OF])


def test_one_axis_of_scales_is_the_groups_or_is_refused():
    a, b = np.ones((2, 16), BF16), np.ones((2, 16, 256), BF16)
    sizes, scales = np.int32([1, 1]), np.float32([1, 2])
    assert (grouped_matmul(a, b, sizes, scale_b=scales) == [[16], [32]]).all()
    with pytest.raises(rocke.ArgumentError, match="as many groups as columns"):
        grouped_matmul(a, b[..., :2], sizes, scale_b=scales)


def test_blocks_of_rows_cannot_scale_groups():
    request = GroupedGemmRequest(256, 256, 256, 2, "fp8", inputs="scale_a:fp32_128x128")
    with pytest.raises(rocke.UnsupportedError, match="give each row its own"):
        rocke.dispatch(request)


def test_out_may_be_a_and_keeps_the_rows_that_are_in_no_group():
    a = A.copy()
    grouped_matmul(a, B, np.int32([7, 0, 3]), out=a)
    assert_fused(a[:10], SUMS[:10])
    assert (a[10:] == A[10:]).all()


def test_out_may_be_the_groups_bias_when_there_are_as_many_rows_as_groups():
    out = A[3:6].copy()
    grouped_matmul(A[:3], B, np.int32([0, 1, 2]), bias=out, out=out)
    groups = [1, 2, 2]
    assert_fused(out, np.einsum("mk,mkn->mn", A[:3], B[groups], dtype=float) + A[3:6][groups])


def test_a_residual_is_read_only_in_a_groups_own_rows():
    """It may be `out`, whose further rows other workgroups are writing."""

    def bytes_read(**options):
        with rocke.emulate() as emulation:
            grouped_matmul(A, B, SIZES, **options)
        return emulation.counters["global_bytes_read"]

    residual = np.zeros((30, 40), BF16)
    further = bytes_read(residual=residual) - bytes_read() - residual.nbytes
    assert 0 <= further < residual[7:16].nbytes  # The kernel's arguments count too.


TILE = {"name": "x", "tile_m": 64, "tile_n": 64, "tile_k": 32, "warp_m": 2, "warp_n": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_sizes": [7, 0, 23]}, "group_sizes is a list; pass a NumPy array"),
        ({"group_sizes": SIZES[:2]}, r"shape \(2,\), but needs \(3\)"),
        ({"group_sizes": np.float32(SIZES)}, "group_sizes's dtype 'fp32' is not supported"),
        ({"b": B[0]}, r"b is \[groups, K, N\]"),
        ({"a": A[:, :8]}, "K is 8 in a, but 40 in b"),
        ({"bias": np.ones((30, 40), BF16)}, "pass a row for each of 3 groups"),
        ({"spec": {**TILE, "split_k": 2}}, "a grouped GEMM is one launch"),
        ({"spec": {**TILE, "layout": "CCR"}}, "a grouped GEMM's is RCR or RRR"),
    ],
)
def test_bad_arguments_say_why_and_leave_out_untouched(changes, message):
    out = np.zeros((30, 40), BF16)
    with pytest.raises(rocke.ArgumentError, match=message):
        grouped_matmul(**{"a": A, "b": B, "group_sizes": SIZES, **changes}, out=out)
    assert not out.any()


def test_a_bundle_serves_python_and_c(tmp_path, monkeypatch):
    fields = {"total": 30, "N": 40, "K": 40, "groups": 3, "dtype": "bf16", "inputs": "bias"}
    bundle = rocke.build_bundle(tmp_path, [GroupedGemmRequest(**fields, arch="gfx942")])
    bias = eighths(RANDOM, (3, 40), np.float32)
    with rocke.serve(bundle, compile=False):
        result = grouped_matmul(A, B, SIZES, bias=bias, arch="gfx942")
    assert_fused(result, SUMS, bias[GROUP_OF])

    arrays = {"a": A, "b": B, "c": np.zeros_like(result), "group_sizes": SIZES, "bias": bias}
    run_in_c(tmp_path, "grouped_gemm", fields, arrays, monkeypatch)
    assert (arrays["c"] == result).all()

    arrays["group_sizes"] = np.int32([7, 0, 0])
    for option, rest in ({}, result[7:]), ({"zero_ungrouped": 1}, 0):
        run_in_c(tmp_path, "grouped_gemm", fields | option, arrays, monkeypatch)
        assert (arrays["c"][:7] == result[:7]).all()
        assert (arrays["c"][7:] == rest).all()


def test_zeros_cost_no_launch_and_no_store_when_every_row_is_in_a_group():
    def counters(**options):
        with rocke.emulate() as emulation:
            grouped_matmul(A, B, SIZES, **options)
        return emulation.counters

    assert counters() == counters(out=np.empty((30, 40), BF16))
    assert counters()["global_bytes_written"] == 30 * 40 * 2


def test_the_command_line_runs_it():
    options = "--total 50 --n 48 --k 32 --groups 5 --inputs bias --activation silu --arch gfx950"
    result = CliRunner().invoke(main, ["run", "grouped_gemm", *options.split()])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("arch", ["sm90"])
def test_a_graph_follows_sizes_that_change(arch):
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-3, 4, x, device="cuda").half() for x in ((900, 64), (4, 64, 264)))
    sizes, out = torch.zeros(4, dtype=torch.int64, device="cuda"), a.new_zeros(900, 264)
    grouped_matmul(a, b, sizes, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grouped_matmul(a, b, sizes, out=out)
    for counts in [900, 0, 0, 0], [0, 129, 500, 271], [1, 1, 0, 898]:
        sizes.copy_(torch.tensor(counts))
        graph.replay()
        parts = [x.double() @ y.double() for x, y in zip(a.split(counts), b, strict=True)]
        assert torch.equal(out.double(), torch.cat(parts))
