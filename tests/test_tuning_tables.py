"""Dispatch and bundles follow a tuning table, as far as the legality function lets them."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import stranger
from rocke._cli.main import main
from rocke._registry import warn_once
from rocke.plugin import hookimpl, tuning_table
from rocke.testing import use_plugins
from rocke_engine._engine import native
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest, matmul

VERSION_1 = Path(__file__).parent / "tuning-v1.json"
"""Every release must follow it, so it is never made again."""

PRODUCT = GemmRequest(24, 72, 2048, "fp16", arch="gfx942")
DECODE = {"batch": 2, "nhead_q": 4, "nhead_k": 1, "seqlen_q": 1, "seqlen_k": 1024, "hdim_q": 64}


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def following(monkeypatch):
    @contextlib.contextmanager
    def following(*paths, **plugins):
        warn_once.cache_clear()
        with monkeypatch.context() as patch:
            patch.setenv("ROCKE_TUNING", os.pathsep.join(map(str, paths)))
            with use_plugins(plugins):
                yield

    return following


@pytest.fixture
def edited(tmp_path):
    """The stored table's entry for PRODUCT, with some keys replaced or updated."""

    def edited(name="table.json", **changes):
        table = json.loads(VERSION_1.read_text())
        entry = table["entries"][0]
        entry |= {k: entry[k] | v if isinstance(v, dict) else v for k, v in changes.items()}
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({**table, "entries": [entry]}))
        return path

    return edited


def test_the_stored_version_1_is_followed_for_its_shapes_and_no_others(following):
    product, decode = json.loads(VERSION_1.read_text())["entries"]
    others = GemmRequest(25, 72, 2048, arch="gfx942"), GemmRequest(24, 72, 2048, arch="gfx950")
    untuned = [rocke.dispatch(request).spec for request in (PRODUCT, *others)]
    with following(VERSION_1):
        choice = rocke.dispatch(PRODUCT)
        assert choice.spec != untuned[0]
        assert choice.spec.to_dict().items() >= product["spec"].items()
        assert "tuning-v1.json#1" in choice.explanation and "warning" not in choice.explanation
        assert [rocke.dispatch(request).spec for request in others] == untuned[1:]
        spec = rocke.dispatch(AttentionRequest(**DECODE, arch="gfx950")).spec
        assert {name: getattr(spec, name) for name in decode["spec"]} == decode["spec"]


def test_a_call_on_arrays_is_recorded_once_and_runs_the_tuned_kernels(
    following, emulation, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROCKE_RECORD_SHAPES", str(log := tmp_path / "log"))
    a, b = np.ones((24, 2048), np.float16), np.ones((72, 2048), np.float16).T
    with following(VERSION_1):
        assert all((matmul(a, b, arch="gfx942") == 2048).all() for _ in range(2))
        through_arrays = emulation.counters["workgroups"] // 2
        with rocke.emulate() as planned:
            (choice := rocke.dispatch(PRODUCT)).compile()(a, b)
    assert choice.spec.split_k == 8 and through_arrays == planned.counters["workgroups"]
    shape = {"family": "gemm", "arch": "gfx942", "M": 24, "N": 72, "K": 2048, "dtype": "fp16"}
    assert list(map(json.loads, log.read_text().splitlines())) == [shape]


def test_a_log_that_cannot_be_written_does_not_stop_dispatch(following, monkeypatch, caplog):
    monkeypatch.setenv("ROCKE_RECORD_SHAPES", f"{os.devnull}/log")
    with following():
        assert rocke.dispatch(PRODUCT).candidate == "skinny"
    assert "cannot record shapes" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"spec": {"tile_k": 512, "tile_n": 512}}, "table.json#1 is skipped: LDS budget"),
        ({"spec": {"dtype_a": "bf16", "dtype_b": "bf16"}}, "is skipped: dtype is fp16"),
        ({"spec": {"unroll": 2}}, "is skipped: a GEMM spec has no field 'unroll'"),
        ({"facts": {"alpha": 2}}, "reads the field 'alpha'"),
        ({"candidate": "gone"}, "no candidate 'gemm.gone' is installed"),
        ({"family": "conv"}, "no family 'conv' is installed"),
        ({"arch": "gfx1"}, "no arch 'gfx1' is installed"),
        ({"spec": {"tile_m": [1]}}, "damaged at entry 1"),
    ],
)
def test_an_entry_that_cannot_be_followed_is_reported_and_skipped(
    following, edited, changes, cause, caplog
):
    untuned = rocke.dispatch(PRODUCT)
    with following(edited(**changes)):
        choice = rocke.dispatch(PRODUCT)
        assert (choice.candidate, choice.spec) == (untuned.candidate, untuned.spec)
        assert cause in choice.explanation and caplog.text.count(cause) == 1
        assert cause in command("plugins").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ('{"format": "rocke.tuning", "ver', "damaged"),
        ('{"format": "rocke.bench", "version": 1}', "not a tuning table"),
        ('{"format": "rocke.tuning", "version": 2, "entries": []}', "upgrade it"),
        ('{"format": "rocke.tuning", "version": "1", "entries": []}', "damaged: its version"),
    ],
)
def test_a_table_that_does_not_open_leaves_the_others_in_use(following, tmp_path, text, cause):
    if text:
        (tmp_path / "bad").write_text(text)
    with following(tmp_path / "bad", VERSION_1):
        choice = rocke.dispatch(PRODUCT)
    assert choice.spec.split_k == 8 and cause in choice.explanation


