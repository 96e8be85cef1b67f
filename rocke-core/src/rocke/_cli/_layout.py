"""`rocke layout`: draws an atom's or a tile's operand."""

from __future__ import annotations

import re
from pathlib import Path

import click

from rocke._cli._output import write_file
from rocke._errors import ArgumentError, choices
from rocke._runtime._devices import get_target
from rocke.layout import span
from rocke.target import MmaAtom, SharedMmaAtom
from rocke.tile import Mma, dense, draw, padded, swizzled


@click.command()
@click.option("--arch", help="By default the local GPU's, or else the default target.")
@click.option("--atom", "wanted", default="", help="A matrix instruction, or a part of its name.")
@click.option("--operand", type=click.Choice(["a", "b", "acc"], case_sensitive=False), default="a")
@click.option("--tile", metavar="MxNxK", help="A product of many atoms. By default just one.")
@click.option("--waves", metavar="MxN", help="Into how many parts the waves divide the tile.")
@click.option(
    "--banks",
    type=click.Choice(["plain", "swizzled", "padded"], case_sensitive=False),
    default="plain",
    help="How a or b lies in shared memory, in rows along K.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A file.")
def layout(
    arch: str | None,
    wanted: str,
    operand: str,
    tile: str | None,
    waves: str | None,
    banks: str,
    output: Path | None,
) -> None:
    """Draw which thread holds each element, and the bank conflicts of reading it, as SVG."""
    if operand == "acc" and banks != "plain":
        raise ArgumentError("--banks is for the operands a and b; acc is not in shared memory")
    target = get_target(arch)
    atoms: list[MmaAtom | SharedMmaAtom] = [*target.mma_atoms, *target.shared_mma_atoms]
    atoms += target.scaled_mma_atoms
    if not (atom := next((each for each in atoms if wanted.lower() in each.name.lower()), None)):
        remedy = choices(wanted, (each.name for each in atoms))
        raise ArgumentError(f"{target.name} has no atom {wanted!r}; {remedy}")
    shape = _sizes("--tile", tile, "mnk", atom.shape)
    parts = _sizes("--waves", waves, "mn", (1 << len(atom.acc.wave), 1))
    (along,) = atom.acc.register[0]
    mma, shared = Mma(atom, shape, parts, over="k", along=along), None
    if mma.threads > target.max_threads:
        raise ArgumentError(f"{mma.threads} threads > {target.max_threads} cap on {target.name}")
    held = mma.sums if operand == "acc" else mma.operand("m" if operand == "a" else "n")
    if operand != "acc":
        stored = dense(held.shape, "k")
        if banks == "swizzled":
            stored = swizzled(held.shape, "k", atom.dtype, target, reads=[held])
        elif banks == "padded":
            stored = padded(stored, span(shape["k"]), atom.dtype, target, held)
        shared = stored, atom.dtype, target
    svg = draw(held, title=f"{operand} of {atom.name}", shared=shared)
    if output:
        write_file(output, svg.encode())
    else:
        click.echo(svg, nl=False)


def _sizes(option: str, text: str | None, axes: str, default: tuple[int, ...]) -> dict[str, int]:
    words = list(map(str, default)) if text is None else re.split(r"\s*[xX,]\s*", text.strip())
    if len(words) != len(axes) or not all(re.fullmatch(r"[1-9][0-9]{0,3}", w) for w in words):
        raise ArgumentError(f"{option} is {text!r}; pass {'x'.join(axes.upper())}, each 1 to 9999")
    return dict(zip(axes, map(int, words), strict=True))
