"""The families choose by what a target can do, and never by its name."""

import importlib
import itertools
import types

import attrs
import pytest
from click.testing import CliRunner

import rocke
from rocke._bundle._rules import Rules
from rocke._cli.main import main
from rocke._registry import registry
from rocke.plugin import Heuristic, hookimpl
from rocke.testing import use_plugins
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
from rocke_family_gemm import GemmRequest, GroupedGemmRequest

pytestmark = pytest.mark.no_device

HEADS = {"batch": 4, "nhead_q": 32, "nhead_k": 8, "seqlen_k": 4096, "dtype": "bf16"}
PAGES = {"page_size": 16, "inputs": "block_table,seqused_k"}
PREFILL = AttentionRequest(**HEADS, seqlen_q=4096, hdim_q=128)
REQUESTS = [
    *(GemmRequest(rows, 4096, 4096, dtype="bf16") for rows in (8192, 512, 16)),
    GroupedGemmRequest(total=32768, groups=8, N=4096, K=4096),
    PREFILL,
    AttentionRequest(**HEADS, seqlen_q=4096, hdim_q=256),
    AttentionRequest(**HEADS, seqlen_q=1, hdim_q=128, **PAGES),
    AttentionBackwardRequest(**HEADS, seqlen_q=4096, hdim_q=128),
]


def declaring(kind, *items):
    return types.SimpleNamespace(**{f"rocke_{kind}": hookimpl(lambda: items)})


def choices_on(arch, **options):
    return [rocke.dispatch(attrs.evolve(each, arch=arch), **options) for each in REQUESTS]


def specs_on(arch, **options):
    return [choice.spec for choice in choices_on(arch, **options)]


def renamed(arch, **changes):
    names = {"name": "copy", "aliases": (), "is_default": False}
    return declaring("targets", attrs.evolve(rocke.get_target(arch), **names, **changes))


@pytest.mark.parametrize("arch", rocke.targets())
def test_a_copy_of_a_target_under_another_name_gets_its_kernels(arch):
    with use_plugins({"copy": renamed(arch)}):
        assert specs_on("copy") == specs_on(arch)


def test_a_new_arch_gets_the_kernels_of_the_chip_that_it_starts_as(tmp_path, monkeypatch):
    assert CliRunner().invoke(main, ["new", "arch", "twin", "-o", str(tmp_path)]).exit_code == 0
    monkeypatch.syspath_prepend(tmp_path / "src")
    with use_plugins({"twin": importlib.import_module("rocke_arch_twin._plugin")}):
        assert specs_on("twin") == specs_on("gfx942", compute_units=104)


@pytest.mark.parametrize(
    ("arch", "kibibytes"), [*itertools.product(["gfx950", "gfx1250"], [64, 128]), ("gfx942", 160)]
)
def test_a_chip_with_another_lds_keeps_the_fast_candidates(arch, kibibytes):
    with use_plugins({"copy": renamed(arch, shared_bytes=kibibytes * 1024)}):
        ours, theirs = ([each.candidate for each in choices_on(x)] for x in ("copy", arch))
    assert ours == theirs


def test_no_built_in_rule_names_an_arch():
    assert not [each.name for each in registry().all("heuristics") if each.target_names]


@pytest.mark.parametrize(
    ("spec", "message"),
    [({"k_bufers": 2}, "did you mean 'k_buffers'"), ({"queries": "ldss"}, "did you mean 'lds'")],
)
def test_a_misspelt_heuristic_leaves_a_prefill_its_kernel(spec, message):
    usual = rocke.dispatch(PREFILL).kernel_id
    typo = Heuristic(name="typo", family="attention", candidate="tiled", spec=spec)
    with use_plugins({"mine": declaring("heuristics", typo)}):
        choice = rocke.dispatch(PREFILL)
    assert choice.kernel_id == usual
    assert "mine's heuristic typo is ignored" in choice.explanation
    assert message in choice.explanation


@pytest.mark.parametrize(("name", "is_carried"), [("stages", True), ("stagse", False)])
def test_a_bundle_leaves_out_a_function_that_gives_a_misspelt_field(name, is_carried):
    advice = Heuristic(
        name="mine", family="gemm", candidate="general", spec=lambda *_: {name: 1}, rank=0
    )
    with use_plugins({"mine": declaring("heuristics", advice)}):
        choice = rocke.dispatch(GemmRequest(16, 64, 64))
        data = Rules(rocke.families()["gemm"], [choice], lambda _: 0).data()
    carried = [rule["name"] for each in data["candidates"] for rule in each["heuristics"]]
    assert (choice.candidate == "general") == ("mine" in carried) == is_carried
