"""Commands on Slurm. Those that submit need ROCKE_TEST_SLURM=1 and the cluster of `.ci/run`."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke_tune._slurm import on_slurm, sbatch_options

real = pytest.mark.skipif(not os.environ.get("ROCKE_TEST_SLURM"), reason="needs CI's slurm lane")

HOSTILE = "a b'c\"d $(touch owned) `touch owned`; #x"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def queue():
    return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """Its name would run commands if a script took it for anything but text."""
    (folder := tmp_path / HOSTILE).mkdir()
    monkeypatch.chdir(folder)
    yield folder
    assert not list(tmp_path.rglob("owned"))


def test_without_submitit_or_slurm_the_error_says_which(monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    assert "no sbatch here" in command("selftest", "--slurm").stderr
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert "pip install submitit" in command("bench", "gemm", "--slurm").stderr


@real
def test_a_job_gets_its_gpu_and_its_options_as_text(here):
    def describe_job():
        yield os.environ["SLURM_JOB_NAME"], os.environ["SLURM_JOB_GPUS"], Path.cwd()

    options = sbatch_options([f"job-name={HOSTILE}"])
    assert list(on_slurm([describe_job], options, print)) == [(HOSTILE, "0", here)]
    assert not list(here.iterdir())


@real
def test_tune_divides_its_shapes_among_jobs_and_resumes_here(here):
    (here / "shapes.csv").write_text("M,N,K\n9,9,9\n9,9,19\n")
    options = ["shapes.csv", "--arch", "gfx942", "--counted", "--json"]
    result = command("tune", *options, "--slurm-jobs", 2, "-j", 2)
    assert result.exit_code == 0 and result.stderr.partition("job ")[2].count(", ") == 1
    entries = json.loads((here / "rocke-tuning.json").read_text())["entries"]
    assert sorted(entry["request"]["K"] for entry in entries) == [9, 19]
    assert [s["resumed"] for s in json.loads(command("tune", *options).stdout)["shapes"]] == [1, 1]
    assert {path.name for path in here.iterdir()} == {"shapes.csv", "rocke-tuning.json"}


@real
def test_selftest_brings_its_report_back(here):
    result = command("selftest", "--slurm", "--only", "gemm/shape-1x1x1", "-o", "report")
    assert result.exit_code == 0 and "Waiting for Slurm" in result.stderr
    report = json.loads((here / "report").read_text())
    assert ([case["name"] for case in report["cases"]], report["failed"]) == (
        ["gemm/shape-1x1x1"],
        0,
    )


@real
def test_bench_is_run_by_the_node_and_its_error_comes_back(here):
    result = command("bench", "gemm", "--arch", "gfx942", "--sbatch", "partition=gpu")
    assert result.exit_code == 1
    assert f"on {os.uname().nodename}: there is no gfx942 GPU here" in result.stderr
    refused = command("bench", "gemm", "--sbatch", "partition=absent")
    assert refused.exit_code == 1 and "Slurm refused the job" in refused.stderr
    assert "nvalid partition" in refused.stderr
    assert not list(here.iterdir())


@real
def test_what_a_killed_job_made_is_kept_and_the_others_finish(here):
    def work(dies):
        yield dies
        if dies:
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    items, tasks = [], [functools.partial(work, dies) for dies in (True, False)]
    with pytest.raises(rocke.LaunchError, match="(?s)ended before its work did.*last words"):
        for item in on_slurm(tasks, sbatch_options([]), print):
            items.append(item)
    assert sorted(items) == [False, True]
    assert list(here.glob("rocke-slurm-*/*.out"))


@real
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_command_cancels_its_job(number, here):
    wait_until(lambda: not queue())
    line = [sys.executable, "-m", "rocke", "selftest", "--sbatch", "partition=closed"]
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as child:
        assert child.stderr.readline().split()[-1:] == queue()
        child.send_signal(number)
        assert child.wait(20) == 1
    wait_until(lambda: not queue())
    assert not list(here.iterdir())
