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
    try:
        with _changed:
            while _forking - {thread}:
                _changed.wait()
            _inside.add(thread)
        yield
    finally:
        with _changed:
            _inside.discard(thread)
            _changed.notify_all()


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
