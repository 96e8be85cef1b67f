"""Calls a function in a child process, for compilers that end their process on bad input."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable

from rocke._errors import CompileError

_CHILD = """
import pickle, resource, sys, rocke
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
function, arguments = pickle.load(sys.stdin.buffer)
try:
    sys.stdout.buffer.write(function(*arguments))
except rocke.RockeError as error:
    sys.exit(str(error))
"""


def isolated(function: Callable[..., bytes], *arguments: object) -> bytes:
    """`function(*arguments)`, or a `CompileError` with what it said. All are pickled."""
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD],
        input=pickle.dumps((function, arguments)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
    )
    if child.returncode:
        lines = dict.fromkeys(child.stderr.decode(errors="replace").strip().splitlines())
        raise CompileError("\n".join(list(lines)[:4]) or f"it ended with status {child.returncode}")
    return child.stdout
