"""From a kernel to LLVM IR: the passes, and then the engine that `ROCKE_BACKEND` chooses."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Iterator

from rocke._errors import (
    ArgumentError,
    CapacityError,
    CompileError,
    IRError,
    PluginError,
    RockeError,
    UnsupportedError,
    choices,
)
from rocke._fork import no_fork
from rocke._registry import registry
from rocke.ir import KernelDef, derive_waits, optimize, parse, serialize
from rocke.ir._lower import lower
from rocke.ir._verify import require_valid
from rocke.plugin import Engine, Pass
from rocke.target import Target

_DEFAULT = "cpp"

_log = logging.getLogger("rocke")


def backend() -> str:
    return os.environ.get("ROCKE_BACKEND", "").strip().lower() or _DEFAULT


def chosen_engine() -> tuple[Engine | None, str]:
    """The engine that lowers in Python's place or beside it; or else why there is none."""
    name, engines = backend(), {engine.name: engine for engine in registry().all("engines")}
    if name not in (known := sorted({_DEFAULT, "python", "both", *engines})):
        raise ArgumentError(f"ROCKE_BACKEND is {name!r}; {choices(name, known)}")
    if name == "python":
        return None, "ROCKE_BACKEND asks for it"
    try:
        if not (engine := engines.get(_DEFAULT if name == "both" else name)):
            raise UnsupportedError(
                "; ".join(["rocke-engine is not installed", *registry().problems])
            )
        engine.build_id()
    except UnsupportedError as error:
        is_strict = os.environ.get("ROCKE_CPP_STRICT", "").strip().lower() not in ("", "0", "false")
        if is_strict or name == "both":
            asked = "ROCKE_CPP_STRICT is set" if is_strict else "ROCKE_BACKEND is both"
            raise CompileError(f"{asked}, but {error}") from None
        _record(str(error))
        return None, str(error)
    return engine, ""


@functools.cache
def _record(reason: str) -> None:
    _log.info("Python lowers the kernels: %s", reason)


def require_kernel(kernel: KernelDef, target: Target) -> None:
    if not isinstance(kernel, KernelDef):
        raise ArgumentError(f"expected a KernelDef, such as KernelBuilder.kernel, not {kernel!r}")
    require_valid(kernel, target.op_table)


def passes(kernel: KernelDef, target: Target) -> Iterator[tuple[str, KernelDef]]:
    """The kernel as its builder left it, after each plugin's pass, and with its waits derived."""
    require_kernel(kernel, target)
    yield "ordered", kernel
    for plugin_pass in sorted(registry().all("passes"), key=lambda p: p.order):
        kernel = _run_pass(plugin_pass, kernel, target)
        yield f"pass {plugin_pass.name}", kernel
    yield "waits", derive_waits(kernel, target.op_table, target.queues)


def _after_passes(kernel: KernelDef, target: Target) -> KernelDef:
    """All that only Python can do: the plugins' passes, and the waits."""
    *_, (_, last) = passes(kernel, target)
    return last


def _run_pass(plugin_pass: Pass, kernel: KernelDef, target: Target) -> KernelDef:
    def whose() -> str:
        return f"{registry().owner('passes', plugin_pass.name)}'s pass {plugin_pass.name}"

    try:
        result = plugin_pass.run(kernel, target)
    except RockeError:
        raise
    except Exception as error:
        raise PluginError(f"{whose()} failed: {error!r}") from error
    if not isinstance(result, KernelDef):
        raise PluginError(f"{whose()} gave {result!r:.80}, not a KernelDef")
    try:
        require_valid(result, target.op_table)
    except IRError as error:
        raise IRError(f"after {whose()}, {error}") from None
    return result


def serialize_for_engine(kernel: KernelDef, target: Target) -> str:
    """The text that an engine takes: after the plugins' passes, and with its waits derived."""
    return serialize(_after_passes(kernel, target))


def require_fit(kernel: KernelDef, target: Target) -> KernelDef:
    if kernel.threads > target.max_threads:
        raise IRError(f"{kernel.threads} threads > {target.max_threads} cap on {target.name}")
    if kernel.shared_bytes > target.shared_bytes:
        raise CapacityError(
            f"LDS budget {kernel.shared_bytes} > {target.shared_bytes} cap on {target.name}; "
            "use a smaller tile or fewer stages"
        )
    return kernel


def _require_cluster(kernel: KernelDef, target: Target) -> None:
    """Text may state any cluster, and LLVM ends the process on one of no workgroups."""
    stated = [op for op in kernel.walk() if op.name == "cluster"]
    for op in stated if target.max_cluster > 1 else ():  # Other targets cannot lower the op.
        if op is not stated[0] or op not in kernel.ops:
            raise IRError(f"{kernel.name} must state its cluster once, outside loops and branches")
        if not 1 <= kernel.cluster <= target.max_cluster:
            raise IRError(
                f"{kernel.name} has clusters of {kernel.cluster} workgroups, but those of "
                f"{target.name} have 1 to {target.max_cluster}"
            )


def prepare(kernel: KernelDef, target: Target) -> KernelDef:
    """The kernel after every pass, as it is lowered."""
    return require_fit(optimize(_after_passes(kernel, target), target.op_table), target)


def _in_python(kernel: KernelDef, target: Target, flavor: str, lines: bool) -> str:
    kernel = require_fit(optimize(kernel, target.op_table), target)
    return lower(kernel, target.op_table, target.dialect, flavor, lines=lines)


@no_fork()
def lower_kernel(kernel: KernelDef, target: Target, flavor: str, *, lines: bool) -> str:
    engine, _ = chosen_engine()
    kernel = _after_passes(kernel, target)
    _require_cluster(kernel, target)
    if not engine:
        return _in_python(kernel, target, flavor, lines)
    if backend() == "both" and (fault := disagreement(engine, kernel, target, flavor, lines)):
        raise CompileError(f"the engines disagree on {kernel.name}: {fault}")
    return engine.lower(serialize(kernel), target.pack(), flavor, lines)


def disagreement(
    engine: Engine, kernel: KernelDef, target: Target, flavor: str, lines: bool
) -> str | None:
    outcomes = []
    for run in (
        functools.partial(_in_python, kernel, target, flavor, lines),
        functools.partial(engine.lower, serialize(kernel), target.pack(), flavor, lines),
    ):
        try:
            outcomes.append(run())
        except IRError as error:
            outcomes.append(f"refused: {error}")
    return first_difference(*outcomes)


def first_difference(ours: str, theirs: str) -> str | None:
    pairs = itertools.zip_longest(ours.split("\n"), theirs.split("\n"))
    for number, (mine, other) in enumerate(pairs, 1):
        if mine != other:
            return f"line {number} is {mine!a:.300} from Python, but {other!a:.300} from the engine"
    return None


_PROBE = """rocke.ir 1
kernel "probe" threads 1 ("p" %p: ptr<global>, "n" %n: i32) {
  %0: i32 = const[value = 0]()
  %1: i32 = const[value = 1]()
  %2: i32 = add(%0, %1) at "probe.py" 1
  %sum: i32 = for(%0, %n, %2, %0) (%i: i32, %s: i32) { %t: i32 = add(%s, %i) yield(%t) }
  global_store[align = 4](%p, %sum)
}"""


def probe(engine: Engine) -> str | None:
    """How the engine differs from Python on a small kernel, for any installed target."""
    for target in (registry().target(target.name) for target in registry().all("targets")):
        if fault := disagreement(
            engine, parse(_PROBE), target, target.dialect.default_flavor, True
        ):
            return f"on {target.name}, {fault}"
    return None
