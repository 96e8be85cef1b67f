"""`rocke new`, `rocke layout`, and that the conformance suites can fail."""

import importlib
import sys
import types
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest
from click.testing import CliRunner

import rocke
from rocke._cli.main import main
from rocke.ir import f16, global_ptr
from rocke.lang import KernelBuilder
from rocke.layout import Layout, steps
from rocke.plugin import Heuristic, hookimpl
from rocke.testing import cases, suites, use_plugins
from rocke.testing._probes import probes
from rocke.tile import TensorView, coalesced, dense, draw, load_tile, shared_memory, store_tile


def command(line, *more):
    return CliRunner().invoke(main, [*line.split(), *more])


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("family", "../up", "is not a name"),
        ("family", 'a"b', "is not a name"),
        ("family", "class", "is not a name"),
        ("family", "GEMM", "rocke-family-gemm already has the family 'gemm'"),
        ("arch", "sm_90", "rocke-arch-sm90 already has"),
        ("family", "taken", "is not empty"),
    ],
)
def test_a_new_plugin_needs_a_free_name_and_folder(kind, name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "rocke-family-taken" / "mine").mkdir(parents=True)
    assert message in command(f"new {kind}", name).output
    assert sorted(tmp_path.rglob("*")) == [mine.parent, mine]


def test_a_new_arch_of_any_name_runs_the_families(tmp_path, monkeypatch):
    assert command("new arch My-Chip -o", str(tmp_path)).exit_code == 0
    monkeypatch.syspath_prepend(tmp_path / "src")
    from rocke_arch_my_chip import _plugin

    with use_plugins({"mine": _plugin}):
        assert "PASSED" in command("check gemm --arch my_chip").output


def declaring(kind, *items):
    return types.SimpleNamespace(**{f"rocke_{kind}": hookimpl(lambda: items)})


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """A new family's package, its plugin and its suite."""
    assert command("new family fresh -o", str(tmp_path)).exit_code == 0
    monkeypatch.syspath_prepend(tmp_path / "src")
    plugin = importlib.import_module("rocke_family_fresh._plugin")
    suite = type("Suite", (suites.FamilySuite,), {"family": "fresh"})()
    return sys.modules["rocke_family_fresh"], plugin, suite


def test_a_new_family_is_right_in_place_and_refuses_wrong_arguments(fresh):
    (package, plugin, _), x = fresh, np.ones(8, np.float32)
    with use_plugins({"mine": plugin}):
        assert package.run(x, x, 2, out=x, arch="gfx950").tolist() == [3] * 8
        package.run(x[:4], x[:4], out=x[1:5])
        assert x.tolist() == [3, 6, 6, 6, 6, 3, 3, 3]
        with pytest.raises(rocke.ArgumentError, match="factor is 'two'"):
            package.run(x, x, "two")
        with pytest.raises(rocke.ArgumentError, match="size is 1.5"):
            package.FreshRequest(1.5)


def test_the_family_suite_fails_only_for_its_own_distribution(fresh):
    _, plugin, suite = fresh
    stray = declaring("heuristics", Heuristic(name="h", family="fresh", candidate="absent"))
    bare = attrs.evolve(rocke.get_target("gfx942"), name="bare", backend="absent")
    others = {"mine-too": types.SimpleNamespace(ROCKE_API=9), "bare": declaring("targets", bare)}
    with use_plugins({"mine": plugin, "stray": stray, **others}):
        suite.test_its_plugin_loads_and_its_example_is_served_where_it_has_cases()
        with pytest.raises(pytest.skip.Exception, match="no compiler serves bare"):
            suite.test_it_compiles_and_agrees_with_its_reference(cases("fresh", "bare")[0])
    with use_plugins({"mine": types.SimpleNamespace(**vars(plugin), **vars(stray))}):
        with pytest.raises(AssertionError, match="mine's heuristic h"):
            suite.test_its_plugin_loads_and_its_example_is_served_where_it_has_cases()


def test_storing_a_tile_before_its_wait_names_the_line():
    with KernelBuilder("k", threads=64, target=rocke.get_target("gfx950")) as builder:
        shape = {"r": 64, "c": 64}
        view = TensorView(builder.parameter("x", global_ptr), f16, shape, {"r": 64, "c": 1})
        tile = load_tile(view, coalesced(shape, view))
        with pytest.raises(rocke.IRError, match=r"test_authoring.py:\d+: .*wait\(\) for a shared"):
            store_tile(view, shared_memory(8192).fill(tile, dense(shape, "c")))


@pytest.mark.parametrize("fault", ["lane map", "listing"])
def test_the_arch_suite_finds_a_wrong_atom(fault):
    model = rocke.get_target("gfx942")
    atom = model.mma_atoms[0]
    swapped = attrs.evolve(atom.a, register=atom.a.register[::-1], lane=atom.a.lane[::-1])
    atom = attrs.evolve(atom, **({"a": swapped} if fault == "lane map" else {"listing": "v_wmma"}))
    target = attrs.evolve(model, name="wrong", mma_atoms=(atom,))
    suite = type("Suite", (suites.ArchSuite,), {"arch": "wrong"})()
    with use_plugins({"wrong": types.SimpleNamespace(rocke_targets=hookimpl(lambda: [target]))}):
        with pytest.raises(AssertionError, match="not equal|no 'v_wmma' in the listing"):
            suite.test_an_atom_is_in_the_listing_and_computes_as_declared(next(probes(target)))


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_drawing_has_the_lane_map_of_the_isa():
    """A[i][k] is in lane i + 16 * (k // 8), as item k % 8."""
    _, *cells = texts(command("layout --arch gfx950 --atom 16x16x32_bf16").stdout)
    assert cells[:512] == [f"{i + 16 * (k // 8)}.{k % 8}" for i in range(16) for k in range(32)]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("banks", "verdict"), [("plain", "4-way"), ("swizzled", "no bank"), ("padded", "no bank")]
)
def test_the_drawing_shows_bank_conflicts(banks, verdict):
    svg = command("layout --arch gfx950 --atom 16x16x32 --tile 32x16x64 --banks", banks).stdout
    assert verdict in next(text for text in texts(svg) if text.startswith("bank"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--atom 17x17", "gfx950 has no atom '17x17'"),
        ("--operand acc --banks padded", "--banks is for the operands a and b"),
        ("--tile 16x16", "pass MxNxK"),
        ("--tile 24x16x16", "use a multiple of 16"),
        ("--tile 4096x16x4096", "draw a smaller tile"),
    ],
)
def test_what_cannot_be_drawn_is_refused(options, message):
    assert message in command(f"layout --arch gfx950 {options}").output


def test_a_title_stays_text():
    layout = Layout({"<a>": 2, "b": 2}, steps("b", 1, 2), steps("<a>", 1, 2))
    assert texts(draw(layout, title="</svg>&\0"))[0].startswith("</svg>&?: thread.register; <a>")
