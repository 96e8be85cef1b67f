"""Keeps `torch.compile` out of a kernel's call, which it would trace in pieces.

Only a call that torch is compiling imports this, and torch runs an import without tracing it.
"""

from __future__ import annotations

import operator
import sys

_REMEDY = "to keep a rocKE kernel in the graph, make it a family and call rocke_torch.run"

untraced = sys.modules["torch"].compiler.disable(operator.call, reason=_REMEDY)
