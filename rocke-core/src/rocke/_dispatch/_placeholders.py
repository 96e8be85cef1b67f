"""A call on tensors that have no memory: it is bound as any other, and then nothing runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocke._errors import ArgumentError
from rocke._fork import no_fork
from rocke.plugin import Family


@no_fork()
def placeholder_results(
    family: Family, arch: str | None, arrays: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """What `rocke.run` would return. It looks for no device, so only a named arch is known."""
    call = next(iter(family.bind(None, arch or "", *arrays, **options)))
    for name in sorted(call.outputs):
        if not call.tensors[name].writable:
            raise ArgumentError(f"this call writes {name}, which is read-only here")
    if isinstance(call.result, tuple):
        return tuple(result.storage.source for result in call.result)
    return call.result.storage.source
