"""Other tools' files of GEMM shapes, and the type that files and commands have by default."""

import json

import attrs
import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke_family_gemm import GemmRequest, matmul

PER_ROW = "scale_a:fp32_row,scale_b:fp32_column"
BLOCKS = "scale_a:fp32_1x128,scale_b:fp32_128x128"
MX = "scale_a:e8m0_1x32,scale_b:e8m0_32x1"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def listed(tmp_path):
    """The requests that `rocke tune --list` prints. Its result is `listed.last`."""

    def listed(text, *options, name="shapes.csv"):
        (path := tmp_path / name).write_text(text)
        listed.last = command("tune", path, "--list", *options)
        rows = map(json.loads, listed.last.stdout.splitlines())
        return [rocke.families()[row.pop("family")].request(**row) for row in rows]

    return listed


def gemm(dtype="fp16", **fields):
    return GemmRequest(8, 48, 256, dtype, **fields)


TUNED = "gfx,cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n"


def tuned_row(arch, kernel, rows=8):
    return f"{arch},304,{rows},48,256,3,0,5.5,{kernel},1.5,20.5,0.0\n"


AITER = [
    ("shapes.csv", "B,M,N,K\n16, 8, 48, 256\n", [gemm(batch=16)]),
    ("bf16_untuned_batched_gemm.csv", "B,M,N,K\n2,8,48,256\n", [gemm("bf16", batch=2)]),
    (
        "a8w8_untuned_batched_gemm.csv",
        "B,M,N,K\n2,8,48,256\n",
        [gemm("int8", batch=2, inputs=PER_ROW)],
    ),
    (
        "shapes.csv",
        "M,N,K,q_dtype_w\n8,48,256,torch.int8\t\n8,48,256,torch.float8_e4m3fnuz\n",
        [gemm("int8", inputs=PER_ROW), gemm("fp8_fnuz", inputs=PER_ROW)],
    ),
    (
        "shapes.csv",
        "gfx,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
        "gfx950,8,48,256,True,torch.bfloat16,torch.bfloat16,False,False\n"
        "gfx942,8,48,256,FALSE,torch.bfloat16,torch.float32,FALSE,FALSE\n"
        "gfx950,8,48,256,False,torch.float8_e4m3fn,torch.float16,True,False\n",
        [
            gemm("bf16", inputs="bias:bf16", arch="gfx950"),
            gemm("bf16", out_dtype="fp32", arch="gfx942"),
            gemm("fp8", out_dtype="fp16", inputs="scale_a:fp32,scale_b:fp32", arch="gfx950"),
        ],
    ),
    ("a4w4_blockscale_untuned_gemm.csv", "M,N,K\n8,48,256\n", [gemm("fp4", inputs=MX)]),
    (
        "shapes.csv",
        TUNED + tuned_row("gfx942", "triton") + tuned_row("gfx950", "a8w8_blockscale_1x128x128"),
        [gemm("fp8_fnuz", inputs=BLOCKS, arch="gfx942"), gemm("fp8", inputs=BLOCKS, arch="gfx950")],
    ),
    ("my_bf16_gemm.csv", "M,N,K\n8,48,256\n", [gemm()]),
]


@pytest.mark.parametrize(("name", "text", "expected"), AITER)
def test_aiters_batches_types_scales_biases_and_archs_are_read(listed, name, text, expected):
    assert listed(text, name=name) == expected


def test_options_replace_only_what_a_file_leaves_open(listed):
    name, text = "a8w8_blockscale_tuned_gemm.csv", TUNED + tuned_row("gfx950", "triton")
    on_gfx942 = gemm("fp8_fnuz", inputs=BLOCKS, arch="gfx942")
    assert listed(text, "--arch", "gfx942", name=name) == [on_gfx942]
    assert listed(text, "--set", "dtype=bf16", name=name) == [gemm("bf16", arch="gfx950")]
    options = "--set", "out_dtype=fp32", "--set", "batch=3", "--set", "layout=RRR"
    assert listed("B,M,N,K,outdtype\n1,8,48,256,half\n", *options) == [gemm(layout="RRR")]


