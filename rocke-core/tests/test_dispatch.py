"""Dispatch, heuristics, and the registry behind them."""

import sys
import types

import attrs
import numpy as np
import pytest

import rocke
from rocke._dispatch._reports import plugin_problems
from rocke._registry import warn_once
from rocke.expr import Condition, field, where
from rocke.plugin import Candidate, Heuristic, Pass, RuleSet, hookimpl
from rocke.testing import use_plugins


@pytest.fixture
def adding(toy):
    return lambda **plugins: use_plugins({**toy.plugins, **plugins}, installed=False)


def advice(name="h", **fields):
    return Heuristic(name=name, **{"family": "fill", "candidate": "narrow", **fields})


def rival(**fields):
    usual = {"name": "rival", "family": "fill", "description": "", "spec": {"threads": 64}}
    return Candidate(**{**usual, "rank": 0, **fields})


def test_the_lowest_rank_wins_and_the_explanation_covers_the_rest(toy):
    small, large, odd = (rocke.dispatch(toy.request(n)) for n in (64, 4096, 4097))
    assert [choice.spec for choice in (small, large, odd)] == [32, 256, 32]
    assert small.kernel_id == odd.kernel_id == "toy/fill32"
    assert "wide: chosen with rank 1" in large.explanation
    assert "narrow: lost with rank 2" in large.explanation
    assert "wide: declined: n=4097 is odd" in odd.explanation
    assert toy.toolchain.compiles == 0


def test_with_no_candidate_the_error_has_each_reason(toy):
    with pytest.raises(rocke.UnsupportedError, match="narrow: n=1000001 is too large") as caught:
        rocke.dispatch(toy.request(10**6 + 1))
    assert caught.value.reasons["wide"] == "n=1000001 is odd"
    with pytest.raises(rocke.UnsupportedError, match="takes a str; the known requests: FillReq"):
        rocke.dispatch("fill")


def test_a_candidate_or_a_spec_can_be_forced(toy):
    request = toy.request(64)
    assert rocke.dispatch(request, candidate="wide").spec == 256
    assert rocke.dispatch(request, spec={"threads": 128}).spec == 128
    with pytest.raises(rocke.SpecError, match="512 threads are too many"):
        rocke.dispatch(request, candidate="wide", spec={"threads": 512})
    with pytest.raises(rocke.ArgumentError, match="did you mean 'fill.wide'"):
        rocke.dispatch(request, candidate="wid")


@pytest.mark.parametrize("arch", [None, "toy", " TOY:sramecc+:xnack- "])
def test_arch_names_are_read_as_drivers_write_them(toy, arch):
    assert rocke.dispatch(toy.request(1, arch=arch)).target.name == "toy"


@pytest.mark.parametrize("arch", ["", "other"])
def test_an_unknown_arch_names_those_that_are_there(toy, arch):
    with pytest.raises(rocke.ArgumentError, match=f"unknown arch '{arch}'; choose from toy"):
        rocke.dispatch(toy.request(1, arch=arch))


def test_heuristics_apply_by_target_condition_and_priority(toy, hooks, adding):
    heuristics = [
        advice("a", spec={"threads": 128}, when=field("n") > 100, priority=1),
        advice("b", spec=lambda request, target: {"threads": 2 * target.wave_size}, rank=0),
        advice("c", spec={"threads": 1}, targets=("other",), priority=9),
        advice("d", spec={"threads": 1}, family="absent"),
    ]
    with adding(tuner=hooks(heuristics=heuristics)):
        assert rocke.dispatch(toy.request(64)).spec == 64
        choice = rocke.dispatch(toy.request(4096))
    assert choice.spec == 128
    assert "tuned by b, a" in choice.explanation


def test_a_rule_set_applies_in_order_by_capability_and_before_other_heuristics(toy, hooks, adding):
    rules = RuleSet()
    rule = rules.on("fill", field("target.wave_size") == 32)
    rule("narrow wide", "z", threads=64)
    rule("narrow", "a", field("n") > 8, threads=96)
    rules.on("fill", field("target.wave_size") == 64)("narrow", "other", threads=128)
    exception = advice("a", when=field("n") == 100, spec={"threads": 160}, priority=-1)
    with adding(family=hooks(heuristics=rules), arch=hooks(heuristics=[exception])):
        assert [rocke.dispatch(toy.request(n)).spec for n in (8, 9, 100, 4096)] == [64, 96, 160, 64]


