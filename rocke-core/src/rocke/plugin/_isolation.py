"""Calls a function in a child process, for compilers that end their process on bad input.

To start a child takes longer than most compiles, so one that succeeds is kept for the next call.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable

from rocke._errors import CompileError

_CHILD = """
import os, pickle, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
results = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    sys.path[:], folder, variables = pickle.load(sys.stdin.buffer)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    import rocke
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        pickle.dump(bytes(function(*arguments)), results)
    except rocke.RockeError as error:
        sys.exit(str(error))
    results.flush()
"""


class _Child:
    def __init__(self) -> None:
        self._messages = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._messages,
        )

    def call(self, request: bytes) -> bytes:
        assert self.process.stdin and self.process.stdout
        start = self._messages.tell()
        with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
            return bytes(pickle.load(self.process.stdout))
        status = self.process.wait()
        self._messages.seek(start)
        lines = dict.fromkeys(self._messages.read().decode(errors="replace").strip().splitlines())
        raise CompileError("\n".join(list(lines)[:4]) or f"it ended with status {status}")

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._messages, self.process:
            self.process.kill()


_idle: dict[int, list[_Child]] = {}
"""The children that wait for a call, by their parent's id. A fork must not use its parent's."""


def isolated(function: Callable[..., bytes], *arguments: object) -> bytes:
    """`function(*arguments)`, or a `CompileError` with what it said. All are pickled."""
    setting = [path for path in sys.path if path], os.getcwd(), dict(os.environ)  # noqa: PTH109
    request = pickle.dumps(setting) + pickle.dumps((function, arguments))
    idle = _idle.setdefault(os.getpid(), [])
    try:
        while (child := idle.pop()).process.poll() is not None:
            child.end()
    except IndexError:
        child = _Child()
    try:
        result = child.call(request)
    except BaseException:
        child.end()
        raise
    idle.append(child)
    return result


@atexit.register
def _end_idle() -> None:
    for child in _idle.pop(os.getpid(), ()):
        child.end()