def test_shuffled_weights_and_a_type_that_a_name_implies_are_told_of(listed):
    listed("M,N,K\n8,48,256\n", name="bf16_untuned_gemm.csv")
    assert "by its name, it has rows of bf16" in listed.last.stderr
    assert listed("M,N,K,bpreshuffle\n8,48,256,True\n") == [gemm()]
    assert "shuffled" in listed.last.stderr


def bench(**changes):
    """As a program logs `x[8, 256] @ w[48, 256].T`."""
    options = {"lda": 256, "ldb": 256, "ldc": 48, "ldd": 48, "stride_a": 0, "stride_d": 0}
    options |= {"alpha": "1.000000", "beta": "0.000000", "transA": "T", "transB": "N"}
    options |= {f"{x}_type": "bf16_r" for x in "abcd"} | {"bias_type": "f32_r"}
    options |= {"compute_type": "f32_r", "solution_index": -7, **changes}
    words = " ".join(f"--{name} {value}" for name, value in options.items())
    return f"hipblaslt-bench --api_method c -m 48 -n 8 -k 256 {words}\n"


FLOAT8 = {"a_type": "f8_fnuz_r", "b_type": "bf8_fnuz_r"}
HEADER = "transA,transB,grouped_gemm,batch_count,m,n,k,lda,stride_a,a_type,b_type,d_type,us"
RESULT = "T,N,0,3,48,8,256,256,12288,bf16_r,bf16_r,f32_r,7.5"
BATCHED = gemm("bf16", out_dtype="fp32", batch=3)
ENTRY = "function: matmul, M: 48, N: 8, K: 256, transA: T, transB: N, a_type: i8_r, b_type: i8_r"

BLAS = [
    (f"loading\n[rank 0] {bench()}{bench()}done\n", [gemm("bf16")]),
    (bench(bias_vector="", activation_type="gelu"), [
        gemm("bf16", inputs="bias:fp32", activation="gelu_tanh"),
    ]),
    (bench(beta=1, c_type="f32_r"), [gemm("bf16", inputs="residual:fp32")]),
    (bench(alpha=0.5), [gemm("bf16", inputs="output_scale:number")]),
    (bench(alpha=0.5, beta=1), [gemm("bf16", inputs="scale_a:number,residual:bf16")]),
    (bench(**FLOAT8, scaleA=2, scaleB=1), [
        gemm("bf8_fnuz", dtype_b="fp8_fnuz", inputs="scale_a:fp32,scale_b:fp32_column"),
    ]),
    (bench(a_type="f4_r", b_type="f4_r", scaleA=3, scaleB=3, lda=320), [
        gemm("fp4", inputs=MX, ldb=160),
    ]),
    (bench(batch_count=4), [gemm("bf16", batch=4)]),
    (bench(batch_count=4, stride_d=384), [gemm("bf16", batch=4, batch_stride_b=0)]),
    (
        "# hipblaslt-bench -m 1\n./hipblaslt-bench --sizem 48 -n 8 \\\n  -k 256 -v 2>&1 | tee a\n",
        [gemm(layout="RRR")],
    ),
    (
        f"- {{ {ENTRY}, : , d_type: i32_r, compute_type: c_i32_r, bias_vector: false }}\n",
        [gemm("int8")],
    ),
    ("- " + ENTRY.replace(", ", "\n  ") + "\n\n  d_type: i32_r  # exact\n", [gemm("int8")]),
    (f"{HEADER}\n{RESULT}\n".replace(",", ";"), [BATCHED]),
    (
        "hipBLASLt version: 1\nDevice ID 0 : A card gfx942:sramecc+:xnack-\n"
        f"[0]:{HEADER}\n    {RESULT}\n    --Solution index: 5\nWinner: \n"
        f"[1]:{HEADER}\n    {RESULT.replace('bf16', 'f8')}\n",
        [attrs.evolve(BATCHED, dtype=dtype, arch="gfx942") for dtype in ("bf16", "fp8_fnuz")],
    ),
    (
        f"Git Version: 1\n    {HEADER},gcnArchName\n    {RESULT},gfx950:xnack-\n",
        [attrs.evolve(BATCHED, arch="gfx950")],
    ),
    (f"{bench()}{HEADER}\n{RESULT}\n", [gemm("bf16"), BATCHED]),
    (f"{bench()}hipblaslt-bench -m 48 -n 8 -k 256 --transA T", [gemm("bf16"), gemm()]),
    (
        "Validator,PT_VERSION,2.9.0\nValidator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n"
        "GemmTunableOp_Half_TN,tn_48_8_256,Default,inf\n"
        "GemmAndBiasTunableOp_BFloat16_NN,nn_48_8_256_ld_64_256_48,Gemm_Rocblas_1,0.01\n",
        [
            gemm(arch="gfx942"),
            gemm("bf16", layout="RRR", ldb=64, inputs="bias:bf16", arch="gfx942"),
        ],
    ),
    (
        "GemmStridedBatchedTunableOp_Half_NT,nt_48_8_256_B_5_ld_48_8_48\n"
        "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,"
        "tn_48_8_256_ld_256_256_48_rw_1_bias_Half\n"
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,"
        "tn_48_8_256_ld_256_256_48_rw_0_bias_None\n"
        f"GemmTunableOp_Half_TN,tn_48_8_256_ld_256_256_48,- {{ {ENTRY}, beta: 1.000000 }}\n",
        [
            gemm(layout="CRR", batch=5),
            gemm("bf8", dtype_b="fp8", out_dtype="fp16", inputs=f"bias:fp16,{PER_ROW}"),
            gemm("fp8", inputs="scale_a:fp32,scale_b:fp32"),
            gemm(inputs="residual:fp16"),
        ],
    ),
]  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), BLAS, ids=map(str, range(len(BLAS))))
def test_a_blas_call_is_read_as_the_row_major_call_that_made_it(listed, text, expected):
    assert listed(text) == expected
    assert "skipped" not in listed.last.stderr


