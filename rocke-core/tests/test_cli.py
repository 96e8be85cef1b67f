"""The command line, on the toy plugins and on none."""

import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from rocke import LaunchError
from rocke._cli.main import main
from rocke.ir import parse
from rocke.plugin import Command, Lowering, Runner
from rocke.testing import use_plugins


def rocke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_with_no_family_the_commands_say_how_to_add_one():
    with use_plugins({}, installed=False):
        for arguments, status in (["plugins"], 0), (["doctor"], 0), (["run", "gemm"], 1):
            result = rocke(*arguments)
            assert result.exit_code == status
            assert "No kernel family is installed. Add one with pip" in result.output


def test_a_plugin_adds_a_command_and_a_broken_one_harms_no_other(hooks, caplog):
    hello = click.Command("hello", callback=lambda: click.echo("hi"))
    commands = {"hello": lambda: hello, "plugins": lambda: hello, "broken": lambda: 1 / 0}
    extra = hooks(commands=[Command(name=name, load=load) for name, load in commands.items()])
    with use_plugins({"extra": extra}, installed=False):
        assert rocke("hello").stdout == "hi\n"
        assert "\n  hello" in rocke("--help").stdout
        assert "extra's command broken does not load: division" in rocke("broken", "-x", 1).stderr
        assert rocke("plugins").stdout.startswith("extra 0")
        assert "extra's command plugins is not in use" in caplog.text
        assert "Plugins add commands" in rocke("tune").stderr


def test_selftest_goes_to_the_runner_whose_option_is_given(toy, hooks):
    def run(tasks, host):
        raise LaunchError(f"{host} was asked for {len(tasks)} task")

    runner = Runner(name="far", options=lambda: [click.Option(["--host"])], run=run)
    with use_plugins({**toy.plugins, "extra": hooks(runners=[runner])}, installed=False):
        assert "node7 was asked for 1 task" in rocke("selftest", "--host", "node7").stderr
        assert "unknown arch" in rocke("selftest", "--arch", "absent").stderr


def test_importing_loads_no_plugin():
    code = "import rocke, sys; print([m for m in sys.modules if m.startswith('rocke_')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_plugins_lists_each_distribution(toy):
    listed = json.loads(rocke("plugins", "--json").output)["plugins"]
    assert listed[1]["distribution"] == "toy-family"
    assert listed[1]["declares"]["candidates"] == ["fill.narrow", "fill.wide"]


def test_a_familys_options_come_from_its_request(toy):
    report = json.loads(rocke("explain", "fill", "--n", 4096, "--fast", "--json").output)
    assert report["request"] == {"n": 4096, "fast": True, "arch": None}
    assert [verdict["candidate"] for verdict in report["verdicts"]] == ["wide", "narrow"]


@pytest.mark.parametrize("spec", ["threads=96", " threads = 96 ,", '{"threads": 96}'])
def test_a_spec_is_pairs_or_json(toy, spec):
    assert "toy/fill96" in rocke("explain", "fill", "--spec", spec).output


def test_compile_emits_each_form(toy, hooks, tmp_path):
    assert "vector_registers  7" in rocke("compile", "fill").output
    assert parse(rocke("compile", "fill", "--emit", "ir").output).name == "fill32"
    assert rocke("compile", "fill", "--emit", "asm").output == "listing\n"
    llvm = rocke("compile", "fill", "--emit", "llvm").output
    rocke("compile", "fill", "--emit", "binary", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_text() == llvm.upper()
    extra = hooks(lowerings=[Lowering(name="title", lower=lambda kernel, _: kernel.name)])
    with use_plugins({**toy.plugins, "extra": extra}, installed=False):
        assert rocke("compile", "fill", "--emit", "title").output == "fill32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain fil", "did you mean 'fill'"),
        ("explain fill --n x", "not a valid integer"),
        ("explain fill --arch x", "choose from toy"),
        ("explain fill --spec threads", "is not FIELD=VALUE"),
        ("explain fill --spec {", "bad JSON"),
        ("compile fill --emit binary", "add -o PATH"),
        ("compile fill --emit lvm", "did you mean 'llvm'"),
        ("compile fill --emit ir --kernel 1", "the last kernel is 0"),
        ("compile fill -o no/such/folder/out", "cannot write"),
        ("check absent.py", "there is no script"),
    ],
)
def test_bad_input_is_one_clear_error(toy, arguments, message):
    result = rocke(*arguments.split())
    assert result.exit_code != 0
    assert message in result.output


def test_a_failed_compile_leaves_the_output_file_alone(toy, tmp_path):
    (out := tmp_path / "out").write_text("old")
    assert rocke("compile", "fill", "--spec", "threads=999", "-o", out).exit_code == 1
    assert out.read_text() == "old"
