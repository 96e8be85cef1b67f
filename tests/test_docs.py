"""The manual's code runs. tools/check_packages.py follows its longer commands."""

import re
import runpy
import shlex
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

import ops_reference
import rocke
from manual import PAGES, ROOT, blocks
from rocke._cli.main import main
from rocke.ir import parse, verify

TUTORIAL = ROOT / "docs" / "tutorial.md"


def pages_with(language, but=None):
    pages = [page for page in PAGES if blocks(page, language) and page != but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def test_the_example_launches_a_kernel(emulation):
    runpy.run_path(str(ROOT / "examples" / "scale.py"))
    assert emulation.counters["workgroups"]


def run_blocks(page, folder):
    """Each from a file, since a kernel's source must be found."""
    names = {"__name__": "manual"}
    for number, (_, code) in enumerate(blocks(page, "python")):
        if '"cuda"' in code and not rocke.get_device_arch():
            pytest.skip("needs a GPU")
        for optional in re.findall(r"^import (\w*torch)$", code, re.MULTILINE):
            pytest.importorskip(optional)
        (path := folder / f"{page.stem}_{number}.py").write_text(code)
        exec(compile(code, path, "exec"), names)


@pages_with("python", but=TUTORIAL)
def test_a_pages_python_runs_and_its_own_assertions_hold(page, tmp_path, own_families):
    run_blocks(page, tmp_path)


def test_the_tutorial_runs_unchanged_on_every_target(arch, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_ARCH", arch)
    run_blocks(TUTORIAL, tmp_path)


def test_the_commands_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = blocks(ROOT / "docs" / "commands.md", "sh")
    assert found
    for line in (line for _, code in found for line in code.splitlines()):
        assert CliRunner().invoke(main, shlex.split(line)[1:]).exit_code == 0, line


def test_every_other_page_with_commands_is_followed_by_ci():
    pages = {page.stem for page in PAGES if blocks(page, "sh")}
    assert pages == {"README", "commands", "bundles", "engine", "families", "archs"}


@pages_with("c")
def test_the_c_compiles(page):
    for _, code in blocks(page, "c"):
        command = ["c++", "-xc", "-fsyntax-only", "-Wall", "-Werror", f"-I{ROOT}/cpp/include", "-"]
        assert subprocess.run(command, input=code, text=True).returncode == 0


def test_the_ir_and_the_toml_are_valid():
    ((_, ir),) = blocks(ROOT / "docs" / "ir.md", "text")
    assert verify(parse(ir)) == []
    ((_, toml),) = blocks(ROOT / "docs" / "plugins.md", "toml")
    assert tomllib.loads(toml)["project"]["entry-points"]["rocke"]


def test_the_page_of_ops_is_that_of_their_declarations():
    assert ops_reference.PAGE.read_text() == ops_reference.page(), "run tools/ops_reference.py"
    assert all(not row.endswith("|  |") for row in ops_reference.page().splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
