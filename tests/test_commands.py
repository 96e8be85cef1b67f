"""The `rocke` command with everything installed, and the compile cache across processes."""

import json
import os
import subprocess
import sys

import attrs
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke._registry import registry
from rocke.plugin import Expected, hookimpl
from rocke.testing import run_case, use_plugins
from rocke_emulator import KernelFault
from rocke_family_gemm import GemmRequest


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_run_compares_with_float64_and_counts(amd):
    options = ["--M", "128", "--N", "128", "--K", "256", "--profile", "--json"]
    report = json.loads(command("run", "gemm", "--arch", amd, *options).stdout)
    assert report["passed"] and report["checked"] and 0 < report["error"] <= 0.25
    assert report["counters"]["global_bytes_written"] == 128 * 128 * 2
    assert report["counters"]["mfma"] * 16 * 16 * report["spec"]["warp_tile_k"] == 128 * 128 * 256


@pytest.fixture
def with_gemm_changed():
    """The installed plugins, but with fields of the GEMM family replaced."""

    def replace(**fields):
        family = attrs.evolve(registry().get("families", "gemm", "family"), **fields)
        kinds = ("targets", "candidates", "compilers", "runtimes", "emulators")
        declared = {kind: registry().all(kind) for kind in kinds} | {"families": [family]}
        hooks = {f"rocke_{k}": hookimpl(lambda self, *, v=v: v) for k, v in declared.items()}
        return use_plugins({"all": type("Plugin", (), hooks)()}, installed=False)

    return replace


@pytest.mark.slow
def test_a_wrong_result_fails_run_and_selftest(with_gemm_changed, tmp_path):
    conformance = registry().get("families", "gemm", "family").conformance

    def off_by_one_percent(request, inputs):
        (right,) = conformance.expect(request, inputs)
        return [Expected(right.values * 1.01, right.tolerance)]

    with with_gemm_changed(conformance=attrs.evolve(conformance, expect=off_by_one_percent)):
        run = command("run", "gemm", "--M", 64)
        options = "--emulate", "--only", "gemm/skinny-m1*", "-o", tmp_path / "report"
        selftest = command("selftest", *options)
    assert run.exit_code == selftest.exit_code == 1
    assert "FAILED: " in run.stdout and "times its tolerance" in run.stdout
    assert json.loads((tmp_path / "report").read_text())["failed"] == 2


def test_a_write_beside_the_result_fails_a_case(with_gemm_changed):
    bind = registry().get("families", "gemm", "family").bind

    def scribbling(planned, arch, a, b, out):
        out.storage.source.base[0] = 1
        return bind(planned, arch, a, b, out)

    with with_gemm_changed(bind=scribbling):
        outcome = run_case(rocke.plugin.Case(name="x", request=GemmRequest(8, 8, 8)))
    assert outcome.failure == "memory in or around out changed, outside the results"


@pytest.mark.slow
def test_selftest_writes_a_report_and_claims_no_speed_for_the_emulator(amd, tmp_path):
    options = "--emulate", "--arch", amd, "--only", "gemm/*", "-o", tmp_path / "report"
    assert command("selftest", *options).exit_code == 0
    report = json.loads((tmp_path / "report").read_text())
    assert (report["arch"], report["emulated"], report["failed"]) == (amd, True, 0)
    assert len(report["cases"]) == len(rocke.testing.cases("gemm", amd)) + 1
    assert report["cases"][-1]["emulated_seconds"] > 0
    assert "tflops" not in report["cases"][-1]


SCRIPT = """
import sys, numpy, rocke
from rocke.ir import global_ptr, i32
from rocke.lang import *
with KernelBuilder("reverse", threads=128) as builder:
    shared = compute("shared_alloc", bytes=512, align=4)
    store(shared + thread_id() * 4, thread_id())
    if "--safe" in sys.argv: barrier()
    mirrored = load(shared + (127 - thread_id()) * 4, i32)
    store(builder.parameter("out", global_ptr) + thread_id() * 4, mirrored)
rocke.compile_kernel(builder.kernel).launch(1, numpy.zeros(128, "i4"))
"""


def test_check_finds_a_race_in_a_script_and_names_both_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path)
    (script := tmp_path / "mine.py").write_text(SCRIPT)
    assert "found nothing" in command("check", script, "--safe").stdout
    result = command("check", script)
    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("workgroup", "mine.py:7", "mine.py:9"))


def test_doctor_names_the_compiler_and_fails_on_a_bad_setting(monkeypatch, tmp_path):
    report = json.loads(command("doctor", "--json").stdout)
    assert "LLVM" in report["targets"]["gfx950"]["compiler"]
    assert report["problems"] == []
    monkeypatch.setenv("ROCKE_COMGR_LIB", str(tmp_path / "absent.so"))
    result = command("doctor")
    assert result.exit_code == 1
    assert "ROCKE_COMGR_LIB names a library that does not load" in result.stdout


@pytest.mark.parametrize("damage", [lambda b: b[:-900], lambda b: b[:64] + bytes(len(b) - 64)])
def test_a_corrupt_code_object_is_a_clear_error(damage):
    plan = rocke.dispatch(GemmRequest(8, 8, 8)).compile()
    kernel = attrs.evolve(plan.kernels[0], binary=damage(plan.kernels[0].binary))
    with pytest.raises((rocke.ArgumentError, KernelFault), match="code object"):
        attrs.evolve(plan, kernels=(kernel,))(*np.ones((2, 8, 8), np.float16))


COMPILE = """
import hashlib, os, pathlib, signal, sys, rocke, rocke_family_gemm
if sys.argv[1:] == ["die"]:
    def write_half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.write_bytes = write_half
if sys.argv[1:] == ["read-only"]:  # permissions alone would not stop root
    import resource
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
plan = rocke.dispatch(rocke_family_gemm.GemmRequest(9, 9, 9, arch="gfx950")).compile()
print(hashlib.sha256(plan.kernels[0].binary).hexdigest())
"""


@pytest.mark.slow
def test_processes_that_share_a_cache_all_get_the_same_binary(tmp_path):
    def compile_at_once(*modes):
        options = {
            "env": {**os.environ, "ROCKE_CACHE_DIR": str(tmp_path)},
            "stdout": subprocess.PIPE,
        }
        children = [subprocess.Popen([sys.executable, "-c", COMPILE, m], **options) for m in modes]
        return [child.communicate()[0] for child in children]

    assert compile_at_once("die") == [b""]
    (digest,) = set(compile_at_once("die", *["live"] * 7)[1:])
    assert len(digest) == 65
    entries = {entry: entry.read_bytes() for entry in tmp_path.glob("*.bin")}
    assert len(entries) == 2  # The spec's lowered kernel, and its binary.
    for entry, whole in entries.items():
        entry.write_bytes(whole[:1000])
    tmp_path.chmod(0o555)
    assert compile_at_once("read-only") == [digest]
    tmp_path.chmod(0o755)
    assert compile_at_once("live") == [digest]
    assert {entry: entry.read_bytes() for entry in entries} == entries


def test_bench_refuses_to_time_the_emulator(monkeypatch):
    monkeypatch.setattr("rocke_tune._benchmark.matching_gpu", lambda target: None)
    assert "no gfx942 GPU here" in command("bench", "gemm", "--arch", "gfx942").stderr
    assert "choose from large, skinny" in command("bench", "gemm", "--set", "huge").stderr
    assert "its own requests" in command("bench", "gemm", "--set", "large", "--M", 1).stderr
