"""The compile cache on disk."""

import sys
import types

import pytest

import rocke
from rocke._compile._sources import folder_digest


@pytest.fixture
def compile_again(toy):
    """Compiles with nothing remembered in memory, and says whether the compiler ran."""

    def compile_kernel(n=8):
        before = toy.toolchain.compiles
        kernel = rocke.compile_kernel(rocke.dispatch(toy.request(n)).build()[0])
        assert kernel.binary == kernel.llvm_ir.upper().encode()
        return toy.toolchain.compiles > before

    return compile_kernel


def test_the_key_is_the_kernel_the_flavor_and_the_compiler(toy, compile_again, monkeypatch):
    assert [compile_again(), compile_again(), compile_again(4096)] == [True, False, True]
    monkeypatch.setenv("ROCKE_LLVM_FLAVOR", "new")
    assert compile_again()
    toy.toolchain.identity = "toy 2"
    assert compile_again()


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:-1] + b"?", lambda d: d + d]
)
def test_a_damaged_entry_is_replaced(compile_again, tmp_path, damage):
    compile_again()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_again(), compile_again()] == [True, False]


def test_an_entry_under_another_name_is_not_trusted(compile_again, tmp_path):
    assert compile_again() and compile_again(4096)
    first, second = (tmp_path / "cache").iterdir()
    second.write_bytes(first.read_bytes())
    assert compile_again() != compile_again(4096)


def test_a_folder_that_cannot_be_made_only_costs_time(compile_again, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [compile_again(), compile_again()] == [True, True]


def test_an_edit_of_the_compilers_plugin_compiles_again(toy, compile_again, tmp_path, monkeypatch):
    module = types.SimpleNamespace(__file__=tmp_path / "toolchain.py")
    monkeypatch.setitem(sys.modules, "toy_toolchain", module)
    monkeypatch.setattr(type(toy.toolchain), "__module__", "toy_toolchain")

    def in_a_new_process(linker):
        (tmp_path / "linker.py").write_text(linker)
        folder_digest.cache_clear()
        return compile_again()

    assert list(map(in_a_new_process, ["old", "old", "new"])) == [True, False, True]
