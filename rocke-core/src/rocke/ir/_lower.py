"""Lowers verified IR to LLVM IR text: control flow by hand, and every other op by its template.

No intrinsic is declared. LLVM's parser declares those that it knows and rejects the others,
where a declared misspelling would compile into a call of an undefined function.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rocke.ir._dialect import Dialect
from rocke.ir._metadata import Metadata
from rocke.ir._nodes import KernelDef, Op, Region, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._types import Pointer, Token, Type, Vector, element_of


def lower(
    kernel: KernelDef, ops: Mapping[str, OpDef], dialect: Dialect, flavor: str, *, lines: bool
) -> str:
    """The LLVM module of `kernel`, with a table of source `lines` if asked."""
    spelling = dialect.flavors[flavor]
    metadata = Metadata(kernel.name, dialect.module_flags, dialect.line_tables if lines else None)
    function = _Function(ops, dialect, flavor, metadata)
    parameters = ", ".join(function.parameter(*parameter) for parameter in kernel.parameters)
    function.label("entry")
    function.block(kernel.ops)
    attributes = spelling.kernel_attributes.replace("$threads", str(kernel.threads))
    attributes = " ".join([attributes, *function.attributes])
    module = [
        f'target datalayout = "{spelling.datalayout}"',
        f'target triple = "{dialect.triple}"',
        "",
        *function.globals,
        f"define {dialect.calling_convention} void @{kernel.name}({parameters}) #0"
        f"{metadata.on_function()} {{",
        *function.body,
        "  ret void",
        "}",
        "",
        f"attributes #0 = {{ {attributes} }}",
        "",
        *metadata.text(),
    ]
    return "\n".join(module) + "\n"


def _data(values: Iterable[SSAValue]) -> list[SSAValue]:
    return [value for value in values if not isinstance(value.type, Token)]


def _constant(type: Type, value: int) -> str:
    element = element_of(type)
    assert element
    if value == 0 and (isinstance(type, Vector) or element.kind == "float"):
        return "zeroinitializer"
    if element.kind == "float":
        text = f"bitcast (i{element.bits} u0x{value:X} to {element.llvm})"
    else:
        text = str(value) if element.bits > 1 else ("false", "true")[value]
    return f"splat ({element.llvm} {text})" if isinstance(type, Vector) else text


class _Function:
    def __init__(
        self, ops: Mapping[str, OpDef], dialect: Dialect, flavor: str, metadata: Metadata
    ) -> None:
        self.globals: list[str] = []
        self.body: list[str] = []
        self.attributes: list[str] = []
        self._ops = ops
        self._dialect = dialect
        self._flavor = flavor
        self._type = dialect.spell
        self._metadata = metadata
        self._names: dict[SSAValue, str] = {}
        self._count = 0
        self._label = ""

    def parameter(self, name: str, value: SSAValue) -> str:
        self._names[value] = f"%arg.{name}"
        space = value.type.space if isinstance(value.type, Pointer) else ""
        extra = self._dialect.parameter_attributes.get(space)
        return " ".join(filter(None, (self._type(value.type), extra, f"%arg.{name}")))

    def label(self, name: str) -> None:
        self.body.append(f"{name}:")
        self._label = name

    def block(self, ops: Iterable[Op]) -> None:
        for op in ops:
            match op.name:
                case "const":
                    self._names[op.results[0]] = _constant(op.results[0].type, op.integer("value"))
                case "shared_alloc":
                    self._allocate(op)
                case "for":
                    self._loop(op)
                case "while":
                    self._while(op)
                case "if":
                    self._branch(op)
                case "yield":
                    pass
                case _:
                    self._expand(op)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _define(self, values: Iterable[SSAValue]) -> None:
        for value in _data(values):
            self._names[value] = self._fresh("%v")

    def _emit(self, op: Op, *instructions: str) -> None:
        for instruction in instructions:
            self.body.append(f"  {instruction}{self._metadata.on_instruction(op.location)}")

    def _allocate(self, op: Op) -> None:
        name = self._names[op.results[0]] = f"@shared.{len(self.globals)}"
        self.globals.append(
            f"{name} = internal addrspace({self._dialect.address_spaces['shared']}) global "
            f"[{op.integer('bytes')} x i8] undef, align {op.integer('align')}"
        )

    def _expand(self, op: Op) -> None:
        self._define(op.results)
        declared, temporary = self._ops[op.name], functools.partial(self._fresh, "%t")
        lines = self._dialect.expand(op, declared, self._flavor, self._names, temporary)
        if op.name in ("cluster", "register_limit"):
            self.attributes += lines
        else:
            self._emit(op, *lines)

    def _phis(
        self, values: Sequence[SSAValue], *edges: tuple[Sequence[SSAValue], str]
    ) -> Iterator[str]:
        for index, value in enumerate(values):
            if not isinstance(value.type, Token):
                sources = (f"[ {self._names[given[index]]}, %{at} ]" for given, at in edges)
                yield f"  {self._names[value]} = phi {self._type(value.type)} {', '.join(sources)}"

    def _loop(self, op: Op) -> None:
        region, name, before = op.regions[0], self._fresh("loop"), self._label
        start, stop, step = op.operands[:3]
        self._define(region.arguments)
        counter = f"{self._type(start.type)} {self._names[region.arguments[0]]}"
        following = SSAValue(start.type)
        self._names[following] = f"%{name}.next"

        self._emit(op, f"br label %{name}")
        self.label(name)
        place = len(self.body)
        self._emit(
            op,
            f"%{name}.more = icmp slt {counter}, {self._names[stop]}",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.end",
        )
        self.label(f"{name}.body")
        self.block(region.ops)
        self._emit(
            op,
            f"%{name}.next = add nsw {counter}, {self._names[step]}",
            f"br label %{name}, !llvm.loop {self._metadata.on_loop()}",
        )
        self.body[place:place] = self._phis(
            region.arguments,
            ((start, *op.initial), before),
            ((following, *region.yielded), self._label),
        )
        self._leave(op, name)

    def _while(self, op: Op) -> None:
        region, name, before = op.regions[0], self._fresh("while"), self._label
        self._define(region.arguments)
        more = self._names[region.arguments[0]]

        self._emit(op, f"br label %{name}")
        self.label(name)
        place = len(self.body)
        self._emit(op, f"br i1 {more}, label %{name}.body, label %{name}.end")
        self.label(f"{name}.body")
        self.block(region.ops)
        self._emit(op, f"br label %{name}, !llvm.loop {self._metadata.on_loop()}")
        edges = (op.initial, before), (region.yielded, self._label)
        self.body[place:place] = self._phis(region.arguments, *edges)
        self._leave(op, name)

    def _leave(self, loop: Op, name: str) -> None:
        self.label(f"{name}.end")
        for result, argument in zip(_data(loop.results), _data(loop.carried), strict=True):
            self._names[result] = self._names[argument]

    def _branch(self, op: Op) -> None:
        name = self._fresh("if")

        def arm(region: Region, label: str) -> tuple[Sequence[SSAValue], str]:
            self.label(f"{name}.{label}")
            self.block(region.ops)
            self._emit(op, f"br label %{name}.end")
            return region.yielded, self._label

        condition = self._names[op.operands[0]]
        self._emit(op, f"br i1 {condition}, label %{name}.then, label %{name}.else")
        edges = arm(op.regions[0], "then"), arm(op.regions[1], "else")
        self.label(f"{name}.end")
        self._define(op.results)
        self.body += self._phis(op.results, *edges)
