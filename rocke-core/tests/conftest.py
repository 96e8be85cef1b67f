"""A made-up target, family and compiler, so that the core is tested with no plugin installed."""

import types

import attrs
import pytest
from hypothesis import settings

import rocke
from rocke import plugin
from rocke.expr import Condition, ceil_div, field, where
from rocke.ir import Dialect, Flavor, OpDef, Queue, f32, global_ptr, i32
from rocke.lang import KernelBuilder, block_id, const, store, thread_id, when
from rocke.target import BankRule, CopyAtom, Target
from rocke.testing import use_plugins

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_LANES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}
_COPY = {"window": "ptr<window>", "offset": "i32", "mask": "i1", "to": "ptr<shared>"}

TOY = Target(
    name="toy",
    description="for tests",
    backend="toy",
    api="toy",
    wave_size=32,
    max_threads=256,
    max_grid_threads=2**32,
    shared_bytes=8192,
    compute_units=4,
    banks=BankRule(banks=32, read=_LANES, write=_LANES),
    copy_atoms=(CopyAtom(op="toy.copy", bytes=16),),
    queues={"q": Queue("toy.wait", tuple(range(8))), "r": Queue("toy.wait", (100, 101, 102))},
    ops=(
        OpDef("toy.copy", _COPY, {"done": "token<q>"}, "", effect="write", queue="q"),
        OpDef("toy.q", {}, {"done": "token<q>"}, "", effect="write", queue="q"),
        OpDef("toy.r", {}, {"done": "token<r>"}, "", effect="write", queue="r"),
        OpDef("toy.wait", llvm="wait $immediate", attributes={"immediate": "int"}, effect="write"),
    ),
    dialect=Dialect(
        triple="toy",
        calling_convention="toy_kernel",
        address_spaces={"global": 1, "shared": 3},
        flavors={
            "old": Flavor(datalayout="e", kernel_attributes="t$threads"),
            "new": Flavor(
                datalayout="E", kernel_attributes="", templates={"thread_id": "$out = new"}
            ),
        },
        default_flavor="old",
        templates={"thread_id": "$out = thread", "block_id": "$out = block.$axis"},
    ),
)


@attrs.frozen
class FillRequest:
    n: int
    fast: bool = False
    arch: str | None = None

    def facts(self):
        return {"n": self.n, "fast": self.fast}


def _validate(fields, target):
    if fields.keys() != {"threads"}:
        raise rocke.SpecError(f"a fill spec has only threads, not {sorted(fields)}")
    if fields["threads"] > target.max_threads:
        raise rocke.SpecError(f"{fields['threads']} threads are too many")
    return fields["threads"]


def _program(threads, target):
    def build():
        with KernelBuilder(f"fill{threads}", threads=threads, target=target) as builder:
            out, n = builder.parameter("out", global_ptr), builder.parameter("n", i32)
            index = block_id() * threads + thread_id()
            when(index < n, lambda: store(out + index * 4, const(1, f32)))
        return builder.kernel

    grid, arguments = (ceil_div(field("n"), threads),), {"out": "out", "n": field("n")}
    launch = plugin.Launch(name=f"fill{threads}", build=build, grid=grid, arguments=arguments)
    return plugin.Program(launches=(launch,), workspace_bytes=field("n") * 2)


FILL = plugin.Family(
    name="fill",
    description="Writes ones",
    request=FillRequest,
    spec_fields=lambda spec: {"threads": spec} if isinstance(spec, int) else dict(spec),
    validate=_validate,
    program=_program,
    bind=lambda *_: (),
    conformance=plugin.Conformance(example=FillRequest(64), cases=None, inputs=None, expect=None),
)

CANDIDATES = [
    plugin.Candidate(
        name="narrow",
        family="fill",
        description="one wave",
        spec={"threads": field("target.wave_size")},
        rank=2,
        conditions=(Condition(field("n") < 10**6, "n={n} is too large"),),
    ),
    plugin.Candidate(
        name="wide",
        family="fill",
        description="many waves",
        spec={"threads": 256},
        rank=where(field("n") >= 1024, 1, 3),
        conditions=(Condition(field("n") % 2 == 0, "n={n} is odd"),),
    ),
]


class ToyToolchain:
    identity, flavor = "toy 1", "old"

    def __init__(self):
        self.compiles = 0

    def compile(self, llvm_ir):
        self.compiles += 1
        return llvm_ir.upper().encode()

    def assembly(self, llvm_ir):
        return "listing\n"

    def resources(self, binary):
        return plugin.Resources(
            vector_registers=7, scalar_registers=0, spills=0, scratch_bytes=0, lds_bytes=0
        )


def _hooks(**declarations):
    hooks = {
        f"rocke_{kind}": staticmethod(plugin.hookimpl(lambda *, items=items: items))
        for kind, items in declarations.items()
    }
    return type("Plugin", (), hooks)()


@pytest.fixture
def hooks():
    """Makes a plugin: `hooks(targets=[...])`."""
    return _hooks


@pytest.fixture
def target():
    return TOY


@pytest.fixture
def toy():
    """The toy plugins, in use in place of the installed ones."""
    toolchain = ToyToolchain()
    compiler = plugin.Compiler(name="toycc", backend="toy", open=lambda target: toolchain)
    plugins = {
        "toy-arch": _hooks(targets=[TOY], compilers=[compiler]),
        "toy-family": _hooks(families=[FILL], candidates=CANDIDATES),
    }
    with use_plugins(plugins, installed=False):
        yield types.SimpleNamespace(plugins=plugins, toolchain=toolchain, request=FillRequest)


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ROCKE_LLVM_FLAVOR", raising=False)
