"""A later process takes a spec's kernels from the cache, unless what they depend on has changed.

The plugin is a small project on the path, as an editable install is. Its "binary" is its LLVM IR,
so the number that the kernel stores can be read from it.
"""

import functools
import importlib
import os
import re
import sys
import time
import types
from pathlib import Path
from unittest import mock

import attrs
import importlib_metadata
import pytest

import rocke
from rocke._compile import _sources
from rocke._plugins import Source
from rocke._registry import Registry, using
from rocke.plugin import Engine, Pass
from rocke.testing import use_plugins

PLUGIN = """
import collections
import os
from pathlib import Path

import attrs

from rocke import plugin
from rocke.ir import global_ptr, i32
from rocke.lang import KernelBuilder, const, store

traces = collections.deque()  # The cache looks into a list, and would see it grow.
EXTRA, TABLE = 0, {"extra": lambda: 0}


def offset():
    return 0


def five():
    return 5


@attrs.frozen
class Spec:
    threads: int
    extra: object = attrs.field(default=0, eq=False, repr=False)

    def offset(self):
        return 0


def program(spec, target):
    def build():
        from stamp_helper import BASE

        traces.append(spec)
        number = BASE + 1 + int(Path(__file__).with_name("data.txt").read_text())
        number += int(os.environ.get("STAMP_OFFSET", 0)) + target.dies - 1
        number += spec.extra() if callable(spec.extra) else spec.extra
        number += offset() + spec.offset() + EXTRA + TABLE["extra"]()
        with KernelBuilder("stamp", threads=spec.threads, target=target) as builder:
            store(builder.parameter("out", global_ptr), const(number, i32))
        return builder.kernel

    launch = plugin.Launch(name="stamp", build=build, grid=(1,), arguments={"out": "out"})
    return plugin.Program(launches=(launch,))
"""


@pytest.fixture
def project(toy, hooks, target, tmp_path, monkeypatch):
    files = {"stamp/__init__.py": PLUGIN, "stamp/data.txt": "0", "stamp_helper.py": "BASE = 7000"}
    (tmp_path / "src" / "stamp").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "src" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "src")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fill, compilers = rocke.families()["fill"], toy.plugins["toy-arch"].rocke_compilers()

    def forget():
        _sources._read.cache_clear()
        for name in ("stamp", "stamp_helper"):
            sys.modules.pop(name, None)

    def start(*, extra=0, target=target, is_pure=True, **declarations):
        """Forgets all that a new process would not know, and gives its plugins and its module."""
        forget()
        monkeypatch.setattr(_sources, "IMPORTED_NS", time.time_ns())
        time.sleep(0.02)  # A file's clock is coarse.
        module = importlib.import_module("stamp")
        family = attrs.evolve(
            fill,
            is_pure=is_pure,
            program=module.program,
            validate=lambda fields, _: module.Spec(fields["threads"], extra),
            spec_fields=lambda spec: spec if isinstance(spec, dict) else {"threads": spec.threads},
        )
        made = hooks(families=[family], targets=[target], compilers=compilers, **declarations)
        installed = Source("stamp", lambda: made, importlib_metadata.Distribution.at(tmp_path))
        return made, Registry([installed]), module

    def compile_in(plugins, module, threads=32):
        """The number that the kernel stores, and whether it was traced."""
        before = len(module.traces)
        with plugins:
            (kernel,) = rocke.dispatch(toy.request(8), spec={"threads": threads}).compile().kernels
        assert (kernel.name, kernel.threads) == ("stamp", threads)
        assert kernel.parameters == (("out", rocke.ir.global_ptr),)
        assert kernel.binary == kernel.llvm_ir.upper().encode()
        return int(re.search(r"store i32 (\d+)", kernel.llvm_ir)[1]), len(module.traces) > before

    def run(threads=32, **options):
        _, plugins, module = start(**options)
        return compile_in(using(plugins), module, threads)

    def edit(name, old, new):
        """Python keeps its size and its time of modification, as it may when it is copied."""
        before = (path := Path(tmp_path, "src", name)).stat()
        path.write_text(path.read_text().replace(old, new))
        if path.suffix == ".py":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    yield types.SimpleNamespace(run=run, edit=edit, start=start, compile_in=compile_in)
    forget()


def test_a_hit_neither_traces_nor_compiles(project, toy):
    assert [project.run(), project.run()] == [(7001, True), (7001, False)]
    assert toy.toolchain.compiles == 1


