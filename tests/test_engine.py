"""The C++ engine from Python: the families' functions, the choice of engine, and the gate."""

import enum
import json
import types

import attrs
import numpy as np
import pytest
from click.testing import CliRunner

import check_byte_identity as gate
import rocke
import rocke_engine
import run_all
import stranger
from rocke._cli.main import main
from rocke._registry import installed_sources
from rocke.ir import KernelDef, Op, OpDef
from rocke.plugin import hookimpl
from rocke.testing import use_plugins
from rocke_engine import _plugin
from rocke_engine._engine import native
from rocke_family_gemm import GemmRequest

FLAT = {"name": "x", "tile_m": 64, "tile_n": 64, "tile_k": 32, "warp_m": 2, "warp_n": 2}
NESTED = {"name": "x", "tile": {k: v for k, v in FLAT.items() if k != "name"}}
TOO_LARGE = FLAT | {"tile_m": 256, "tile_n": 128, "tile_k": 128, "warp_m": 4, "pipeline": "compv4"}


def kernel():
    return rocke.dispatch(GemmRequest(33, 33, 33, arch="gfx950")).build()[0]


def test_a_spec_is_lowered_to_what_python_gives(monkeypatch):
    monkeypatch.setenv("ROCKE_BACKEND", "python")
    (built,) = rocke.dispatch(GemmRequest(64, 64, 64, arch="gfx942"), spec=FLAT).build()
    expected = rocke.lower_kernel_to_llvm(built, "gfx942")
    assert rocke_engine.gemm_lower_llvm(NESTED, arch="gfx942") == expected
    text = rocke_engine.gemm_serialize_ir(FLAT, arch="gfx942")
    assert rocke_engine.lower_serialized_ir(text, "gfx942") == expected
    assert rocke_engine.gemm_kernel_name(FLAT, arch="gfx942") == built.name
    assert (rocke_engine.gemm_is_valid(FLAT), rocke_engine.gemm_verify(FLAT)) == ((True, ""), [])


def test_each_kernel_of_a_program_can_be_had():
    name = rocke_engine.attention_kernel_name({"splits": 2})
    assert f"@{name}_merge(" in rocke_engine.attention_lower_llvm({"splits": 2}, kernel=1)


def test_an_illegal_spec_is_refused_with_the_reason():
    is_valid, reason = rocke_engine.gemm_is_valid(TOO_LARGE)
    assert not is_valid
    assert reason.startswith("LDS budget 196608 > 163840 cap on gfx950")
    assert rocke_engine.gemm_verify(TOO_LARGE) == [reason]
    with pytest.raises(RuntimeError, match=reason):
        rocke_engine.gemm_lower_llvm(TOO_LARGE)


def with_engine(**changes):
    """The installed plugins, with the engine changed, or with none."""
    others = {
        s.distribution: s.load() for s in installed_sources() if "engine" not in s.distribution
    }
    engines = [attrs.evolve(_plugin.rocke_engines()[0], **changes)] if changes else []
    plugin = types.SimpleNamespace(rocke_engines=hookimpl(lambda: engines))
    return use_plugins({**others, "changed": plugin}, installed=False)


def one_byte_off(*arguments):
    return _plugin._lower(*arguments).replace("entry:", "entrY:")


@pytest.mark.parametrize(
    ("backend", "label"), [("", "entrY"), (" CPP", "entrY"), ("python", "entry")]
)
def test_the_variable_chooses_the_engine(monkeypatch, backend, label):
    monkeypatch.setenv("ROCKE_BACKEND", backend)
    with with_engine(lower=one_byte_off):
        assert f"\n{label}:" in rocke.lower_kernel_to_llvm(kernel(), "gfx950")


def test_both_engines_must_agree_if_both_are_asked_for(monkeypatch):
    monkeypatch.setenv("ROCKE_BACKEND", "both")
    assert "entry:" in rocke.lower_kernel_to_llvm(kernel(), "gfx950")
    with with_engine(lower=one_byte_off), pytest.raises(rocke.CompileError, match="'entrY:' from"):
        rocke.lower_kernel_to_llvm(kernel(), "gfx950")
    monkeypatch.setenv("ROCKE_BACKEND", "pyhton")
    with pytest.raises(rocke.ArgumentError, match="did you mean 'python'"):
        rocke.lower_kernel_to_llvm(kernel(), "gfx950")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "acme-gpu.nop"}, "is not a name"),
        ({"name": "at"}, "a word of the IR's own"),
        ({"attributes": {"cache-policy": "int"}}, "is not a name"),
        ({"attributes": {"count": (1, 2, 4)}}, "a tuple of words"),
        ({"attributes": {"count": "integer"}}, "a tuple of words"),
        ({"operands": {"a": "float"}}, "unknown type 'float'"),
        ({"operands": {"a": "t"}}, "unknown type 't'"),
        ({"where": {"TT": "int"}}, "one capital letter"),
        ({"where": {"T": "integer"}}, "unknown class 'integer'"),
        ({"effect": "writes"}, "unknown effect 'writes'"),
        ({"rules": ("widens",)}, "unknown rule 'widens'"),
    ],
)
def test_an_op_that_the_engine_could_not_read_cannot_be_declared(fields, message):
    with pytest.raises(rocke.IRError, match=message):
        OpDef(**{"name": "acme.nop", **fields})