@pytest.mark.parametrize(
    "text",
    [
        f"M,N,K,source\n8,48,256,{bench()}",
        f"From {bench()}M,N,K\n8,48,256\n",
        json.dumps({"M": 8, "N": 48, "K": 256, "source": bench()}),
    ],
    ids=["note", "title", "json"],
)
def test_a_quoted_command_does_not_displace_a_files_own_shapes(listed, text):
    assert listed(text) == [gemm()]
    assert listed.last.exit_code == 0 and "what it quotes of hipBLASLt" in listed.last.stderr


@pytest.mark.parametrize(("trans_a", "trans_b"), [(a, b) for a in "NT" for b in "NT"])
@pytest.mark.parametrize(("m", "n", "k", "padding"), [(5, 3, 7, 2), (5, 1, 7, 0), (1, 3, 7, 0)])
def test_a_request_writes_the_bytes_that_blas_would(listed, trans_a, trans_b, m, n, k, padding):
    def stored(rows, columns):
        """Column-major, with numbers that differ."""
        return np.random.default_rng(rows).integers(-9, 9, (columns, rows + padding)).T[:rows]

    a = stored(m, k) if trans_a == "N" else stored(k, m)
    b = stored(k, n) if trans_b == "N" else stored(n, k)
    d = stored(m, n)
    expected = (a if trans_a == "N" else a.T) @ (b if trans_b == "N" else b.T)
    leads = " ".join(f"--ld{x} {len(y) + padding}" for x, y in zip("abd", (a, b, d), strict=True))
    sizes = f"-m {m} -n {n} -k {k} --transA {trans_a} --transB {trans_b}"
    (request,) = listed(f"hipblaslt-bench {sizes} {leads}\n")

    def viewed(operand, memory):
        shape, strides = request.geometry(operand)
        view = np.lib.stride_tricks.as_strided(memory, shape, [8 * x for x in strides])[0]
        return view if request.layout["abc".index(operand)] == "R" else view.T

    viewed("c", d)[...] = viewed("a", b) @ viewed("b", a)
    assert (d == expected).all()


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (bench(a_type="f32_r", b_type="f32_r"), "no operands of fp32"),
        (bench(a_type="f8_fnuz_r"), "only 8-bit floats can be mixed"),
        (bench(beta=2), "C is scaled"),
        (bench(beta=1, activation_type="relu"), "before the activation"),
        (bench(activation_type="clamp"), "no activation 'clamp'"),
        (bench(gradient=""), "gradient is set"),
        (bench(use_e=""), "no second result"),
        (bench(**FLOAT8, scaleA=5), "mode 5"),
        (bench(grouped_gemm="", sizem=64), "group of products"),
        (bench(sizem=64), "two values for m"),
        (bench(lda="x"), "lda is 'x'"),
        ("hipblaslt-bench -m 1 -n 2 -k 3 $TYPES\n", "variable"),
        ("hipblaslt-bench --api_method c -m 48 -n 8 -k 25", "cut short"),
        (f"- {{ {ENTRY}\n", "cut short"),
        ("GemmTunableOp_float_TN,tn_48_8_256\n", "no operands of fp32"),
        ("GemmTunableOp_Half_TN,tn_48_8_256_ld_2\n", "cut short"),
        ("rocblas-bench -f gemm_ex -m 1 -n 2 -k 3\n", "only hipblaslt-bench's"),
        (",tn_48_8_256,Default,0.5\n", "no operator"),
        ("OtherTunableOp_Half_TN,tn_1_2_3\n", "no GEMM"),
    ],
)
def test_a_row_that_no_request_states_is_skipped_with_its_line_and_reason(listed, row, reason):
    assert listed(bench() + row) == [gemm("bf16")]
    assert "line 2 is skipped" in listed.last.stderr and reason in listed.last.stderr
    assert listed.last.exit_code == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m,n,k,transA,transB\n1,2,3,T,N\n", "line 2: its sizes may be BLAS's"),
        ("m,n,k,trans_a\n1,2,3,true\n", "line 2: its sizes may be BLAS's"),
        ("B,M,N,K,batch\n2,8,48,256,3\n", "state batch too"),
        ("M,N,K,batch_count\n8,48,256,3\n", "did you mean 'batch'"),
        ("M,N,K,bias\n8,48,256,maybe\n", "line 2: bias is 'maybe'"),
        ("gfx,M,N,K\ngfx90a,8,48,256\n", "line 2 is skipped: unknown arch 'gfx90a'"),
        (TUNED + tuned_row("gfx950", "opus_bmm_a8w8_mxscale"), "these are for 128"),
    ],
)
def test_a_file_that_gives_no_sure_shape_is_refused(listed, text, cause):
    assert listed(text) == []
    assert listed.last.exit_code == 1 and cause in listed.last.stderr


