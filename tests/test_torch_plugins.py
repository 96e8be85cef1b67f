"""rocke-torch beside other plugins: the AdamW example, which has no torch code, and a table."""

import importlib
import subprocess
import sys

import pytest

import rocke
from manual import ROOT
from rocke.testing import use_plugins

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


def test_the_adamw_example_is_an_op_that_compiles_for_any_size(monkeypatch):
    def adamw(*tensors):
        rocke_torch.run("adamw", *tensors, lr=0.1, emulate="gfx950")

    def tensors(*shape):
        return torch.randn(shape), torch.randn(shape), torch.zeros(shape), torch.zeros(shape)

    monkeypatch.syspath_prepend(ROOT / "examples/plugins/rocke-family-adamw/src")
    compiled = torch.compile(adamw, backend="aot_eager", fullgraph=True, dynamic=True)
    is_installed = "adamw" in rocke.families()
    with use_plugins(
        {} if is_installed else {"adamw": importlib.import_module("rocke_family_adamw")}
    ):
        adamw(*tensors(3, 40), step := torch.ones(()))
        param, grad, *moments = tensors(3, 40)
        inputs = grad, step, param, *moments
        torch.library.opcheck(torch.ops.rocke.adamw_out, inputs, {"emulate": "gfx950"})
        with torch._dynamo.config.patch(error_on_recompile=True):
            for shape in (2, 3, 40), (50, 4, 24):
                param, grad, *moments = tensors(*shape)
                expected = param.clone()
                expected.grad = grad
                torch.optim.AdamW([expected], lr=0.1).step()
                compiled(param, grad, *moments, step)
                torch.testing.assert_close(param, expected)


def test_a_table_that_is_named_after_the_import_is_still_read():
    code = "import os, rocke, rocke_torch; os.environ['ROCKE_TUNING'] = 'no'; rocke.families()"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "cannot read the tuning table no:" in result.stderr