def rarely(term):
    """A branch that neither the family's example nor any request here takes."""
    return where(field("n") == 12345, term, 64)


NEVER = field("n") == 12345
WINS = {"rank": -1, "candidate": "wide"}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (advice(spec={"treads": 64}), "sets 'treads', which is no field; did you mean 'threads'"),
        (advice(spec={"treads": 64}, when=NEVER), "sets 'treads'"),
        (advice(spec={"treads": 64}, targets=("other",)), "sets 'treads'"),
        (advice(spec={"threads": rarely(field("m"))}), "reads 'm', which is no fact"),
        (advice(when=rarely(field("spec.treads")), **WINS), "did you mean 'spec.threads'"),
        (advice(candidate="wide", rank=rarely(field("target.die")) - 99), "mean 'target.dies'"),
        (advice(targets=field("target.waves_size") > 0, **WINS), "mean 'target.wave_size'"),
        (advice(targets=field("n") > 0, **WINS), "its targets read 'n'"),
        (advice(candidate="narow"), "fill has no candidate 'narow'; did you mean 'narrow'"),
        (advice(spec=lambda *_: {"treads": 64}), "sets 'treads'"),
        (advice(spec=lambda *_: {"threads": rarely(field("m"))}, **WINS), "reads 'm'"),
        (rival(spec={"threads": 64, "treads": 64}), "fill.rival is ignored: it sets 'treads'"),
        (rival(spec={"threads": rarely(field("m"))}), "reads 'm'"),
        (rival(rank=rarely(field("m")) - 99), "reads 'm'"),
        (rival(conditions=(Condition(rarely(field("m")), "no"),)), "reads 'm'"),
    ],
)
def test_a_misspelt_name_is_reported_and_has_no_effect(toy, hooks, adding, caplog, item, message):
    warn_once.cache_clear()
    kind = "candidates" if isinstance(item, Candidate) else "heuristics"
    with adding(culprit=hooks(**{kind: [item]})):
        choices = [rocke.dispatch(toy.request(n)) for n in range(2, 40, 2)]  # and then compiled
        (problem,) = plugin_problems()
    assert {(choice.candidate, choice.spec) for choice in choices} == {("narrow", 32)}
    assert problem.startswith("culprit's") and message in problem
    assert problem in choices[-1].explanation and problem in caplog.text


def test_asking_for_a_misspelt_candidate_gives_its_fault(toy, hooks, adding):
    with adding(culprit=hooks(candidates=[rival(rank=field("m"))])):
        with pytest.raises(rocke.PluginError, match="culprit's candidate fill.rival is ignored"):
            rocke.dispatch(toy.request(8), candidate="rival")


def test_the_order_of_installation_changes_nothing(toy, hooks):
    plugins = {**toy.plugins}
    plugins |= {f"p{n}": hooks(heuristics=[advice(f"h{n}", spec={"threads": n})]) for n in (64, 96)}
    explanations = set()
    for order in (plugins.items(), reversed(plugins.items())):
        with use_plugins(dict(order), installed=False):
            explanations.add(rocke.dispatch(toy.request(8)).explanation)
    assert len(explanations) == 1


def test_a_name_taken_twice_is_an_error_that_names_both(toy, hooks, adding, target):
    with adding(rival=hooks(targets=[target])):
        with pytest.raises(rocke.PluginError, match="rival and toy-arch both declare 'toy'"):
            rocke.get_target("toy")


