"""Keeps a negated vector clear of a fault in LLVM's selection of AMDGPU instructions.

LLVM negates a double that is made of two words by negating the high word, where that folds into the
`select` that gives the word. It does the same to any other floats that two such words make, and
then only the last of them changes its sign. A fence, which emits nothing, hides the words from it.
The pattern arises during optimisation, so it can only be found after that.
"""

from __future__ import annotations

import re

_NAME = r"%[-\w.$]+"
_NEGATION = re.compile(
    rf"^  (?P<out>{_NAME}) = fneg (?P<type><(?P<count>\d+) x (?P<element>\w+)>) (?P<a>{_NAME})",
    re.M,
)
_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_MOVES = ("bitcast", "shufflevector", "insertelement", "extractelement", "freeze")


def fenced(optimized: str) -> str | None:
    """The LLVM IR with a fence before each negation that is at risk, or None if none is."""
    if not _NEGATION.search(optimized):
        return None
    definitions = dict(re.findall(rf"^  ({_NAME}) = (.*)", optimized, re.M))
    declarations = set[str]()

    def fence(found: re.Match[str]) -> str:
        out, type, a = found["out"], found["type"], found["a"]
        if not _is_of_selected_words(a, definitions):
            return found[0]
        name = f"@llvm.arithmetic.fence.v{found['count']}{_SUFFIXES[found['element']]}"
        declarations.add(f"declare {type} {name}({type})\n")
        own = f"%fenced.{out[1:]}"
        return f"  {own} = call {type} {name}({type} {a})\n  {out} = fneg {type} {own}"

    repaired = _NEGATION.sub(fence, optimized)
    return repaired + "".join(sorted(declarations)) if declarations else None


def _is_of_selected_words(value: str, definitions: dict[str, str]) -> bool:
    """Whether any of its bits come from a `select` of integers, and are only moved after that."""
    left, seen = [value], {value}
    while left:
        definition = definitions.get(left.pop(), "")
        if re.match(r"select [^,]*, (<\d+ x )?i\d", definition):
            return True
        if definition.startswith(_MOVES):
            left += (operands := {*re.findall(_NAME, definition)} - seen)
            seen |= operands
    return False
