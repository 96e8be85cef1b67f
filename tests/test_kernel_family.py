"""A kernel's `family`: dispatched, bundled, tuned, and called from torch and the commands."""

from __future__ import annotations

import contextlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import rocke_emulator
from rocke import _registry
from rocke._cli.main import main
from rocke._runtime._devices import device_for
from rocke.dsl import InOut, grid, i32
from rocke.testing import cases, run_case, use_plugins

ARCH = "gfx950"
TOTALS = '''
import numpy as np
import rocke
from rocke.dsl import In, Out, f32, grid, reduce_grid
from rocke.family import hooks

TRACES = []


@rocke.kernel(tune={"BLOCK": [128, 64]})
def totals(x: In["n", f32], total: Out["", f32], squares: Out["", f32], factor=1.0, *, BLOCK):
    """The sum takes a workspace, and the sum of squares an output that is cleared."""
    TRACES.append(BLOCK)
    part = x[n := grid(n=BLOCK)] * factor
    squares.at[()].atomic_add((part * part).sum())
    everything, is_last = reduce_grid(part.sum(), n)
    if is_last:
        total[()] = everything


operator = totals.family(lambda x, factor: (x.sum() * factor, (x * x).sum() * factor**2))
rocke_families, rocke_candidates = hooks(operator)
'''
RAMP = np.arange(300, dtype=np.float32)
SUMS = 299 * 150, 299 * 50 * 599


@pytest.fixture
def totals(own_families, tmp_path):
    (tmp_path / "sums.py").write_text(TOTALS)
    return runpy.run_path(str(tmp_path / "sums.py"))


def test_a_family_is_dispatched_explained_run_and_warmed(totals, arch):
    assert not totals["TRACES"], "making a family traces nothing"
    request = totals["operator"].signature(n=300, arch=arch)
    choice = rocke.dispatch(request)
    assert "its first constants" in choice.explanation and choice.spec.BLOCK == 128
    old = {name: np.array(9, np.float32) for name in ("total", "squares")}
    assert rocke.run("totals", RAMP, arch=arch, workspace=np.full(512, -1, np.int8), **old) == SUMS
    assert totals["operator"](RAMP, factor=-1, arch=arch) == (-SUMS[0], SUMS[1])
    assert run_case(cases("totals", arch)[-1]).failure is None
    assert rocke.warm_up([request], jobs=1)


def counter(step=1):
    @rocke.kernel
    def count(x: InOut["n", i32]):
        x[grid(n=64)] += step

    return count


def test_a_family_may_be_defined_again_but_may_not_take_an_installed_name(own_families):
    for step in 1, 2:
        counter(step).family(lambda x: x)
        assert rocke.run("count", np.zeros(4, np.int32)).tolist() == [step] * 4
    assert not _registry.registry().problems
    with pytest.raises(rocke.PluginError, match="an installed family is called 'gemm'"):
        counter().family(lambda x: x, name="gemm")


def test_a_familys_bundle_is_served_from_c(totals, tmp_path, monkeypatch):
    native = pytest.importorskip("rocke_engine._engine").native
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    rocke.build_bundle(tmp_path / "bundle", [totals["operator"].signature(n=300, arch=ARCH)])
    selection = native().Bundle(str(tmp_path / "bundle"), ARCH, 0).select("totals", {"n": 300})
    arrays = {"x": RAMP.copy(), "total": np.ones(4, np.float32), "squares": np.ones(4, np.float32)}
    arrays["workspace"] = np.full(512, -1, np.int8)
    with device_for(rocke.get_target(ARCH)) as (device, _), contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(device.register(x.ctypes.data, x.nbytes, writable=True))
            for name, x in arrays.items()
        }
        workspace = addresses.pop("workspace")
        selection.launch(addresses, workspace, 512)
    assert (arrays["total"][0], arrays["squares"][0]) == SUMS


@pytest.mark.slow
def test_a_family_is_tuned_and_its_table_is_followed(totals, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes.csv").write_text("n,family\n5000,totals\n")
    result = CliRunner().invoke(
        main, f"tune shapes.csv -j 1 --arch {ARCH} --counted --json".split()
    )
    assert result.exit_code == 0, result.output
    table = json.loads(Path("rocke-tuning.json").read_text())
    (entry,) = table["entries"]
    entry["spec"]["BLOCK"] = 64  # whichever won, this is not the default
    Path("rocke-tuning.json").write_text(json.dumps(table))
    monkeypatch.setenv("ROCKE_TUNING", "rocke-tuning.json")
    with use_plugins({}):
        assert rocke.dispatch(totals["operator"].signature(n=5000, arch=ARCH)).spec.BLOCK == 64


@pytest.mark.slow
def test_a_family_is_a_torch_op(totals):
    torch, rocke_torch = pytest.importorskip("torch"), pytest.importorskip("rocke_torch")
    assert rocke_torch.run("totals", torch.from_numpy(RAMP), emulate=ARCH) == SUMS


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_compile_breaks_its_graph_once_at_a_kernel():
    torch, graphs, kernel = pytest.importorskip("torch"), [], counter(3)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def compiled(x):
        return torch.from_numpy(kernel((x * 2).numpy(), arch=ARCH)) + 1

    with rocke.emulate():
        assert compiled(torch.ones(4, dtype=torch.int32)).tolist() == [6] * 4
    assert len(graphs) == 2
    whole = torch.compile(lambda x: kernel(x.numpy()), backend=backend, fullgraph=True)
    with pytest.raises(RuntimeError, match="make it a family"):
        whole(torch.ones(4, dtype=torch.int32))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["variable", "plugin"])
def test_the_commands_know_a_family_from_a_file_or_a_plugin(way, tmp_path):
    (tmp_path / "sums.py").write_text(TOTALS)
    variables = {"ROCKE_KERNELS": str(tmp_path / "sums.py")}
    if way == "plugin":
        (info := tmp_path / "sums-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: sums\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[rocke]\nsums = sums\n")
        variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    script = "from rocke._cli.main import main; main()"
    command = [sys.executable, "-c", script, "check", "totals", "--arch", ARCH]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
