"""Warming up: ranges reach exactly the kernels that dispatch chooses, and calls compile no more."""

import itertools
import json
import random
import subprocess
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import stranger
from rocke import RequestRange
from rocke._cli.main import main
from rocke._compile import _compiler, _kernels
from rocke._runtime._plan import Arguments
from rocke.expr import field
from rocke.plugin import Heuristic, hookimpl
from rocke.testing import use_plugins
from rocke_family_attention import (
    AttentionBackwardRequest,
    AttentionRequest,
    scaled_dot_product_attention,
    unified_attention,
)
from rocke_family_gemm import GemmRequest, GroupedGemmRequest, matmul

BF16 = ml_dtypes.bfloat16
HEADS = {"nhead_q": 32, "nhead_k": 8, "hdim_q": 128, "causal": "bottom_right"}
PAGED = {"page_size": 16, "inputs": "block_table,cu_seqlens_q,seqused_k"}
LLAMA = types.SimpleNamespace(
    linears=[(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)],
    heads=(32, 8, 128),
    tokens=8192,
    batch=256,
    keys=32768,
)
TINY = types.SimpleNamespace(linears=[(64, 1024)], heads=(4, 1, 32), tokens=40, batch=3, keys=600)


def reached(*ranges):
    return {choice.kernel_id for each in ranges for choice in each.choices()}


def by_trying_each(kind, arch, **fields):
    lists = {name: x if isinstance(x, range) else [x] for name, x in fields.items()}
    found = set()
    for values in itertools.product(*lists.values()):
        try:
            request = kind(**dict(zip(lists, values, strict=True)), arch=arch)
        except rocke.ArgumentError:
            continue
        found.add(rocke.dispatch(request).kernel_id)
    return found


@pytest.mark.sample(1)
@pytest.mark.no_device
@pytest.mark.parametrize("arch", ["gfx950", "sm90", "gfx942", "gfx1201"])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (GemmRequest, {"M": range(1, 3000), "N": 4096, "K": 14336}),
        (
            GemmRequest,
            {"M": 40, "N": range(1, 40), "K": range(1010, 1040), "activation": "gated_silu"},
        ),
        (
            GroupedGemmRequest,
            {"total": range(2, 900, 3), "N": 2048, "K": 512, "groups": range(1, 9)},
        ),
        (
            AttentionRequest,
            {
                **HEADS,
                "batch": range(1, 14, 4),
                "seqlen_q": range(1, 420, 3),
                "seqlen_k": range(200, 2000, 300),
            },
        ),
        (
            AttentionBackwardRequest,
            {**HEADS, "batch": range(1, 5), "seqlen_q": 600, "seqlen_k": range(1, 5000, 50)},
        ),
    ],
)
def test_a_range_reaches_just_what_dispatching_each_size_does(kind, fields, arch):
    expected = by_trying_each(kind, arch, **fields)
    assert len(expected) > 1
    assert reached(RequestRange(kind, arch=arch, **fields)) == expected


def test_a_kernel_for_one_size_in_a_billion_is_found():
    is_rare = (field("M") % 4096 == 1234) & (field("M") // 1000 == 700_003)
    rare = Heuristic(
        name="rare", family="gemm", candidate="general", when=is_rare, spec={"tile_m": 32}, rank=-1
    )
    with use_plugins({"rare": types.SimpleNamespace(rocke_heuristics=hookimpl(lambda: [rare]))}):
        choices = RequestRange(GemmRequest, M=range(1, 10**9), N=64, K=64, arch="gfx942").choices()
    assert [c.request.M for c in choices if c.candidate == "general"] == [700_003_538]


def test_rules_that_are_python_are_tried_at_each_size_up_to_the_limit():
    with use_plugins({"stranger": stranger.Plugin()}):
        choices = RequestRange(stranger.Request, size=range(998, 1010), arch="gfx950").choices()
        assert {c.spec: c.request.size for c in choices} == {64: 998, 256: 1001, 128: 1009}
        with pytest.raises(rocke.UnsupportedError, match="ranges of size .* over 10000 steps"):
            RequestRange(stranger.Request, size=range(10**12), arch="gfx950").choices()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"m": 1}, rocke.ArgumentError, "has no 'm'"),
        ({"M": range(5, 5)}, rocke.ArgumentError, "M is range.* empty"),
        ({"M": []}, rocke.ArgumentError, "empty"),
        ({"M": range(-1, 9)}, rocke.ArgumentError, "M is -1"),
        ({"M": range(2**70)}, rocke.ArgumentError, "beyond 2"),
        ({"M": "1..8"}, rocke.ArgumentError, "M is '1..8'"),
        ({"dtype": ["bf16", "int4"]}, rocke.ArgumentError, "'int4' is not supported"),
        ({"N": range(1, 9, 2), "activation": "gated_silu"}, rocke.ArgumentError, "an even one"),
        ({"K": range(2**34, 2**35)}, rocke.UnsupportedError, "no gemm candidate"),
        (dict.fromkeys("MN", (*range(40),)), rocke.UnsupportedError, "1600 combinations"),
    ],
)
def test_a_bad_range_is_refused_by_name(fields, error, message):
    sizes = {"M": range(1, 9), "N": 8, "K": 8, "arch": "gfx942"}
    with pytest.raises(error, match=message):
        rocke.warm_up(RequestRange(GemmRequest, **sizes | fields))


