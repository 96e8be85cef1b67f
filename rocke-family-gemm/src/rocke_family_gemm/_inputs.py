"""The epilogue's inputs: which there are, and how each may be spread over C.

A request lists those that it has, each with its kind: `"bias:fp32,y0:bf16_row"`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from rocke.expr import Expr, field
from rocke.family import is_one_of

DTYPES = ("fp32", "fp16", "bf16")
NUMBER = "number"
"""The kind of an input that is no array, but an argument of the kernel."""

SPREADS = {"tensor": "", "row": "m", "column": "n", "element": "mn"}
"""The axes along which an input varies: `row` has one value for each row."""

FORMULA_INPUTS = ("y0", "y1", "y2", "y3")
SCALES = {"scale_a": "m", "scale_b": "n"}
"""The scales of A and B, with the axis that each shares with C."""
LEAST_AXES = {"bias": "n", "output_scale": "", "residual": "mn"}
LEAST_AXES |= dict.fromkeys((*FORMULA_INPUTS, *SCALES), "")
"""Every input, and the axes that it is taken to vary along even where it does not."""

BEFORE_ACTIVATION = ("bias", *SCALES)
"""The inputs that come before the activation. With a gate, they are as wide as B, not as C."""

E8M0 = "float8_e8m0fnu"
BLOCKS = (("fp32", 1, 128), ("fp32", 128, 128), (E8M0, 1, 32))
"""The scales that vary along K: their type, and a block's rows of A (columns of B) and its K."""

GATED = "gated_silu"
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", GATED)

STORE_PATHS = ("default", "cshuffle", "engine")
"""What `epilogue` can be in a spec. In a request it is a formula."""


class Kind(NamedTuple):
    """An input's type and axes. Only a scale has a `block`: the rows and the K of one value.

    With `by_halves`, the gate's and the up's columns of B each begin a new block.
    """

    dtype: str
    axes: str
    block: tuple[int, ...] = ()
    by_halves: bool = False

    def blocks_along(self, length: Any) -> Any:
        """How many blocks cover so many rows: a number, an expression or a kernel's value."""
        parts, rows = 1 + self.by_halves, self.block[0]
        return (length // parts + (rows - 1)) // rows * parts


def _kinds(least: str) -> dict[str, Kind]:
    spreads = {f"_{name}": axes for name, axes in SPREADS.items() if {*axes} > {*least}}
    arrays = {
        dtype + suffix: Kind(dtype, axes)
        for suffix, axes in {"": least, **spreads}.items()
        for dtype in DTYPES
    }
    return {**arrays, NUMBER: Kind(NUMBER, "")}


def _scale_kinds(axis: str) -> dict[str, Kind]:
    """A scale's kinds. A block is named as it lies: `fp32_1x128` in A, but `fp32_128x1` in B."""
    kinds = {word: kind for word, kind in _kinds("").items() if kind.axes in ("", axis)}
    for dtype, *block in BLOCKS:
        rows, columns = block if axis == "m" else block[::-1]
        word = f"{'e8m0' if dtype == E8M0 else dtype}_{rows}x{columns}"
        kinds[word] = Kind(dtype, f"{axis}k", tuple(block))
        if axis == "n" and columns > 1:
            kinds[f"{word}_halves"] = kinds[word]._replace(by_halves=True)
    return kinds


KINDS: Mapping[str, Mapping[str, Kind]] = {
    name: _scale_kinds(SCALES[name]) if name in SCALES else _kinds(least)
    for name, least in LEAST_AXES.items()
}
"""Each input's kinds, by the words that stand for them. The first is the default."""


def read_inputs(text: str | None) -> dict[str, Kind]:
    """The kind of each input in a request's or a spec's list, such as `"bias:fp32,y0:bf16"`."""
    items = (item.split(":") for item in text.split(",")) if text else ()
    return {name: KINDS[name][word] for name, word in items}


def alike_in_one_row(name: str, kind: Kind) -> list[str]:
    """The kinds of that input which an array for one row cannot tell from this one."""

    def in_a_row(kind: Kind) -> Kind:
        block = kind.block[1:] if "m" in kind.axes else kind.block
        return kind._replace(axes=kind.axes.replace("m", ""), block=block)

    return [word for word, each in KINDS[name].items() if in_a_row(each) == in_a_row(kind)]


def match_in_one_row(inputs: Mapping[str, Kind]) -> Expr:
    """Whether a request's inputs are these, but for how they vary from row to row."""
    words = {x: alike_in_one_row(x, inputs[x]) if x in inputs else [""] for x in KINDS}
    return functools.reduce(
        operator.and_, (is_one_of(field(f"inputs.{x}"), words[x]) for x in KINDS)
    )
