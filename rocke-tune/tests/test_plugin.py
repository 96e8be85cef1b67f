"""What needs no family and no cluster. Sweeps and jobs are tested in the repository's `tests`."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import rocke_tune
from rocke._cli.main import main
from rocke.testing import use_plugins
from rocke_tune import _plugin
from rocke_tune._slurm import sbatch_options


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", ["tune", "bench"])
def test_the_commands_are_listed_and_ask_for_a_family(name):
    with use_plugins({"rocke-tune": _plugin}, installed=False):
        assert f"\n  {name} " in command("--help").stdout
        assert "No kernel family is installed" in command(name, "anything").stderr


def test_dispatching_imports_only_the_hooks():
    code = "import rocke, sys; rocke.families(); print(*(m for m in sys.modules if 'e_tune' in m))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert sorted(loaded.split()) == ["rocke_tune", "rocke_tune._plugin"]


def test_only_public_names_of_the_core_are_imported():
    for path in Path(rocke_tune.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "rocke":
                assert "._" not in node.module
                public = importlib.import_module(node.module).__all__
                assert {each.name for each in node.names} <= set(public)


def test_a_job_asks_for_one_gpu_unless_it_is_told_otherwise():
    assert sbatch_options([])["gres"] == "gpu:1"
    assert "gres" not in sbatch_options(["gres="])
    options = sbatch_options(["--gpus_per_node=h100:1", "exclusive", "time=2:00:00"])
    assert "gres" not in options
    assert (options["gpus-per-node"], options["exclusive"]) == ("h100:1", True)
    assert options["time"] == "2:00:00"


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("comment=a\ntouch owned", "one line"),
        ("a\ntouch owned=b", "is not NAME=VALUE"),
        ("-p", "long name"),
        ("wrap=touch owned", "leave it out"),
        ("array=1-9", "leave it out"),
    ],
)
def test_an_option_that_would_change_the_script_is_refused(option, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("selftest", "--sbatch", option)
    assert result.exit_code == 1 and cause in result.stderr
    assert not list(tmp_path.iterdir())
