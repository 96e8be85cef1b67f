"""Makes `os.fork` wait for the threads that hold locks.

A child inherits every lock, but only the thread that forked. Besides rocKE's own, compiling holds
LLVM's, those of the modules that it imports and, before Python 3.12, those of cached properties.
A child cannot safely reset them, so the fork waits until they are free.
"""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  Its hook then runs after ours, and leaves logging free while we wait.
import os
import threading
from collections.abc import Iterator

_changed = threading.Condition()
_inside: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """Another thread's fork waits until this block, or this decorated function, ends.

    Any number of threads may be inside, and blocks nest. Enter it before taking a lock, and do not
    wait inside for a thread that has yet to enter.
    """
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    # Each side adds itself to its own set before it reads the other's, so one of them sees the
    # other, and no lock is needed unless a fork is under way.
    try:
        _inside.add(thread)
        if _forking:
            _wait_outside(thread)
        yield
    finally:
        _inside.discard(thread)
        if _forking:
            with _changed:
                _changed.notify_all()


def _wait_outside(thread: int) -> None:
    with _changed:
        _inside.discard(thread)
        _changed.notify_all()
        _changed.wait_for(lambda: _forking <= {thread})
        _inside.add(thread)


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _inside <= _forking)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _inside.intersection_update({threading.get_ident()})
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
