"""The GPUs that the kernel driver shows, which needs no ROCm library."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DEVICE = Path("/dev/kfd")


def gpus() -> Iterator[str]:
    """Each one's processor, and what keeps this process from it if the driver tells."""
    denied = "" if os.access(_DEVICE, os.R_OK | os.W_OK) else f" (no access to {_DEVICE})"
    for file in sorted(_NODES.glob("*/properties")):
        try:
            words = file.read_text().split()
        except PermissionError:  # The driver hides only GPUs, from a cgroup that lacks them.
            yield "an AMD GPU (not given to this container or job)"
            continue
        properties = dict(zip(words[::2], words[1::2], strict=False))
        if int(properties.get("simd_count", 0)):  # A CPU is a node too.
            yield _processor(int(properties.get("gfx_target_version", 0))) + denied


def _processor(version: int) -> str:
    """90010 is gfx90a. An old driver gives no version."""
    major, minor, stepping = version // 10000, version // 100 % 100, version % 100
    return f"gfx{major}{minor:x}{stepping:x}" if version else "an AMD GPU"
