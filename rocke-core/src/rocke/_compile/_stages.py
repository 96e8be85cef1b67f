"""A kernel's text at each stage of its compiling, for its author to read."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rocke._compile._lowering import lower_kernel, passes
from rocke._errors import ArgumentError
from rocke.ir import KernelDef, optimize, serialize
from rocke.plugin import Toolchain
from rocke.target import Target

_SUFFIXES = {"llvm": ".ll", "assembly": ".s"}


def dump_folder() -> str:
    return os.environ.get("ROCKE_DUMP_IR", "")


def stages(
    kernel: KernelDef, target: Target, toolchain: Toolchain, flavor: str
) -> Iterator[tuple[str, str]]:
    """Each stage's name and text. One is given before the next is made, which may fail."""
    for name, earlier in kernel.history:
        yield name, serialize(earlier) if isinstance(earlier, KernelDef) else str(earlier)
    for name, last in passes(kernel, target):
        yield name, serialize(last)
    yield "simplified", serialize(optimize(last, target.op_table))
    yield "llvm", (llvm_ir := lower_kernel(kernel, target, flavor, lines=True))
    yield "assembly", toolchain.assembly(llvm_ir)


def dump(kernel: KernelDef, target: Target, texts: Iterable[tuple[str, str]]) -> None:
    """Write the stages as numbered files, in a folder of this kernel's own."""
    digest = hashlib.sha256(serialize(kernel).encode()).hexdigest()[:8]
    stem = f"{_plain(kernel.name)}-{_plain(target.name)}-{digest}"
    folder = Path(dump_folder()).expanduser() / stem
    for number, (name, text) in enumerate(texts):
        suffix = _SUFFIXES.get(name, ".ir" if text.startswith("rocke.ir ") else ".txt")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"{number:02}-{_plain(name)}{suffix}"
            path.write_text(text, "utf-8", "backslashreplace")
        except OSError as error:
            raise ArgumentError(f"cannot write to ROCKE_DUMP_IR: {error}") from None


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:120]
