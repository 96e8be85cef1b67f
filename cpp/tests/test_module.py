"""The Python module, with nothing but the core."""

import shutil
from pathlib import Path

import pytest

import rocke
import rocke_engine
from rocke_engine import _plugin

SOURCES = Path(__file__).parents[1]


def test_the_build_id_is_that_of_the_sources():
    assert rocke_engine.build_id() == rocke_engine.source_id(SOURCES), "install ./cpp again"
    assert rocke_engine.version() == rocke.__version__


def test_the_id_follows_the_content_and_a_change_makes_the_engine_stale(tmp_path, monkeypatch):
    copy = shutil.copytree(SOURCES, tmp_path / "elsewhere")
    monkeypatch.setattr(_plugin, "_sources", lambda: copy)
    (engine,) = _plugin.rocke_engines()
    (copy / "README.md").write_text("not a source")
    assert engine.staleness() is None
    with (copy / "src" / "ir" / "lower.cpp").open("a") as file:
        file.write(" ")
    assert "have changed since it was built" in engine.staleness()


def test_it_lowers_for_a_target_that_it_knows_only_by_its_pack():
    pack = (SOURCES / "tests" / "corpus" / "pack" / "small.json").read_text()
    kernel = (SOURCES / "tests" / "corpus" / "ir" / "small.ir").read_text()
    (engine,) = _plugin.rocke_engines()
    assert "define amdgpu_kernel void @small(" in engine.lower(kernel, pack, "llvm22", False)
    with pytest.raises(rocke.IRError, match="line 3, column 15: expected '\\('"):
        engine.lower(kernel.replace("const", "c !"), pack, "llvm22", False)


def test_a_family_that_is_not_installed_has_no_functions():
    with pytest.raises(AttributeError, match="is that family installed"):
        rocke_engine.convolution_is_valid({})
