"""A graph as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from rocke._trace import _nodes as nodes
from rocke._trace._nodes import Block, Node


def _name(node: Node) -> str:
    match node:
        case nodes.Constant():
            return repr(node.value)
        case nodes.Parameter():
            return node.name
        case nodes.Coordinates():
            return f"arange({_sizes(node)})"
    return f"%{node.number}"


def _sizes(node: Node) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in node.shape.items())


def _indices(node: nodes.Access) -> Iterator[str]:
    for axis in node.tensor.axes:
        index = _name(node.gathers.get(axis) or node.starts[axis])
        yield f"{index} + {node.ranges[axis]}" if axis in node.ranges else index


def _operation(node: Node) -> str:
    operands, name = list(map(_name, node.operands)), type(node).__name__.lower()
    if isinstance(node, nodes.Access):
        operands.insert(0, f"{node.tensor.name}[{', '.join(_indices(node))}]")
        operands += (f"{axis} < {_name(count)}" for axis, count in node.limits)
        operands += [f"mask={_name(node.mask)}"] if node.mask else []
        operands.append(f"width={node.width}")
    if isinstance(node, nodes.Store) and node.atomic:
        name = f"atomic_{node.atomic}"
    elif isinstance(node, nodes.Map | nodes.Call):
        name = node.name.removesuffix("()")
    elif isinstance(node, nodes.Loop) and node.pipelining:
        name = "pipelined"
    return f"{name}({', '.join(operands)})"


def _declared(node: Node) -> str:
    return f"{_name(node)}: {node.dtype}" + (f"[{_sizes(node)}]" if node.shape else "")


def lines(block: Block, indent: str = "") -> Iterator[str]:
    for node in block.nodes:
        results = (
            node.results if isinstance(node, nodes.Call | nodes.Loop | nodes.Branch) else [node]
        )
        is_plain_store = isinstance(node, nodes.Store) and not node.atomic
        left = "" if is_plain_store or not results else f"{', '.join(map(_declared, results))} = "
        yield f"{indent}{left}{_operation(node)}  # {node.location}"
        if isinstance(node, nodes.Loop):
            yield f"{indent}  from({', '.join(_name(x.operands[0]) for x in results)})"
        for number, inner in enumerate(node.blocks, isinstance(node, nodes.Loop)):
            yield from lines(inner, f"{indent}  ")
            yield f"{indent}  yield({', '.join(_name(x.operands[number]) for x in results)})"
