"""rocke-torch beside other plugins: the norm example, which has no torch code, and a table."""

import importlib
import subprocess
import sys

import pytest

import rocke
from manual import ROOT
from rocke.testing import use_plugins

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


def test_the_norm_example_is_an_op_that_compiles_for_any_size(monkeypatch):
    def norm(x, weight):
        return rocke_torch.run("norm", x, weight, eps=1e-5, emulate="gfx950")

    monkeypatch.syspath_prepend(ROOT / "examples/plugins/rocke-family-norm/src")
    compiled = torch.compile(norm, backend="aot_eager", fullgraph=True, dynamic=True)
    is_installed = "norm" in rocke.families()
    with use_plugins(
        {} if is_installed else {"norm": importlib.import_module("rocke_family_norm")}
    ):
        norm(*(inputs := (torch.randn(3, 40), torch.randn(40))))
        torch.library.opcheck(torch.ops.rocke.norm, inputs, {"emulate": "gfx950"})
        with torch._dynamo.config.patch(error_on_recompile=True):
            for shape in (2, 3, 40), (50, 4, 24):
                x, weight = torch.randn(shape), torch.randn(shape[-1])
                expected = torch.nn.functional.rms_norm(x, shape[-1:], weight, 1e-5)
                torch.testing.assert_close(compiled(x, weight), expected)


def test_a_table_that_is_named_after_the_import_is_still_read():
    code = "import os, rocke, rocke_torch; os.environ['ROCKE_TUNING'] = 'no'; rocke.families()"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "cannot read the tuning table no:" in result.stderr