def test_the_first_table_wins_unless_its_entry_is_illegal(following, edited):
    two, none = (edited(f"{n}/table.json", spec={"split_k": n}) for n in (2, 0))
    for tables, split in ((two, VERSION_1), 2), ((VERSION_1, two), 8), ((none, two), 2):
        with following(*tables):
            assert rocke.dispatch(PRODUCT).spec.split_k == split


def test_a_plugin_can_ship_a_table(following):
    class Shipped:
        @hookimpl
        def rocke_heuristics(self):
            return tuning_table(VERSION_1)

    with following(shipped=Shipped()):
        assert rocke.dispatch(PRODUCT).spec.split_k == 8


def test_a_bundle_gives_c_the_tuned_choice_only_where_python_would_take_it(following, tmp_path):
    requests = [AttentionRequest(**DECODE, arch="gfx950")]
    requests.append(AttentionRequest(**DECODE, arch="gfx950", placement=(("alignment", 4),)))
    with following(VERSION_1):
        tuned, unaligned = map(rocke.dispatch, requests)
        rocke.build_bundle(tmp_path, requests, binaries=False)
    assert "#2" in tuned.verdicts[0].heuristics[-1] and "#2 is skipped" in unaligned.explanation
    bundle = native().Bundle(str(tmp_path), "gfx950", 0)
    for fields, choice in (DECODE, tuned), ({**DECODE, "alignment": 4}, unaligned):
        in_c = bundle.select("attention", fields).describe()
        assert (in_c["kernel_id"], in_c["is_exact"]) == (choice.kernel_id, True)


def test_the_bundle_command_serves_a_tables_shapes_and_leaves_illegal_entries_out(
    following, tmp_path
):
    def entry(size, threads):
        shape = {"size": size, "factor": 2.0}
        where = {"family": "scale", "arch": "gfx942", "request": shape, "facts": shape}
        return {**where, "candidate": "sized", "spec": {"threads": threads}}

    entries = [entry(300, 512), entry(400, 4096)]
    (table := tmp_path / "t").write_text(
        json.dumps({"format": "rocke.tuning", "version": 1, "entries": entries})
    )
    with following(table, stranger=stranger.Plugin()):
        options = "--family", "scale", "--arch", "gfx942", "--no-binaries"
        assert command("bundle", "-o", tmp_path / "kernels", *options).exit_code == 0
    bundle = native().Bundle(str(tmp_path / "kernels"), "gfx942", 0)
    chosen = (bundle.select("scale", {"size": size}).describe() for size in (300, 302, 400))
    assert [each["kernels"][0][2] for each in chosen] == [512, 64, 64]