@pytest.mark.parametrize(
    "edit",
    [
        ("stamp/__init__.py", "BASE + 1", "BASE + 2"),
        ("stamp_helper.py", "7000", "7001"),
        ("stamp/data.txt", "0", "1"),
    ],
    ids=["kernel", "imported", "data"],
)
def test_an_edited_source_misses(project, edit):
    project.run()
    project.edit(*edit)
    assert [project.run(), project.run()] == [(7002, True), (7002, False)]


@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_process_whose_sources_change_under_it_stores_nothing_for_later_ones(
    project, has_compiled
):
    _, plugins, module = project.start()
    if has_compiled:
        project.compile_in(using(plugins), module, threads=64)
    project.edit("stamp/__init__.py", "BASE + 1", "BASE + 2")
    assert project.compile_in(using(plugins), module) == (7001, True)
    assert project.run() == (7002, True)


def test_a_variable_that_the_source_names_is_in_the_key(project, monkeypatch):
    project.run()
    monkeypatch.setenv("STAMP_UNREAD", "5")
    assert project.run() == (7001, False)
    monkeypatch.setenv("STAMP_OFFSET", "5")
    assert project.run() == (7006, True)


def test_the_spec_the_target_and_the_flavor_are_in_the_key(project, target, monkeypatch):
    project.run()
    assert project.run(threads=64) == (7001, True)
    assert project.run(extra=3) == (7004, True)
    assert project.run(target=attrs.evolve(target, dies=2)) == (7002, True)
    monkeypatch.setenv("ROCKE_LLVM_FLAVOR", "new")
    assert [project.run(), project.run()] == [(7001, True), (7001, False)]


def test_another_compiler_compiles_again(project, toy):
    project.run()
    toy.toolchain.identity = "toy 2"
    assert project.run() == (7001, False)
    assert toy.toolchain.compiles == 2


def test_a_family_that_promises_nothing_sees_what_the_program_has_changed(project):
    project.run(is_pure=False)
    _, plugins, module = project.start(is_pure=False)
    importlib.import_module("stamp_helper").BASE = 8000
    assert project.compile_in(using(plugins), module) == (8001, True)


PATCHES = {
    "function": lambda module: setattr(module, "offset", lambda: 5),
    "its own": lambda module: setattr(module, "offset", module.five),
    "wrapped": lambda module: setattr(module, "offset", functools.wraps(module.offset)(lambda: 5)),
    "mock": lambda module: setattr(module, "offset", mock.Mock(return_value=5)),
    "method": lambda module: setattr(module.Spec, "offset", lambda _: 5),
    "constant": lambda module: setattr(module, "EXTRA", 5),
    "entry": lambda module: module.TABLE.update(extra=module.five),
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patched_module_neither_takes_kernels_from_other_processes_nor_gives_them(project, patch):
    project.run()
    _, plugins, module = project.start()
    patch(module)
    assert project.compile_in(using(plugins), module) == (7006, True)
    assert [project.run(), project.run()] == [(7001, True), (7001, False)]


def test_a_patch_after_the_first_kernel_is_seen_too(project):
    project.run(threads=64)
    _, plugins, module = project.start()
    project.compile_in(using(plugins), module)
    module.EXTRA = 5
    assert project.compile_in(using(plugins), module, threads=64) == (7006, True)


def test_two_mocks_are_not_taken_for_each_other(project):
    for number in (5, 6):
        _, plugins, module = project.start()
        module.offset = mock.Mock(return_value=number)
        assert project.compile_in(using(plugins), module) == (7001 + number, True)


def test_a_pass_always_runs(project):
    passes = [Pass(name="same", order=0, run=lambda kernel, _: kernel)]
    assert [project.run(passes=passes) for _ in range(2)] == [(7001, True)] * 2


def test_an_engines_build_is_in_the_key(project):
    def engine(build):
        text = f"store i32 {build}"
        return Engine(name="cpp", build_id=lambda: build, lower=lambda *_: text, staleness=str)

    project.run()
    runs = [project.run(engines=[engine(build)]) for build in "112"]
    assert runs == [(1, True), (1, False), (2, True)]


def test_a_spec_that_holds_a_function_is_always_traced(project):
    assert [project.run(extra=lambda n=n: n) for n in (1, 1)] == [(7002, True)] * 2


def test_a_plugin_that_is_not_installed_is_always_traced(project):
    for _ in range(2):
        made, _, module = project.start()
        plugins = use_plugins({"stamp": made}, installed=False)
        assert project.compile_in(plugins, module) == (7001, True)
