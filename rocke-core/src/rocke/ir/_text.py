"""The IR's text form. One syntax serves every op, so reading it needs no declarations.

rocke.ir 1
kernel "scale" threads 64 ("x" %0: ptr<global>, "n" %1: i32) {
  %2: i32 = const[value = 0]() at "scale.py" 7
  ...
  %9: f32 = for(%2, %1, %3, %4) (%5: i32, %6: f32) {
    yield(%8)
  }
}
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

from rocke._errors import IRError
from rocke.ir._nodes import (
    MAX_DEPTH,
    Attribute,
    KernelDef,
    Location,
    Op,
    Parameter,
    Region,
    SSAValue,
)
from rocke.ir._types import parse_type

VERSION = 1
MAX_TEXT_LENGTH = 64 * 2**20

_Item = TypeVar("_Item")


def serialize(kernel: KernelDef, *, locations: bool = True) -> str:
    """The text of `kernel`. `parse` reads it back to a kernel with the same text."""
    names, spelt, lines = _Names(), functools.cache(str), [f"rocke.ir {VERSION}"]

    @functools.cache
    def place(location: Location | None) -> str:
        return f" at {json.dumps(location.file)} {location.line}" if locations and location else ""

    def declare(values: Iterable[SSAValue]) -> str:
        return ", ".join([f"{names[value]}: {spelt(value.type)}" for value in values])

    def write(ops: Iterable[Op], indent: str) -> None:
        for op in ops:
            line = f"{declare(op.results)} = {op.name}" if op.results else op.name
            if op.attributes:
                pairs = sorted(op.attributes.items())
                line += f"[{', '.join([f'{key} = {_json(value)}' for key, value in pairs])}]"
            line += f"({', '.join(map(names.__getitem__, op.operands))}){place(op.location)}"
            for region in op.regions:
                lines.append(f"{indent}{line} ({declare(region.arguments)}) {{")
                write(region.ops, indent + "  ")
                line = "}"
            lines.append(indent + line)

    parameters = ", ".join(f"{json.dumps(n)} {declare([value])}" for n, value in kernel.parameters)
    lines.append(f"kernel {json.dumps(kernel.name)} threads {kernel.threads} ({parameters}) {{")
    write(kernel.ops, "  ")
    return "\n".join([*lines, "}\n"])


class _Names(dict[SSAValue, str]):
    """Numbers values as they are met."""

    def __missing__(self, value: SSAValue) -> str:
        return self.setdefault(value, f"%{len(self)}")


def _json(attribute: Attribute) -> str:
    return str(attribute) if type(attribute) is int else json.dumps(attribute)


def parse(text: str) -> KernelDef:
    """Read a kernel. Spacing, line ends, a byte-order mark and `//` comments do not matter.

    This checks the syntax and the names of values; `verify` checks the rest.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise IRError(f"the IR has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}")
    return _Parser(text.removeprefix("\ufeff")).kernel()


_TOKEN = re.compile(
    r"""(?:\s++|//[^\r\n]*+)*+
        (?: (?P<value>%[\w.]+) | (?P<integer>-?\d+) | (?P<word>[A-Za-z_][\w.]*(?:<\w*>)?)
          | (?P<string>"(?:[^"\\\n]|\\.)*+") | (?P<end>\Z) | (?P<mark>\S) )""",
    re.VERBOSE | re.ASCII,
)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._values: dict[str, SSAValue] = {}
        self._start = self._previous = self._end = 0
        self._kind = self._token = ""
        self._advance()

    def kernel(self) -> KernelDef:
        self._expect("rocke.ir")
        if (version := self._integer()) != VERSION:
            self._fail(f"this is IR version {version}, and this rocKE reads {VERSION}; upgrade it")
        self._expect("kernel")
        name = self._string()
        self._expect("threads")
        threads = self._integer()
        parameters = self._list("(", ")", lambda: Parameter(self._string(), self._declaration()))
        ops = self._block(0)
        self._take("end", "the end of the text")
        return KernelDef(name, threads, parameters, ops)

    def _block(self, depth: int) -> tuple[Op, ...]:
        self._expect("{")
        if depth > MAX_DEPTH:
            self._fail(f"loops and branches nest more than {MAX_DEPTH} deep")
        ops = []
        while not self._accept("}"):
            ops.append(self._op(depth))
        return tuple(ops)

    def _op(self, depth: int) -> Op:
        results = []
        if self._kind == "value":
            results.append(self._declaration())
            while self._accept(","):
                results.append(self._declaration())
            self._expect("=")
        name = self._take("word", "an op")
        pairs = self._list("[", "]", self._attribute) if self._token == "[" else ()
        if len(dict(pairs)) != len(pairs):
            self._fail(f"an attribute of {name} is given twice")
        operands = self._list("(", ")", self._use)
        location = Location(self._string(), self._integer()) if self._accept("at") else None
        regions = []
        while self._token == "(":
            regions.append(Region(self._list("(", ")", self._declaration), self._block(depth + 1)))
        return Op(name, operands, tuple(results), dict(pairs), tuple(regions), location)

    def _attribute(self) -> tuple[str, Attribute]:
        name = self._take("word", "an attribute")
        self._expect("=")
        if self._token == "[":
            return name, self._list("[", "]", self._integer)
        return name, self._string() if self._kind == "string" else self._integer()

    def _declaration(self) -> SSAValue:
        name = self._take("value", "a value")
        if name in self._values:
            self._fail(f"{name} is defined twice")
        self._expect(":")
        spelling = self._take("word", "a type")
        try:
            self._values[name] = SSAValue(parse_type(spelling))
        except IRError as error:
            self._fail(str(error))
        return self._values[name]

    def _use(self) -> SSAValue:
        name = self._take("value", "a value")
        if name not in self._values:
            self._fail(f"{name} is not defined")
        return self._values[name]

    def _list(self, opening: str, closing: str, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        self._expect(opening)
        items: list[_Item] = []
        while not self._accept(closing):
            if items:
                self._expect(",")
            items.append(item())
        return tuple(items)

    def _integer(self) -> int:
        digits = self._take("integer", "an integer")
        if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
            self._fail("an integer has more than 64 bits")
        return int(digits)

    def _string(self) -> str:
        try:
            return str(json.loads(self._take("string", "a quoted string")))
        except json.JSONDecodeError:
            self._fail("bad string: it has a wrong escape or a control character")

    def _accept(self, token: str) -> bool:
        if found := self._token == token:
            self._advance()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._unexpected(repr(token))

    def _take(self, kind: str, what: str) -> str:
        if self._kind != kind:
            self._unexpected(what)
        token = self._token
        self._advance()
        return token

    def _advance(self) -> None:
        match = _TOKEN.match(self._text, self._end)
        assert match and match.lastgroup
        self._kind, self._token = match.lastgroup, match[match.lastgroup]
        self._previous = self._start
        self._start, self._end = match.span(match.lastgroup)

    def _unexpected(self, expected: str) -> NoReturn:
        self._previous = self._start
        found = ascii(self._token[:40]) if self._token else "the end of the text"
        self._fail(f"expected {expected}, found {found}")

    def _fail(self, message: str) -> NoReturn:
        lines = re.split(r"\r\n?|\n", self._text[: self._previous])
        raise IRError(f"line {len(lines)}, column {len(lines[-1]) + 1}: {message}")