def test_python_objects_in_a_kernel_or_a_target_mean_the_same_to_both_engines(monkeypatch):
    mode = enum.Enum("Mode", {"FAST": "fast"}, type=str).FAST
    attributes = {"mode": ("fast",), "n": "int"}
    declared = OpDef("acme.note", llvm="; $mode $n", attributes=attributes, effect="write")
    target = attrs.evolve(rocke.get_target("gfx942"), ops=(declared,), dies=np.int64(2))

    def lowered(n):
        ops = (Op("acme.note", attributes={"mode": mode, "n": n}),)
        return rocke.lower_kernel_to_llvm(KernelDef("k", 64, (), ops), target)

    for backend in ("python", "cpp"):
        monkeypatch.setenv("ROCKE_BACKEND", backend)
        assert "; fast 7\n" in lowered(7)
        with pytest.raises(rocke.IRError, match="an integer in n has more than 64 bits"):
            lowered(2**64)


def doctor():
    return json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)


def test_without_the_engine_python_lowers_unless_that_is_forbidden(monkeypatch):
    monkeypatch.delenv("ROCKE_BACKEND", raising=False)
    with with_engine():
        assert "entry:" in rocke.lower_kernel_to_llvm(kernel(), "gfx950")
        assert doctor()["engine"] == "python (rocke-engine is not installed)"
        monkeypatch.setenv("ROCKE_CPP_STRICT", "1")
        with pytest.raises(rocke.CompileError, match="rocke-engine is not installed"):
            rocke.lower_kernel_to_llvm(kernel(), "gfx950")


@pytest.mark.parametrize("change", [{"lower": one_byte_off}, {"staleness": lambda: "it is old"}])
def test_doctor_finds_a_stale_engine(monkeypatch, change):
    monkeypatch.delenv("ROCKE_BACKEND", raising=False)
    assert doctor()["problems"] == []
    with with_engine(**change):
        assert "the cpp engine is stale" in doctor()["problems"][0]


@pytest.mark.slow
def test_the_engines_agree_on_random_kernels_and_on_damaged_ones():
    assert gate.main(["--installed", "--ir", "--only=random", "--seeds=8"]) == 0


@pytest.fixture
def strangers():
    with use_plugins({"stranger": stranger.Plugin()}):
        yield


def test_a_new_family_and_a_new_arch_pass_with_the_engine_as_it_is(strangers, capsys):
    assert gate.main(["--installed", "--ir", "--only=scale"]) == 0
    assert (
        "scale               stranger1     1 kernels,    0 refused: identical"
        in capsys.readouterr().out
    )
    assert "define fastcc void @scale(" in rocke_engine.scale_lower_llvm(
        {"threads": 64}, "stranger1"
    )


def test_one_planted_byte_turns_the_gate_red(strangers):
    class Planted(native().Kernel):
        def lower(self, target, flavor, lines):
            text = super().lower(target, flavor, lines)
            return text.replace("entry:", "entrY:") if flavor == "llvm24" else text

    engine = type("Engine", (), {**vars(native()), "Kernel": Planted})
    (fault,) = gate.check(gate.read_options(["--only=scale,gfx950"]), engine)
    assert "llvm24: line 5 is 'entry:' from Python, but 'entrY:'" in fault


def test_a_stale_engine_turns_the_gate_red(strangers, monkeypatch, capsys):
    monkeypatch.setattr(gate, "source_id", lambda folder: "0" * 64)
    assert gate.main(["--installed", "--only=scale,gfx950"]) == 1
    assert "the installed engine is stale" in capsys.readouterr().out


def test_a_change_of_output_shows_until_it_is_blessed(strangers, tmp_path, monkeypatch):
    options = ["--installed", "--only=scale,gfx950", f"--golden={tmp_path / 'golden.json'}"]
    assert gate.main([*options, "--bless"]) == gate.main(options) == 0
    monkeypatch.setattr(stranger, "thread_id", lambda: rocke.lang.thread_id() + 1)
    assert [gate.main(options), gate.main([*options, "--bless"]), gate.main(options)] == [1, 0, 0]


def test_the_guard_finds_a_path_of_one_machine(tmp_path):
    home = "/".join(["", "home", "ada"])
    (tmp_path / "a.py").write_text(f'fine = "/opt/rocm", "$work/tmp/x"\ndata = "{home}/data"\n')
    assert run_all.absolute_paths(tmp_path) == [f"a.py:2: {home}"]
