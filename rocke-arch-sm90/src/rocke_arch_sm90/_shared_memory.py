"""Shared memory in PTX. Most drivers before CUDA 13 allow only 48 KiB of it to be static.

So a kernel's arrays become parts of one dynamic array, and a comment tells the launcher its size.
"""

from __future__ import annotations

import re

_ARRAY = re.compile(  # or a scalar, which LLVM makes of an array that is used as one
    r"^\s*\.shared \.align (\d+) \.[bfsu](\d+) ([\w$]+)(?:\[(\d+)\])?;\n", re.MULTILINE
)
_SIZE = re.compile(rb"^// dynamic shared memory: (\d+) bytes$", re.MULTILINE)
_POOL = "shared_$_pool"
_GRAIN = 16


def make_dynamic(ptx: str) -> str:
    arrays = sorted(_ARRAY.findall(ptx), key=lambda array: -int(array[0]))
    if not arrays:
        return ptx
    ptx, end = _ARRAY.sub("", ptx), 0
    for alignment, bits, name, count in arrays:
        start = end + -end % int(alignment)
        ptx = re.sub(rf"(?<![\w$]){re.escape(name)}(?![\w$])", f"{_POOL}+{start}", ptx)
        end = start + int(count or 1) * int(bits) // 8
    declaration = (
        f"// dynamic shared memory: {end + -end % _GRAIN} bytes\n"
        f".extern .shared .align {arrays[0][0]} .b8 {_POOL}[];\n"
    )
    return re.sub(r"(?m)^\.address_size 64\n", lambda line: line[0] + declaration, ptx, count=1)


def dynamic_bytes(ptx: bytes) -> int:
    return int(found[1]) if (found := _SIZE.search(ptx)) else 0
