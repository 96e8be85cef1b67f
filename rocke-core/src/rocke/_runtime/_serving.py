"""Which bundles this process serves from, and whether it may compile what they lack."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from attrs import Factory, frozen

from rocke._errors import ArgumentError, CompileError
from rocke._fork import no_fork
from rocke._registry import registry

_log = logging.getLogger("rocke")


class Source(Protocol):
    has_binaries: bool

    def find(self, choice: Any, *, exact: bool) -> Any:
        """A plan for the choice, or None."""


@frozen(eq=False)
class _Serving:
    bundles: tuple[Source, ...] = ()
    may_compile: bool = True
    missed: set[str] = Factory(set)
    """The ids of the kernels whose absence has been reported."""


_blocks: list[_Serving] = []
"""Those that are open, oldest first. Threads may close them in any order."""
_now = _Serving()
_lock = threading.Lock()


def serving_now() -> _Serving:
    return _now


def _change(edit: Callable[[_Serving], None], block: _Serving) -> None:
    global _now
    with no_fork(), _lock:
        edit(block)
        bundles = dict.fromkeys(bundle for each in reversed(_blocks) for bundle in each.bundles)
        _now = _Serving(tuple(bundles), all(each.may_compile for each in _blocks))


@contextlib.contextmanager
def serve(*bundles: Source, compile: bool = True) -> Iterator[None]:
    """Take kernels from these bundles, in every thread and for every way to ask for one.

    For each kernel that they lack, the log `rocke` is warned once, with the request to add.

    Args:
        compile: With False, nothing is compiled. A bundle's most similar kernel that is right
            stands in for one that it lacks, and if there is none, that is a `CompileError`. An
            inner block cannot allow what an outer one forbids.
    """
    for bundle in bundles:
        if not hasattr(bundle, "has_binaries"):
            raise ArgumentError(f"{bundle!r} is not a bundle; pass rocke.open_bundle(folder)")
    block = _Serving(bundles, compile)
    _change(_blocks.append, block)
    try:
        yield
    finally:
        _change(_blocks.remove, block)


def served_plan(choice: Any) -> Any:
    """A plan from the bundles that are served, or None if its kernels are to be compiled."""
    serving = serving_now()
    usable = [bundle for bundle in serving.bundles if serving.may_compile or bundle.has_binaries]

    def find(exact: bool) -> Any:
        return next(filter(None, (each.find(choice, exact=exact) for each in usable)), None)

    if plan := find(exact=True):
        return plan
    if not (serving.may_compile or (plan := find(exact=False))):
        require_compiling(choice.kernel_id, remedy_for(choice))
    if usable and choice.kernel_id not in serving.missed:
        serving.missed.add(choice.kernel_id)
        outcome = "a similar kernel stands in" if plan else "it is compiled"
        _log.warning(
            "rocke: no bundle has %s, so %s; %s", choice.kernel_id, outcome, remedy_for(choice)
        )
    return plan


def remedy_for(choice: Any) -> str:
    """What to do about a bundle that lacks a choice's kernels. The last line can be pasted."""
    if choice.is_pinned:
        return "the spec was given, and a bundle holds only those that dispatch chooses"
    units = choice.target.compute_units
    is_usual = units == registry().target(choice.target.name).compute_units
    command = "rocke bundle" if is_usual else f"rocke bundle --compute-units {units}"
    return f"add this line to a file of shapes for `{command}`:\n{choice.shape_line}"


def require_compiling(what: str, remedy: str = "add it to a bundle that has binaries") -> None:
    if not serving_now().may_compile:
        raise CompileError(
            f"compiling is forbidden while serving, and no bundle with binaries has {what} or a "
            f"kernel that can stand in for it; {remedy}"
        )
