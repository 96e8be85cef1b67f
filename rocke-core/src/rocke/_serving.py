"""Which bundles this process serves from, and whether it may compile what they lack."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from attrs import frozen

from rocke._errors import ArgumentError, CompileError


class Source(Protocol):
    def find(self, choice: Any, *, exact: bool) -> Any:
        """A plan for the choice, or None."""


@frozen(eq=False)
class _Serving:
    bundles: tuple[Source, ...] = ()
    may_compile: bool = True


_stack = [_Serving()]
_lock = threading.Lock()


def serving_now() -> _Serving:
    return _stack[-1]


@contextlib.contextmanager
def serve(*bundles: Source, compile: bool = True) -> Iterator[None]:
    """Take kernels from these bundles, in every thread and for every way to ask for one.

    Args:
        compile: With False, nothing is compiled. A bundle's most similar kernel that is right
            stands in for one that it lacks, and if there is none, that is a `CompileError`. An
            inner block cannot allow what an outer one forbids.
    """
    for bundle in bundles:
        if not hasattr(bundle, "find") or isinstance(bundle, str):
            raise ArgumentError(f"{bundle!r} is not a bundle; pass rocke.open_bundle(folder)")
    with _lock:
        outer = _stack[-1]
        serving = _Serving((*bundles, *outer.bundles), compile and outer.may_compile)
        _stack.append(serving)
    try:
        yield
    finally:
        with _lock:
            _stack.remove(serving)


def served_plan(choice: Any) -> Any:
    serving = serving_now()
    ways = (True,) if serving.may_compile else (True, False)
    plans = (bundle.find(choice, exact=exact) for exact in ways for bundle in serving.bundles)
    return next(filter(None, plans), None)


def require_compiling(what: str) -> None:
    if not serving_now().may_compile:
        raise CompileError(
            f"compiling is forbidden while serving, and no bundle has {what} or a kernel that can "
            "stand in for it; add this request to the bundle"
        )
