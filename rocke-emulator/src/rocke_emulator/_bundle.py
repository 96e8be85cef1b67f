"""Takes the code object out of the offload bundle that a HIP compiler writes by default."""

from __future__ import annotations

import struct

from rocke_emulator._driver import TARGETS
from rocke_emulator._results import KernelFault

_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_COUNT, _ENTRY = struct.Struct("<Q"), struct.Struct("<QQQ")


def unbundled(image: bytes) -> bytes:
    """The bundle's first code object for an emulated target. Anything else is returned as it is."""
    if not isinstance(image, bytes | bytearray | memoryview) or image[: len(_MAGIC)] != _MAGIC:
        return image
    names, position = [], len(_MAGIC) + _COUNT.size
    try:
        for _ in range(_COUNT.unpack_from(image, len(_MAGIC))[0]):
            offset, size, length = _ENTRY.unpack_from(image, position)
            position += _ENTRY.size + length
            names.append(bytes(image[position - length : position]).decode(errors="replace"))
            # Such as hipv4-amdgcn-amd-amdhsa--gfx942:xnack-
            if names[-1].partition(":")[0].endswith(TARGETS):
                return image[offset : offset + size]
    except (struct.error, OverflowError):
        message = "invalid code object: the offload bundle ends inside its table of contents"
        raise KernelFault(message, "invalid_code_object") from None
    message = f"the offload bundle holds {names}; the emulator runs {', '.join(TARGETS)}"
    raise KernelFault(message, "wrong_target")