@pytest.mark.parametrize("item", [{"M": 8}, [GemmRequest(8, 8, 8)]])
def test_what_is_no_request_is_refused_by_its_type(item):
    with pytest.raises(rocke.UnsupportedError, match=f"takes a {type(item).__name__}"):
        rocke.warm_up([item])


def test_one_count_of_compute_units_needs_no_list():
    request = GemmRequest(1, 64, 64, arch="gfx942")
    expected = rocke.dispatch(request, compute_units=38).kernel_id
    assert rocke.warm_up([request], compute_units=38) == (expected,)


def model_ranges(model, arch):
    common = {"dtype": "bf16", "arch": arch}
    rows = range(1, model.tokens + 1)
    heads = dict(zip(("nhead_q", "nhead_k", "hdim_q"), model.heads, strict=True))
    lengths = {"batch": range(1, model.batch + 1), "seqlen_k": range(1, model.keys + 1)}
    return [
        *(RequestRange(GemmRequest, M=rows, N=n, K=k, **common) for n, k in model.linears),
        RequestRange(
            AttentionRequest, **HEADS | heads, **PAGED, **lengths, seqlen_q=rows, **common
        ),
    ]


def serve_steps(model, arch, count):
    """Prefills, decodes and mixes of them, on arrays as vLLM has them: q is a slice of QKV."""
    choose, (heads, kv_heads, features) = random.Random(0), model.heads

    def up_to(most):
        return round(most ** choose.random())

    pages = -(-model.keys // 16)
    weights = [np.empty(shape, BF16) for shape in model.linears]
    cache = np.empty((pages, 2, 16, kv_heads, features), BF16)
    table = np.zeros((model.batch, pages), np.int32)
    for step in range(count):
        decodes = up_to(model.batch - 1) * (step % 3 > 0)
        prefills = up_to(min(8, model.batch - decodes)) * (step % 3 != 1)
        queries = [1] * decodes + [
            up_to((model.tokens - decodes) // prefills) for _ in range(prefills)
        ]
        longest, tokens = up_to(model.keys), sum(queries)
        keys = np.int32([max(n, choose.randint(1, longest)) for n in queries])
        for number, weight in enumerate(weights):
            rows = len(queries) if number == 4 else tokens  # Logits are for each last token.
            matmul(np.empty((rows, weight.shape[1]), BF16), weight.T, arch=arch)
        q = np.empty((tokens, heads + 2 * kv_heads, features), BF16)[:, :heads]
        out, starts = np.empty(q.shape, BF16), np.cumsum([0, *queries], dtype=np.int32)
        unified_attention(
            q, cache[:, 0], cache[:, 1], out, starts, max(queries), keys, int(keys.max()),
            features**-0.5, True, (-1, -1), table[: len(keys)], 0, None, None, None, arch=arch,
        )  # fmt: skip


@pytest.fixture
def dispatched(monkeypatch):
    """Calls are bound and dispatched, and their choices listed here, but nothing runs."""
    choices = []

    def run(name, *arrays, arch, spec=None, stream=None, workspace=None, **options):
        family = rocke.families()[name]
        named = Arguments.of(family, arrays, options, None, None).named
        choices.append(rocke.dispatch(next(iter(family.bind(None, arch, **named))).request))

    monkeypatch.setattr(rocke, "run", run)
    return choices


def forbid_compiling(monkeypatch):
    """Only the cache on disk is left, as in a new process."""
    _kernels._kernels.cache_clear()
    monkeypatch.setattr(_compiler, "store", None)
    monkeypatch.setattr(_compiler.Lowered, "of", None)


@pytest.mark.slow
def test_after_a_warm_up_in_other_processes_a_small_model_runs_with_no_compiler(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))
    forbid_compiling(monkeypatch)
    seen = []
    ids = rocke.warm_up(model_ranges(TINY, "gfx942"), jobs=2, progress=lambda *x: seen.append(x))
    assert sorted(seen) == [(n + 1, len(ids)) for n in range(len(ids))]
    serve_steps(TINY, "gfx942", 30)


@pytest.mark.no_device
@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_400_steps_of_llama_reach_only_what_its_ranges_do(dispatched, arch):
    serve_steps(LLAMA, arch, 400)
    assert len(dispatched) == 400 * 6
    used = {choice.kernel_id for choice in dispatched}
    assert len(used) > 10
    assert used <= reached(*model_ranges(LLAMA, arch))


@pytest.mark.slow
@pytest.mark.no_device
@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_after_a_warm_up_400_steps_of_llama_compile_nothing(dispatched, monkeypatch, arch):
    rocke.warm_up(model_ranges(LLAMA, arch))
    forbid_compiling(monkeypatch)
    serve_steps(LLAMA, arch, 400)
    assert all(choice.compile().kernels for choice in dispatched)


@pytest.mark.parametrize("order", "CF")
def test_a_range_covers_calls_whose_one_row_hides_their_layout_and_inputs(dispatched, order):
    b = np.zeros((256, 256), ml_dtypes.float8_e4m3fn).T
    for rows in range(1, 40):
        a, scale = np.zeros((rows, 256), b.dtype, order), np.ones((rows, 1), np.float32)
        matmul(a, b, scale_a=scale, bias=np.ones(256, BF16), arch="gfx950")
    fields = {"inputs": "bias:bf16,scale_a:fp32_row", "arch": "gfx950"}
    fields |= {"dtype": "float8_e4m3fn", "layout": "RCR" if order == "C" else "CCR"}
    stated = reached(RequestRange(GemmRequest, M=range(1, 40), N=256, K=256, **fields))
    assert {choice.kernel_id for choice in dispatched} <= stated


def test_a_range_covers_calls_with_masks_and_the_alignments_that_it_lists(dispatched):
    for keys, shift, heads in itertools.product(range(1, 70), (0, 1, 4), (1, 2)):
        q, kv = np.zeros((1, 2, 3, 32), np.float16), np.zeros(keys * 64 + 4, np.float16)
        kv = kv[shift:][: keys * 64].reshape(1, 2, keys, 32)
        scaled_dot_product_attention(q, kv, kv, np.ones((heads, 3, keys), bool), arch="gfx950")
    sizes = {"batch": 1, "nhead_q": 2, "nhead_k": 2, "seqlen_q": 3, "hdim_q": 32}
    fields = {"seqlen_k": range(1, 70), "inputs": "mask", "alignment": [2, 8, 16]}
    used = {choice.kernel_id for choice in dispatched}
    assert len(used) == 9
    assert used <= reached(RequestRange(AttentionRequest, **sizes, **fields, arch="gfx950"))


@pytest.mark.slow
def test_a_script_with_no_main_guard_warms_up_in_parallel(tmp_path):
    (script := tmp_path / "server.py").write_text(
        "import rocke\nfrom rocke_family_gemm import GemmRequest as R\nprint('started')\n"
        "print(len(rocke.warm_up([R(n, 64, 64, arch='gfx942') for n in (1, 32)], jobs=2)))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "started\n2\n"


def test_the_command_stretches_the_shapes_of_a_file_over_a_range(tmp_path):
    (shapes := tmp_path / "linears.csv").write_text("N,K,dtype\n64,64,fp16\n128,64,fp16\n")
    options = ["--arch=gfx942", "--set", "M=1..17", "--json"]
    result = CliRunner().invoke(main, ["warm", str(shapes), *options])
    assert not result.exit_code, result.output
    expected = (by_trying_each(GemmRequest, "gfx942", M=range(1, 18), N=n, K=64) for n in (64, 128))
    assert set(json.loads(result.stdout)["kernel_ids"]) == set.union(*expected)


def test_the_entries_of_a_tuning_table_are_reached(monkeypatch):
    table = Path(__file__).with_name("tuning-v1.json")
    entry = next(x for x in json.loads(table.read_text())["entries"] if x["family"] == "gemm")
    fields = {**entry["request"], "arch": entry["arch"]}
    rows = fields | {"M": range(1, 10**6)}
    untuned = reached(RequestRange(GemmRequest, **rows))
    monkeypatch.setenv("ROCKE_TUNING", str(table))
    with use_plugins({}):
        tuned = rocke.dispatch(GemmRequest(**fields)).kernel_id
        assert tuned in reached(RequestRange(GemmRequest, **rows)) - untuned