@pytest.mark.slow
def test_a_table_from_tunable_ops_file_serves_the_call_and_a_skipped_row_fails(
    tmp_path, monkeypatch, emulation
):
    rows = "GemmAndBiasTunableOp_BFloat16_TN,tn_5_3_7_ld_7_7_5\nGemmTunableOp_float_TN,tn_5_3_7\n"
    (shapes := tmp_path / "untuned.csv").write_text(rows)
    table = tmp_path / "table.json"
    result = command("tune", shapes, "--arch", "gfx942", "--counted", "-j1", "--json", "-o", table)
    assert result.exit_code == 1
    assert [row["line"] for row in json.loads(result.stdout)["skipped"]] == [2]

    monkeypatch.setenv("ROCKE_RECORD_SHAPES", str(log := tmp_path / "log"))
    x, w, bias = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((3, 7), (5, 7), 5))
    matmul(x, w.T, bias=bias, arch="gfx942")
    (entry,) = json.loads(table.read_text())["entries"]
    assert json.loads(log.read_text()) == {"family": "gemm", "arch": "gfx942", **entry["request"]}


@pytest.mark.parametrize("name", ["gemm", "grouped_gemm", "attention", "attention_backward"])
def test_files_and_commands_default_to_fp16_and_a_listed_shape_names_it(listed, name):
    family = rocke.families()[name]
    asked = json.loads(command("explain", name, "--json").stdout)["request"]
    sizes = {
        x.name: asked[x.name] for x in attrs.fields(family.request) if x.default is attrs.NOTHING
    }
    assert listed(json.dumps({"family": name, **sizes})) == [family.conformance.example]
    assert asked["dtype"] == json.loads(listed.last.stdout)["dtype"] == "fp16"
