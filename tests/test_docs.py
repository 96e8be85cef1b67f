"""The examples, and the code in the manual, run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from rocke._cli.main import main
from rocke.ir import parse, verify

ROOT = Path(__file__).parents[1]


def blocks(language, *pages):
    for page in pages:
        found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        assert found, page
        yield from (pytest.param(code, id=f"{page}-{index}") for index, code in enumerate(found))


def test_the_example_launches_a_kernel(emulation):
    runpy.run_path(str(ROOT / "examples" / "scale.py"))
    assert emulation.counters["workgroups"]


@pytest.mark.parametrize(
    "code",
    list(
        blocks(
            "python",
            "README.md",
            "docs/gemm.md",
            "docs/attention.md",
            "docs/kernels.md",
            "docs/bundles.md",
        )
    ),
)
def test_python_in_the_manual_launches_a_kernel(code, emulation):
    exec(code, {"__name__": "manual"})
    assert emulation.counters["workgroups"]


@pytest.mark.parametrize("code", list(blocks("python", "docs/engine.md")))
def test_python_in_the_manual_that_launches_nothing_runs(code):
    exec(code, {"__name__": "manual"})


@pytest.mark.parametrize("code", list(blocks("sh", "docs/commands.md")))
def test_commands_in_the_manual_succeed(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in code.splitlines():
        assert CliRunner().invoke(main, shlex.split(line)[1:]).exit_code == 0, line


@pytest.mark.parametrize("code", list(blocks("text", "docs/ir.md")))
def test_ir_in_the_manual_is_valid(code):
    assert verify(parse(code)) == []