def test_a_broken_plugin_is_reported_and_the_others_work(toy, hooks, adding, target):
    misspelt = types.SimpleNamespace(rocke_tragets=hookimpl(lambda: [target]))
    failing = types.SimpleNamespace(rocke_targets=hookimpl(lambda: 1 / 0))
    with adding(a=misspelt, b=failing, c=hooks(families=[target])):
        explanation = rocke.dispatch(toy.request(8)).explanation
    assert "a is not in use: PluginError: there is no hook 'rocke_tragets'; did you" in explanation
    assert "b is not in use: ZeroDivisionError" in explanation
    assert "c is not in use: PluginError: rocke_families gave <Target toy>" in explanation


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"ROCKE_API": 2}, "written for plugin API 2, and this rocKE has 1"),
        ({"rocke_targets": list}, "rocke_targets is not marked with @hookimpl"),
        ({"rocke_ops": hookimpl(lambda: sys.exit("no licence"))}, "SystemExit: no licence"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_named_with_the_cause(toy, adding, members, message):
    with adding(culprit=types.SimpleNamespace(**members)):
        (warning,) = rocke.dispatch(toy.request(8)).explanation.split("warning: ")[1:]
    assert warning.startswith("culprit is not in use")
    assert message in warning


def test_a_heuristic_that_raises_costs_only_its_candidate(toy, hooks, adding):
    usual = rocke.dispatch(toy.request(8, fast=True)).candidate
    broken = Heuristic(name="h", family="fill", candidate=usual, spec=lambda *_: 1 / 0)
    with adding(culprit=hooks(heuristics=[broken])):
        choice = rocke.dispatch(toy.request(8, fast=True))
    assert choice.candidate != usual
    assert "culprit's heuristic h failed: ZeroDivisionError" in choice.explanation


@pytest.mark.parametrize(
    ("kind", "item", "message"),
    [
        ("candidates", rival(rank=lambda request: 1), "whose rank must be a number"),
        ("candidates", rival(spec=None), "whose spec must be a mapping"),
        ("candidates", rival(conditions=(field("n") > 1,)), "must be a tuple of Condition"),
        ("candidates", rival(conditions=(Condition(lambda r: False, "no"),)), "'no' must be"),
        ("candidates", rival(rank=1 // (field("n") - field("n"))), "failed: a rule computes"),
        ("candidates", rival(rank=where(True, "a", 1)), "its rank is 'a', not a number"),
        ("heuristics", advice(priority="1"), "whose priority must be a number"),
        ("heuristics", advice(spec=None), "whose spec must be a mapping or a function"),
        ("heuristics", advice(candidate="wide", when=field("n") * 0 % 0), "h failed: a rule"),
    ],
)
def test_a_wrong_rule_is_laid_at_its_distributions_door(toy, hooks, adding, kind, item, message):
    with adding(culprit=hooks(**{kind: [item]})):
        choice, (problem,) = rocke.dispatch(toy.request(8)), plugin_problems()
    assert choice.candidate == "narrow"
    assert problem.startswith("culprit")
    assert message in problem
    assert problem in choice.explanation


def test_an_alias_cannot_take_over_a_name(toy, hooks, adding, target):
    with adding(rival=hooks(targets=[attrs.evolve(target, name="z", aliases=("toy",))])):
        assert rocke.get_target("z").name == "z"
        with pytest.raises(rocke.PluginError, match="rival and toy-arch both declare 'toy'"):
            rocke.get_target("toy")


def test_a_request_goes_to_the_family_of_its_nearest_class(toy, hooks, adding):
    fill, derived = rocke.families()["fill"], type("Derived", (toy.request,), {})
    family = attrs.evolve(fill, name="z", request=derived)
    with adding(more=hooks(families=[family], candidates=[rival(family="z")])):
        assert rocke.dispatch(derived(8)).candidate == "rival"
    with adding(more=hooks(families=[attrs.evolve(fill, name="z")])):
        with pytest.raises(rocke.PluginError, match="toy-family and more both have a family"):
            rocke.dispatch(toy.request(8))


@pytest.mark.parametrize("run", [lambda *_: 1 / 0, lambda *_: None])
def test_a_pass_that_fails_is_named(toy, hooks, adding, run):
    with adding(culprit=hooks(passes=[Pass(name="p", run=run)])):
        with pytest.raises(rocke.PluginError, match="culprit's pass p"):
            rocke.dispatch(toy.request(8)).compile()


def test_the_default_target_is_the_one_that_says_so(toy, hooks, adding, target):
    with adding(more=hooks(targets=[attrs.evolve(target, name="z", is_default=True)])):
        assert rocke.get_target().name == "z"
    with adding(more=hooks(targets=[attrs.evolve(target, name="z")])):
        with pytest.raises(rocke.ArgumentError, match="no default arch; pass one of toy, z"):
            rocke.get_target()


def test_one_compile_serves_many_sizes(toy):
    first, second = (rocke.dispatch(toy.request(n)).compile() for n in (8, 100))
    assert (first.workspace_bytes, second.workspace_bytes) == (16, 200)
    assert first.kernels[0].binary == first.kernels[0].llvm_ir.upper().encode()
    assert toy.toolchain.compiles == 1


def test_without_a_device_the_error_says_what_to_install(toy):
    kernel = rocke.dispatch(toy.request(8)).compile().kernels[0]
    with pytest.raises(rocke.LaunchError, match="nothing here runs toy.*install an emulator"):
        kernel.launch(1, np.zeros(8, "f4"), 8)
