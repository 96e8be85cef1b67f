"""The hooks. Each takes nothing and returns declarations, and each is called once."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from rocke.ir import OpDef
from rocke.plugin._backend import Compiler, Emulator, Engine, Lowering, Pass, Runtime, Template
from rocke.plugin._command import Command, Runner
from rocke.plugin._family import Candidate, Family, Heuristic
from rocke.target import Target

PROJECT = "rocke"
"""The entry-point group, and the prefix of every hook."""

API_VERSION = 1
"""A plugin's module may say `ROCKE_API = 1`, the version that it was written for. That is the
default. Earlier versions keep working, and a later one is refused."""

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class Hooks:
    @_hookspec
    def rocke_targets(self) -> Iterable[Target]:
        """GPU architectures."""
        return ()

    @_hookspec
    def rocke_ops(self) -> Iterable[OpDef]:
        """Ops that kernels may use on every target."""
        return ()

    @_hookspec
    def rocke_passes(self) -> Iterable[Pass]:
        """Rewrites of the IR."""
        return ()

    @_hookspec
    def rocke_lowerings(self) -> Iterable[Lowering]:
        """Languages beside LLVM IR to print a kernel in."""
        return ()

    @_hookspec
    def rocke_engines(self) -> Iterable[Engine]:
        """Other implementations of the lowering to LLVM IR."""
        return ()

    @_hookspec
    def rocke_families(self) -> Iterable[Family]:
        """Kinds of kernel."""
        return ()

    @_hookspec
    def rocke_candidates(self) -> Iterable[Candidate]:
        """Specs for dispatch to choose among, in this plugin's family or in another's."""
        return ()

    @_hookspec
    def rocke_heuristics(self) -> Iterable[Heuristic]:
        """Advice on candidates."""
        return ()

    @_hookspec
    def rocke_compilers(self) -> Iterable[Compiler]:
        """Ways from LLVM IR to a binary."""
        return ()

    @_hookspec
    def rocke_runtimes(self) -> Iterable[Runtime]:
        """Ways to launch a binary."""
        return ()

    @_hookspec
    def rocke_emulators(self) -> Iterable[Emulator]:
        """Stand-ins for a GPU."""
        return ()

    @_hookspec
    def rocke_templates(self) -> Iterable[Template]:
        """Starting points for `rocke new`."""
        return ()

    @_hookspec
    def rocke_commands(self) -> Iterable[Command]:
        """Subcommands of `rocke`."""
        return ()

    @_hookspec
    def rocke_runners(self) -> Iterable[Runner]:
        """Other machines for `rocke selftest` to run on."""
        return ()


KINDS: dict[str, type] = {
    "targets": Target,
    "ops": OpDef,
    "passes": Pass,
    "lowerings": Lowering,
    "engines": Engine,
    "families": Family,
    "candidates": Candidate,
    "heuristics": Heuristic,
    "compilers": Compiler,
    "runtimes": Runtime,
    "emulators": Emulator,
    "templates": Template,
    "commands": Command,
    "runners": Runner,
}
"""What each hook returns, by its name without the prefix."""
