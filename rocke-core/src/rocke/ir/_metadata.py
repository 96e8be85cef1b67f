"""The metadata of an LLVM module: its flags, loop hints and source lines."""

from __future__ import annotations

from collections.abc import Iterable

from rocke.ir._nodes import Location


def _quote(text: str) -> str:
    data = text.encode(errors="replace")
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:02X}" for byte in data) + '"'


class Metadata:
    """Numbers nodes in the order of their first use."""

    def __init__(self, kernel_name: str, flags: Iterable[str], line_tables: str | None) -> None:
        self._nodes: list[str] = []
        self._names: dict[str, str] = {}
        self._flags = [self._shared(flag) for flag in flags]
        self._unit = self._function = ""
        self._attachments: dict[Location | None, str] = {}
        if line_tables:
            self._describe(_quote(kernel_name), line_tables)

    def _describe(self, name: str, kind: str) -> None:
        self._flags.append(self._shared('!{i32 2, !"Debug Info Version", i32 3}'))
        self._flags.append(self._shared('!{i32 7, !"Dwarf Version", i32 4}'))
        file = self._shared(f'!DIFile(filename: {name}, directory: "")')
        self._unit = self._shared(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file}, "
            f"isOptimized: true, emissionKind: {kind})"
        )
        self._function = self._shared(
            f"distinct !DISubprogram(name: {name}, file: {file}, unit: {self._unit}, "
            "type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition)"
        )

    def _shared(self, node: str) -> str:
        if node not in self._names:
            self._names[node] = f"!{len(self._nodes)}"
            self._nodes.append(node)
        return self._names[node]

    def on_function(self) -> str:
        return f" !dbg {self._function}" if self._function else ""

    def on_instruction(self, location: Location | None) -> str:
        if not self._function:
            return ""
        if location not in self._attachments:
            scope, line = self._function, 0
            if location:
                file = self._shared(f'!DIFile(filename: {_quote(location.file)}, directory: "")')
                block = f"!DILexicalBlockFile(scope: {scope}, file: {file}, discriminator: 0)"
                scope, line = self._shared(block), location.line % 2**31
            node = self._shared(f"!DILocation(line: {line}, scope: {scope})")
            self._attachments[location] = f", !dbg {node}"
        return self._attachments[location]

    def on_loop(self) -> str:
        """Authors unroll in Python, so a loop that is left in the IR is meant to stay one."""
        own = len(self._nodes)
        return self._shared(f'distinct !{{!{own}, !{{!"llvm.loop.unroll.disable"}}}}')

    def text(self) -> list[str]:
        named = [f"!llvm.module.flags = !{{{', '.join(self._flags)}}}"]
        if self._unit:
            named.append(f"!llvm.dbg.cu = !{{{self._unit}}}")
        return [*named, *(f"!{index} = {node}" for index, node in enumerate(self._nodes))]
