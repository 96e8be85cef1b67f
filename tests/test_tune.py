"""`rocke tune`, mostly on a small family that is not rocKE's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

import manual
import rocke
import stranger
from rocke._cli.main import main
from rocke._dispatch._points import points_for
from rocke._registry import registry
from rocke.plugin import Expected, Resources, Space, hookimpl
from rocke.testing import use_plugins
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest
from rocke_tune import _building, _counting, _sweep, _tune

WIDTHS = Space(
    specs=lambda request, target: [("sized", {"threads": n}) for n in (64, 256, 1024, 2048)],
    smaller=lambda request: attrs.evolve(request, size=min(request.size, 1500)),
)
UNITS = 304  # of a gfx942


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def with_family(**changes):
    class Plugin(stranger.Plugin):
        @hookimpl
        def rocke_families(self):
            return [attrs.evolve(stranger.FAMILY, **changes)]

    return use_plugins({"stranger": Plugin()})


def tune(*options, sizes=None, arch="gfx942"):
    if sizes:
        Path("shapes.csv").write_text("".join(f"{line}\n" for line in ("size", *sizes)))
    line = ["tune", "shapes.csv", "-j", "1", "--arch", arch, *map(str, options)]
    return CliRunner().invoke(main, line + ["--counted"] * (arch != "sm90"), catch_exceptions=False)


def report(*options, **keywords):
    return json.loads(tune("--json", *options, **keywords).stdout)


def entries(here):
    return json.loads((here / "rocke-tuning.json").read_text())["entries"]


def test_a_long_file_is_swept_in_batches_that_share_their_kernels(monkeypatch, here):
    built, build = [], _building._build
    monkeypatch.setattr(_building, "_build", lambda *a, **k: built.append(a[2]) or build(*a, **k))
    monkeypatch.setattr(_sweep, "_BATCH", 1)
    with with_family(space=WIDTHS):
        assert tune(sizes=[10, 20]).exit_code == 0
    assert sorted(built) == [64, 256, 1024]
    assert [entry["request"] for entry in entries(here)] == [{"size": 10}, {"size": 20}]


def test_more_shapes_than_a_table_holds_are_refused_before_any_is_swept(monkeypatch, here):
    monkeypatch.setattr(_tune, "MAX_ENTRIES", 2)
    with with_family():
        assert "has 3 distinct shapes, and a table has room for 2" in tune(sizes=[1, 2, 3]).stderr
        assert len(tune("--list").stdout.splitlines()) == 3
    assert not (here / "rocke-tuning.json").exists()


def test_an_attention_row_needs_no_family():
    Path("shapes.csv").write_text("batch,nhead_q,nhead_k,seqlen_q,seqlen_k,hdim_q\n1,4,2,8,8,64\n")
    assert json.loads(tune("--list").stdout)["family"] == "attention"


def test_each_legal_spec_is_compiled_once_and_idle_units_and_turns_are_counted(monkeypatch):
    built, build = [], _building._build
    monkeypatch.setattr(_building, "_build", lambda *a, **k: built.append(a[2]) or build(*a, **k))
    with with_family(space=WIDTHS):
        found = report(sizes=[64 * UNITS, 64 * UNITS + 2, 1024 * UNITS])
    assert sorted(built) == [64, 256, 1024]
    filling, ragged, _ = (
        {trial["spec"]["threads"]: trial for trial in shape["trials"]} for shape in found["shapes"]
    )
    assert [filling[n]["workgroups"] for n in (64, 256, 1024)] == [UNITS, 76, 19]
    assert filling[64]["work"] < filling[256]["work"] < filling[1024]["work"]
    assert (ragged[64]["turns"], ragged[64]["work"]) == (2, 2 * filling[64]["work"])

    gap = filling[256]["work"] / filling[64]["work"] - 1
    assert [shape["gap"] for shape in found["shapes"]] == [gap, 0, 0]
    assert found["mean_gaps"] == {"counted": pytest.approx(gap / 3)}
    assert "seconds" not in json.dumps(found)


def test_dispatch_follows_the_table_and_the_report_claims_no_time(monkeypatch):
    request = stranger.Request(64 * UNITS, arch="gfx942")
    with with_family(space=WIDTHS):
        text = tune(sizes=[request.size]).stdout
        assert rocke.dispatch(request).spec == 256
    assert "not a time" in text and "mean gap, counted" in text and "microseconds" not in text
    monkeypatch.setenv("ROCKE_TUNING", "rocke-tuning.json")
    with with_family(space=WIDTHS):
        assert rocke.dispatch(request).spec == 64
        assert report("--again")["shapes"][0]["gap"] > 0  # from the untuned choice still


def test_a_family_with_no_space_has_its_legal_candidates():
    with with_family():
        (shape,) = report(sizes=[2000])["shapes"]
    assert [trial["spec"] for trial in shape["trials"]] == [{"threads": 256}]


def test_a_wrong_kernel_is_reported_and_never_chosen(here):
    def skipping(threads, target):
        """The narrowest, which would win, does half of the work."""
        program = stranger.program(threads, target)
        (launch,) = program.launches
        half = attrs.evolve(launch, grid=(launch.grid[0] // 2,))
        return attrs.evolve(program, launches=(half,)) if threads == 64 else program

    with with_family(space=WIDTHS, program=skipping):
        result = tune(sizes=[64 * UNITS])
        assert result.exit_code == 1 and result.stdout.count("WRONG") == 1
        assert [entry["spec"] for entry in entries(here)] == [{"threads": 256}]
        assert tune().exit_code == 1  # resuming does not hide it


def test_a_shape_that_fails_does_not_stop_the_others(here):
    def expect(request, inputs):
        return [Expected(inputs["x"] * (3.0 if request.size == 10 else 2.0), 0)]

    with with_family(conformance=attrs.evolve(stranger.FAMILY.conformance, expect=expect)):
        result = tune(sizes=[10, 2**60, 20])
    assert result.exit_code == 1 and result.stdout.count("FAILED") == 2
    assert "every spec failed" in result.stdout and "too large" in result.stdout
    assert [entry["request"] for entry in entries(here)] == [{"size": 20}]


def test_an_interrupted_sweep_resumes_and_a_changed_space_starts_afresh(here, monkeypatch):
    trials = _counting.Tally.trials

    def until_the_third(self, workshop, request, *rest):
        if request.size == 30:
            raise KeyboardInterrupt
        return trials(self, workshop, request, *rest)

    with with_family():
        with monkeypatch.context() as patch:
            patch.setattr(_counting.Tally, "trials", until_the_third)
            assert tune(sizes=[10, 20, 30, 40]).exit_code == 130
        assert len(entries(here)) == 2
        assert [shape["resumed"] for shape in report()["shapes"]] == [True, True, False, False]
    with with_family(space=WIDTHS):
        assert [shape["resumed"] for shape in report(sizes=[10])["shapes"]] == [False]
    assert [entry["specs"] for entry in entries(here)] == [3, 1, 1, 1]


def test_nothing_of_value_is_overwritten(here):
    with with_family():
        tune(sizes=[10])
        table = here / "rocke-tuning.json"
        table.write_text(timed := table.read_text().replace('"counted"', '"timed"'))
        assert "keeps its timed entry" in tune().stdout
        assert table.read_text() == timed
        assert "not a tuning table" in tune("-o", "shapes.csv").stderr
        assert (here / "shapes.csv").read_text() == "size\n10\n"
        assert "cannot write" in tune("-o", "absent/table").stderr


def test_a_target_that_nothing_runs_is_refused():
    with with_family():
        result = tune("--counted", sizes=[10], arch="sm90")
    assert result.exit_code == 1 and "nothing here times or counts sm90's" in result.stderr


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm90"])
def test_a_space_has_tens_of_specs_and_each_serves_the_smaller_request(target):
    heads = {"nhead_q": 32, "nhead_k": 8, "hdim_q": 128, "seqlen_k": 4096, "arch": target}
    for request in (
        GemmRequest(2048, 2048, 2048, arch=target),
        GemmRequest(1001, 999, 5004, batch=3, lda=6000, arch=target),
        AttentionRequest(batch=4, seqlen_q=4096, **heads),
        AttentionRequest(batch=8, seqlen_q=1, **heads),
    ):
        points, choice = points_for(request, rocke.get_target(target)), rocke.dispatch(request)
        assert 8 <= len(points) <= 150 and points[0].spec == choice.spec
        small = choice._family.space.smaller(request)
        assert rocke.dispatch(small, spec=points[-1].fields).spec == points[-1].spec


def test_bank_conflicts_count_against_a_spec(here):
    tile = {"tile_m": 64, "tile_n": 64, "tile_k": 64}
    specs = [("general", {**tile, "lds_swizzle": swizzled}) for swizzled in (False, True)]
    gemm = attrs.evolve(rocke.families()["gemm"], space=Space(lambda request, target: specs))
    kinds = ("targets", "candidates", "compilers", "runtimes", "emulators", "commands")
    declared = {kind: registry().all(kind) for kind in kinds} | {"families": [gemm]}
    hooks = {f"rocke_{k}": hookimpl(lambda self, *, v=v: v) for k, v in declared.items()}
    (here / "shapes.csv").write_text("M,N,K\n64,64,256\n")
    with use_plugins({"all": type("Plugin", (), hooks)()}, installed=False):
        trials = report()["shapes"][0]["trials"]
    better, worse = (trial for trial in trials if trial["candidate"] == "general")
    assert (better["spec"]["lds_swizzle"], better["bank_conflicts"]) == (True, 0)
    assert worse["bank_conflicts"] > 0 and worse["matrix"] == better["matrix"] > 0


def test_spills_count_against_a_spec(monkeypatch):
    def work(spills):
        resources = Resources(lds_bytes=0, spills=spills)
        monkeypatch.setattr(_building._Origin, "resources", lambda self, binary: resources)
        return report("--again", sizes=[10])["shapes"][0]["work"]

    with with_family():
        assert work(50) == pytest.approx(1.5 * work(0))


@pytest.mark.slow
def test_the_manuals_commands_compile_in_parallel_and_change_dispatch(here):
    """It is the one sweep here of rocKE's own kernels."""
    script = "\n".join(code for _, code in manual.blocks(manual.ROOT / "docs/tuning.md", "bash"))
    script = f'rocke() {{ "$PYTHON" -m rocke "$@"; }}\n{script}'
    variables = {**os.environ, "PYTHON": sys.executable}
    output = subprocess.check_output(["bash", "-ec", script], env=variables, text=True)
    (entry,) = entries(here)
    assert entry["specs"] > 4 and not entry["wrong"]
    assert "rocke-tuning.json#1" in output


def test_a_gpu_times_what_it_has_checked(here):
    if rocke.get_device_arch() != "sm90":
        pytest.skip("needs an sm90 GPU")
    (here / "shapes.csv").write_text("M,N,K\n64,256,1024\n")
    for options in ((), ("--graph",)):
        (shape,) = report("-j", 8, *options, arch="sm90")["shapes"]
        assert (shape["basis"], shape["wrong"], shape["resumed"]) == ("timed", 0, False)
        assert 0 < shape["seconds"] <= shape["untuned"]["seconds"] < 1e-3
