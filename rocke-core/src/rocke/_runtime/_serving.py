"""Which bundles this process serves from, and whether it may compile what they lack."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from attrs import frozen

from rocke._errors import ArgumentError, CompileError
from rocke._fork import no_fork


class Source(Protocol):
    has_binaries: bool

    def find(self, choice: Any, *, exact: bool) -> Any:
        """A plan for the choice, or None."""


@frozen(eq=False)
class _Serving:
    bundles: tuple[Source, ...] = ()
    may_compile: bool = True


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
    serving = serving_now()
    ways = (True,) if serving.may_compile else (True, False)
    usable = [bundle for bundle in serving.bundles if serving.may_compile or bundle.has_binaries]
    plans = (bundle.find(choice, exact=exact) for exact in ways for bundle in usable)
    return next(filter(None, plans), None)


def require_compiling(what: str) -> None:
    if not serving_now().may_compile:
        raise CompileError(
            f"compiling is forbidden while serving, and no bundle has {what} or a kernel that can "
            "stand in for it; add this request to a bundle that has binaries"
        )
