"""Bundles from files of shapes and from ranges, and the line that a miss asks to have added."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke_engine._engine import native
from rocke_family_attention import scaled_dot_product_attention
from rocke_family_gemm import GemmRequest, matmul

ODD = GemmRequest(33, 33, 33, arch="gfx942")
SIZES = {"batch": 1, "nhead_q": 2, "nhead_k": 2, "seqlen_q": 3, "seqlen_k": 8, "hdim_q": 32}


def bundle_of(tmp_path, text, *options):
    (shapes := tmp_path / "shapes.jsonl").write_text(text)
    arguments = ["bundle", str(shapes), "-o", tmp_path / "bundle", "--no-binaries", *options]
    return CliRunner().invoke(main, arguments)


def attend(shift=0):
    q = np.zeros((1, 2, 3, 32), np.float16)
    kv = np.ones(8 * 64 + shift, np.float16)[shift:].reshape(1, 2, 8, 32)
    return scaled_dot_product_attention(q, kv, kv, np.ones((3, 8), bool), arch="gfx942")


def test_what_was_recorded_is_bundled_exactly_with_where_its_arrays_lay(
    tmp_path, monkeypatch, caplog
):
    def calls():
        assert (attend(shift=1) == 1).all()
        a = np.ones((7, 72), np.float16)
        assert (matmul(a[:, :65], a[:5, :65].T, arch="gfx942") == 65).all()

    monkeypatch.setenv("ROCKE_RECORD_SHAPES", str(shapes := tmp_path / "shapes.jsonl"))
    calls()
    monkeypatch.delenv("ROCKE_RECORD_SHAPES")
    attention, product = map(json.loads, shapes.read_text().splitlines())
    hidden = {name: x for name, x in attention.items() if "_stride_" in name or "align" in name}
    assert hidden == {"alignment": 2, "mask_alignment": 16}
    assert product["lda"] == 72
    with rocke.serve(rocke.build_bundle(tmp_path / "bundle", shapes), compile=False):
        calls()
    assert "no bundle has" not in caplog.text


def test_the_last_line_of_pythons_miss_mends_it(tmp_path):
    old = rocke.build_bundle(tmp_path / "old", [ODD])
    with rocke.serve(old, compile=False), pytest.raises(rocke.CompileError) as miss:
        attend()
    line = str(miss.value).splitlines()[-1]
    assert json.loads(line).items() >= {"family": "attention", "arch": "gfx942", **SIZES}.items()
    (shapes := tmp_path / "shapes.jsonl").write_text(line)
    with rocke.serve(rocke.build_bundle(tmp_path / "new", [shapes]), compile=False):
        assert (attend() == 1).all()


def test_a_kernel_that_stands_in_is_reported_once(tmp_path, caplog):
    with rocke.serve(rocke.build_bundle(tmp_path, [ODD]), compile=False):
        for rows in (8, 9):
            rocke.dispatch(GemmRequest(rows, 64, 64, arch="gfx942")).compile()
        rocke.dispatch(GemmRequest(8, 8, 8, arch="gfx942"), compute_units=38).compile()
    (message,) = caplog.messages
    assert "a similar kernel stands in" in message
    assert json.loads(message.splitlines()[-1])["M"] == 8


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemm", {"M": 8, "N": 64, "K": 64, "dtype": "bf16", "inputs": "bias", "align_bias": 4}),
        (
            "attention",
            {
                **SIZES,
                "scale": 1e-5,
                "causal": "",
                "q_stride_q": 36,
                "q_stride_h": 108,
                "splits": 3,
            },
        ),
        ("gemm", {"M": 8, "N": 64, "K": 64}),
    ],
)
def test_the_line_of_cs_miss_mends_it(tmp_path, family, fields):
    rocke.build_bundle(folder := tmp_path / "bundle", [ODD], binaries=False)
    try:
        line = native().Bundle(str(folder), "gfx942", 0).select(family, fields).missing()
    except RuntimeError as error:
        line = error.args[1].splitlines()[-1]
    assert json.loads(line) == {"family": family, "arch": "gfx942", **fields}
    assert "1 programs for gfx942" in (result := bundle_of(tmp_path, line)).output, result.output
    assert "passed over" not in result.output
    selection = native().Bundle(str(folder), "gfx942", 0).select(family, fields)
    assert (selection.describe()["is_exact"], selection.missing()) == (True, "")


@pytest.mark.slow
def test_a_bundle_for_a_range_has_the_kernels_of_each_size_in_c(tmp_path):
    result = bundle_of(tmp_path, '{"N": 4096, "K": 4096}', "--arch=gfx950", "--set=M=1..8192")
    assert not result.exit_code, result.output
    in_c = native().Bundle(str(tmp_path / "bundle"), "gfx950", 0)
    for rows in (*range(1, 200), *range(200, 8193, 37)):
        chosen = in_c.select("gemm", {"M": rows, "N": 4096, "K": 4096}).describe()
        request = GemmRequest(rows, 4096, 4096, arch="gfx950")
        assert (chosen["kernel_id"], chosen["is_exact"]) == (
            rocke.dispatch(request).kernel_id,
            True,
        )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=M=9..1", "M=9..1 is empty"),
        ("--set=M=1..9:0", "is empty"),
        ("--set=M=1...9", "not a valid integer"),
        ("--set=seqlen_k=1..9", "no shape in the files has the field seqlen_k"),
        ("--family=attention,grouped_gemm", "no shapes of attention, grouped_gemm"),
        ("--jobs=0", "not in the range"),
    ],
)
def test_a_bad_option_beside_a_file_is_named(tmp_path, option, message):
    result = bundle_of(tmp_path, '{"M": 1, "N": 8, "K": 8}', option)
    assert result.exit_code
    assert message in result.output
