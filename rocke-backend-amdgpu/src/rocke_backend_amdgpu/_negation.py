"""Keeps a negated vector clear of a fault in LLVM's selection of AMDGPU instructions.

LLVM negates a double that is made of two words by negating the high word, where that folds into the
`select` that gives the word. It does the same to a vector of floats that such words make, and then
only the last word changes its sign. It makes negations of its own, as from `x * -1`, so this runs
after it has optimised. `cpp/src/rocm/negation.cpp` gives the same text.
"""

from __future__ import annotations

import re

_NEGATION = re.compile(
    r"^  %(?P<out>\S+) = fneg [a-z ]*(?P<type><(?P<count>\d+) x (?P<element>\w+)>) "
    r"(?P<a>%[^,\s]+)(?P<metadata>.*)",
    re.M,
)


def with_scalar_negations(optimized: str) -> str:
    """The LLVM IR, with each vector negated element by element."""
    return _NEGATION.sub(_scalarised, optimized)


def _scalarised(found: re.Match[str]) -> str:
    out, type, count, element, a, metadata = found.groups()
    lines, so_far = [], "poison"
    for index in range(int(count)):
        own = f"%negation.{out}.{index}"
        result = f"%{out}" if index == int(count) - 1 else own
        lines += [
            f"  {own}.a = extractelement {type} {a}, i32 {index}",
            f"  {own}.b = fneg {element} {own}.a{metadata}",
            f"  {result} = insertelement {type} {so_far}, {element} {own}.b, i32 {index}",
        ]
        so_far = result
    return "\n".join(lines)
