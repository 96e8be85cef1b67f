"""Dispatch takes the count of compute units from the device, in Python and in C."""

import json
import shutil
import subprocess
import types

import numpy as np
import pytest
from attrs import evolve
from click.testing import CliRunner

import rocke
import rocke_emulator
from rocke._cli.main import main
from rocke._runtime._devices import local_devices
from rocke.plugin import Heuristic, Space, hookimpl
from rocke.testing import use_plugins
from rocke_engine._engine import native
from rocke_family_gemm import GemmRequest, matmul
from test_c_runtime import fields_of, launch, normal

SMALLER_GPU = """
#define _GNU_SOURCE
#include <dlfcn.h>

/* multiProcessorCount lies 388 bytes into hipDeviceProp_tR0600. */
int hipGetDevicePropertiesR0600(int* properties, int device) {
  int (*usual)(int*, int) = dlsym(dlopen(EMULATOR, RTLD_NOW), "hipGetDevicePropertiesR0600");
  const int status = usual(properties, device);
  properties[388 / 4] = 38;
  return status;
}
"""
REQUEST = GemmRequest(16, 2048, 8192, arch="gfx942")


@pytest.fixture
def emulation():
    """In place of the usual block, under which no device is asked."""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The emulator, but each of its devices says that it has 38 multiprocessors."""
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    path, emulator = tmp_path_factory.mktemp("hip") / "smaller.so", rocke_emulator.library_path()
    options = ["-shared", "-fPIC", f'-DEMULATOR="{emulator}"', "-Wl,--no-as-needed", emulator]
    rpath = f"-Wl,-rpath,{str(emulator).rpartition('/')[0]}"
    command = [compiler, *options, rpath, "-o", path, "-xc", "-", "-ldl"]
    subprocess.run(command, input=SMALLER_GPU, text=True, check=True)
    return str(path)


@pytest.fixture
def partition(library, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", library)


def test_dispatch_splits_k_less_on_a_partition(partition):
    with rocke.emulate():
        whole = rocke.dispatch(REQUEST)
    assert whole.target.compute_units == 304
    for request in REQUEST, GemmRequest(16, 2048, 8192):
        choice = rocke.dispatch(request)
        assert choice.target.compute_units == 38
        assert choice.spec.split_k < whole.spec.split_k
    assert rocke.dispatch(REQUEST, compute_units=304).spec == whole.spec
    with pytest.raises(rocke.ArgumentError, match="compute_units is 0; it must be"):
        rocke.dispatch(REQUEST, compute_units=0)


def test_tuning_builds_and_scores_for_a_partition(partition, tmp_path, monkeypatch):
    """A persistent kernel must step through the 320 tiles by the size of its own grid."""
    spec = {"tile_m": 16, "tile_n": 16, "tile_k": 16, "warp_m": 1, "warp_n": 1, "persistent": True}
    gemm = rocke.families()["gemm"]
    space = Space(specs=lambda *_: [("general", spec)], smaller=lambda request: request)
    monkeypatch.setattr("rocke._dispatch._points.family_of", lambda _: evolve(gemm, space=space))
    monkeypatch.setattr("rocke_tune._sweep.family_of", lambda _: evolve(gemm, space=space))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.csv").write_text("M,N,K\n320,256,8\n")
    options = ["shapes.csv", "--arch=gfx942", "--counted", "--json", "-j1"]
    (shape,) = json.loads(CliRunner().invoke(main, ["tune", *options]).stdout)["shapes"]
    (trial,) = (trial for trial in shape["trials"] if trial["spec"]["persistent"])
    assert (trial["workgroups"], shape["wrong"]) == (38, 0)


def test_an_rdna_multiprocessor_is_two_compute_units(partition):
    counts = {device.arch.partition(":")[0]: device.compute_units for device in local_devices()[0]}
    assert [counts[arch] for arch in ("gfx950", "gfx1151", "gfx1201")] == [38, 76, 76]


@pytest.mark.slow
def test_c_chooses_for_the_device_from_a_bundle_that_is_the_same_anywhere(
    library, tmp_path, monkeypatch
):
    def build(name, *options):
        sizes = "M=16", "N=2048", "K=8192", "dtype=fp16", "batch=1"
        options += ("--arch=gfx942", "--family=gemm", *(f"--set={each}" for each in sizes))
        result = CliRunner().invoke(
            main, ["bundle", "-o", tmp_path / name, "--no-binaries", *options]
        )
        assert not result.exit_code, result.output
        return tmp_path / name

    def chosen(folder):
        found = native().Bundle(str(folder), "gfx942", 0).select("gemm", fields_of(REQUEST))
        return found.describe()["kernel_id"], found.describe()["is_exact"]

    whole, part = (rocke.dispatch(REQUEST, compute_units=n).kernel_id for n in (304, 38))
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    usual, both = build("usual"), build("both", "--compute-units=304,38")
    assert chosen(both) == (whole, True)
    monkeypatch.setenv("ROCKE_HIP_LIB", library)
    assert chosen(both) == (part, True)
    assert chosen(usual) == (whole, False)
    manifests = (folder / "manifest.json" for folder in (usual, build("again")))
    assert len({path.read_bytes() for path in manifests}) == 1


def test_a_persistent_kernel_is_right_on_a_partition_wherever_it_was_built(
    partition, tmp_path, monkeypatch
):
    """There are 320 tiles, so each workgroup must step by just the grid's size."""
    a, b = (np.round(normal(rows, 8)) for rows in (16 * 20, 16 * 16))
    spec = {"tile_m": 16, "tile_n": 16, "tile_k": 16, "warp_m": 1, "warp_n": 1, "persistent": True}
    request, expected = GemmRequest(len(a), len(b), 8, arch="gfx942"), np.float64(a) @ b.T
    advice = Heuristic(name="mine", family="gemm", candidate="general", spec=spec, rank=0)
    plugin = types.SimpleNamespace(rocke_heuristics=hookimpl(lambda: [advice]))
    with use_plugins({"mine": plugin}):
        assert rocke.dispatch(request).spec.persistent
        np.testing.assert_array_equal(matmul(a, b.T, arch="gfx942"), expected)
        with rocke.serve(rocke.build_bundle(tmp_path, [request]), compile=False):
            np.testing.assert_array_equal(matmul(a, b.T, arch="gfx942"), expected)
    selection = native().Bundle(str(tmp_path), "gfx942", 0).select("gemm", fields_of(request))
    c = np.zeros(expected.shape, np.float16)
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    with rocke.emulate():
        launch(selection, {"a": a, "b": b, "c": c}, rocke.get_target("gfx942"))
    np.testing.assert_array_equal(c, expected)
