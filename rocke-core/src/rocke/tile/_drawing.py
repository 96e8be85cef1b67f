"""Draws a layout as SVG: who holds each element, and how often reading it meets a busy bank."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from xml.etree import ElementTree

from rocke._errors import ArgumentError
from rocke.ir import Scalar
from rocke.layout import Layout, Point, combine
from rocke.target import Target
from rocke.tile._addressing import runs
from rocke.tile._banks import plan_access

_MAX_ELEMENTS = 2**16
_WIDTH, _HEIGHT, _MARGIN, _HEADING = 40, 16, 12, 28

_Cell = Callable[[Point], tuple[str, str]]
"""An element's text and colour."""


def draw(
    held: Layout,
    *,
    title: str = "",
    shared: tuple[Layout, Scalar, Target] | None = None,
) -> str:
    """The lane and the register that hold each element of a tile of two axes.

    With `shared`, the tile's layout there with its type and the target, also each element's bank,
    in red where the read of it conflicts.
    """
    if len(held.shape) != 2 or held.offset:
        raise ArgumentError(
            f"only a tile of two axes in registers is drawn, not {dict(held.shape)}"
        )
    (_, rows), (_, columns) = held.shape.items()
    if rows * columns > _MAX_ELEMENTS:
        raise ArgumentError(f"{rows * columns} elements > {_MAX_ELEMENTS} cap; draw a smaller tile")

    panels = [_holders(held, title), *([_banks(held, *shared)] if shared else [])]
    step = _HEADING + rows * _HEIGHT + _MARGIN
    size = {
        "width": str(max(900, columns * _WIDTH + 2 * _MARGIN)),
        "height": str(len(panels) * step),
    }
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    svg.set("font-family", "monospace")
    ElementTree.SubElement(svg, "rect", size, fill="white")
    for index, (heading, cell) in enumerate(panels):
        group = ElementTree.SubElement(svg, "g", transform=f"translate({_MARGIN} {index * step})")
        _text(group, 0, _HEADING - 9, heading, 13)
        for row, column in itertools.product(range(rows), range(columns)):
            label, colour = cell(Point(**dict(zip(held.shape, (row, column), strict=True))))
            x, y = column * _WIDTH, _HEADING + row * _HEIGHT
            box = {"x": x, "y": y, "width": _WIDTH - 1, "height": _HEIGHT - 1, "fill": colour}
            ElementTree.SubElement(group, "rect", {key: str(value) for key, value in box.items()})
            _text(group, x + 2, y + _HEIGHT - 5, label, 9)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _text(parent: ElementTree.Element, x: int, y: int, text: str, size: int) -> None:
    element = ElementTree.SubElement(parent, "text", {"font-size": str(size)}, x=str(x), y=str(y))
    element.text = "".join(character if character.isprintable() else "?" for character in text)


def _threads(held: Layout) -> list[tuple[int, int]]:
    return list(itertools.product(range(1 << len(held.wave)), range(1 << len(held.lane))))


def _holders(held: Layout, title: str) -> tuple[str, _Cell]:
    """Of the threads that hold copies, the first."""
    cells: dict[Point, tuple[str, str]] = {}
    for (wave, lane), register in itertools.product(_threads(held), range(len(held.elements))):
        label = f"{wave << len(held.lane) | lane}.{register}"
        colour = f"hsl({lane * 137 % 360}, 70%, {88 - wave % 2 * 12}%)"
        cells.setdefault(held.element(register, lane, wave), (label, colour))
    rows, columns = held.shape
    return (
        f"{title}{': ' * bool(title)}thread.register; {rows} down, {columns} across",
        cells.__getitem__,
    )


def _banks(held: Layout, shared: Layout, dtype: Scalar, target: Target) -> tuple[str, _Cell]:
    addressed, bits, _ = plan_access(shared, held, dtype, target.transpose_atoms)
    size, banks = max(4, dtype.bytes << len(bits)), target.banks.banks
    rule = target.banks.read[size]

    def word(point: Point) -> int:
        return shared.padded(shared.offset_of(point)) * dtype.bytes // 4

    ways: dict[Point, int] = {}
    for (wave, lane), run in itertools.product(_threads(held), runs(addressed, bits)):
        phase = (lane ^ combine(rule, member) for member in range(1 << len(rule)))
        words = {word(addressed.element(run[0], other, wave)) for other in phase}
        busy = Counter(at % banks for at in words)[
            word(addressed.element(run[0], lane, wave)) % banks
        ]
        for register in run:
            point = addressed.element(register, lane, wave)
            ways[point] = max(busy, ways.get(point, 1))

    def cell(point: Point) -> tuple[str, str]:
        is_free = ways[point] == 1
        return f"{word(point) % banks}", "hsl(120, 45%, 88%)" if is_free else "hsl(0, 85%, 76%)"

    worst = max(ways.values())
    verdict = f"up to {worst}-way bank conflicts, in red" if worst > 1 else "no bank conflicts"
    return f"bank on {target.name}; reads of {size} bytes have {verdict}", cell
