"""The epilogue's inputs: which there are, how each is spread over C, and where it lies.

A request lists those that it has, each with its kind: `"bias:fp32,y0:bf16_row"`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rocke import ArgumentError
from rocke.expr import Expr, Term, ceil_div, field, gcd, maximum, where
from rocke.plugin import Fact, Input, choices
from rocke_family_gemm._formats import is_one_of

DTYPES = ("fp32", "fp16", "bf16")
NUMBER = "number"
"""The kind of an input that is no array, but an argument of the kernel."""

SPREADS = {"tensor": "", "row": "m", "column": "n", "element": "mn"}
"""The axes along which an input varies: `row` has one value for each row."""

OF_FORMULA = ("y0", "y1", "y2", "y3")
SCALES = {"scale_a": "m", "scale_b": "n"}
"""With the axis that each shares with C."""
LEAST_AXES = {"bias": "n", "output_scale": "", "residual": "mn"}
LEAST_AXES |= dict.fromkeys((*OF_FORMULA, *SCALES), "")
"""Every input, and the axes that it is taken to vary along even where it does not."""

OF_SUMS = ("bias", *SCALES)
"""Those that come before the activation. With a gate, they are as wide as B, not as C."""

POWERS = "float8_e8m0fnu"
BLOCKS = (("fp32", 1, 128), ("fp32", 128, 128), (POWERS, 1, 32))
"""The scales that vary along K: their type, and the rows of A (columns of B) and terms of each."""

GATED = "gated_silu"
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", GATED)

STORE_PATHS = ("default", "cshuffle", "engine")
"""What `epilogue` can be in a spec. In a request it is a formula."""

LONGEST_VECTOR = 8
_MOST = 2**62 - 1


class Kind(NamedTuple):
    """Only a scale has a `block`: the rows and the terms that one value is for.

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


class Placement(NamedTuple):
    """Of one input. Strides count elements, and `align` bytes.

    `inc` steps along its one axis. With two, it steps along C's inner axis, and `ld` the other.
    For blocks, it steps along K.
    """

    name: str
    batch_stride: int | None = None
    ld: int | None = None
    inc: int | None = None
    align: int | None = None
    value: float | None = None

    def fields(self) -> dict[str, float | None]:
        """By the names of `PROBLEM`'s inputs."""
        return {f"{field}_{self.name}": getattr(self, field) for field in self._fields[1:]}


def _kinds(least: str) -> dict[str, Kind]:
    spreads = {f"_{name}": axes for name, axes in SPREADS.items() if {*axes} > {*least}}
    arrays = {
        dtype + suffix: Kind(dtype, axes)
        for suffix, axes in {"": least, **spreads}.items()
        for dtype in DTYPES
    }
    return {**arrays, NUMBER: Kind(NUMBER, "")}


def _scale_kinds(axis: str) -> dict[str, Kind]:
    """A block is named as it lies in the operand: `fp32_1x128` for A, but `fp32_128x1` for B."""
    kinds = {word: kind for word, kind in _kinds("").items() if kind.axes in ("", axis)}
    for dtype, *block in BLOCKS:
        rows, columns = block if axis == "m" else block[::-1]
        word = f"{'e8m0' if dtype == POWERS else dtype}_{rows}x{columns}"
        kinds[word] = Kind(dtype, f"{axis}k", tuple(block))
        if axis == "n" and columns > 1:
            kinds[f"{word}_halves"] = kinds[word]._replace(by_halves=True)
    return kinds


KINDS: Mapping[str, Mapping[str, Kind]] = {
    name: _scale_kinds(SCALES[name]) if name in SCALES else _kinds(least)
    for name, least in LEAST_AXES.items()
}
"""For each input, by the word that stands for them. The first is the default."""


def read_inputs(text: object) -> dict[str, Kind]:
    if not isinstance(text, str):
        raise ArgumentError(f"inputs is {text!r:.60}; pass text such as 'bias:fp32,residual:bf16'")
    inputs: dict[str, Kind] = {}
    for item in filter(str.strip, text.split(",")):
        name, _, word = map(str.strip, item.lower().partition(":"))
        if name not in KINDS:
            raise ArgumentError(f"inputs cannot have {name!r:.40}; {choices(name, KINDS)}")
        if (word := word or next(iter(KINDS[name]))) not in KINDS[name]:
            raise ArgumentError(f"{name} cannot be {word!r:.40}; {choices(word, KINDS[name])}")
        if inputs.setdefault(name, KINDS[name][word]) != KINDS[name][word]:
            raise ArgumentError(f"inputs has two kinds of {name}; keep one")
    return dict(sorted(inputs.items()))


def require_gate(inputs: str, activation: str | None) -> None:
    """Only a gate gives B halves."""
    if activation != GATED and any(kind.by_halves for kind in read_inputs(inputs).values()):
        raise ArgumentError(f"scale_b has blocks for each half of b; that needs {GATED}")


def spell_inputs(inputs: Mapping[str, Kind]) -> str:
    """The one spelling of the list, which is also the C runtime's."""
    words = ((name, word, kind) for name in sorted(inputs) for word, kind in KINDS[name].items())
    return ",".join(f"{name}:{word}" for name, word, kind in words if kind == inputs[name])


def _is_one_of(name: str, kinds: Mapping[str, Kind]) -> Expr:
    return is_one_of(f"inputs.{name}", kinds)


def match_in_one_row(inputs: Mapping[str, Kind]) -> Expr:
    """Whether a request's inputs are these, but for how they vary from row to row."""

    def in_a_row(kind: Kind) -> Kind:
        block = kind.block[1:] if "m" in kind.axes else kind.block
        return kind._replace(axes=kind.axes.replace("m", ""), block=block)

    def words(name: str) -> list[str]:
        if name not in inputs:
            return [""]
        return [
            word for word, kind in KINDS[name].items() if in_a_row(kind) == in_a_row(inputs[name])
        ]

    return functools.reduce(operator.and_, (is_one_of(f"inputs.{x}", words(x)) for x in KINDS))


def _terms(name: str) -> Expr:
    """How many one of a scale's values is for, or 0 if it is for all."""
    terms: Term = 0
    for word, kind in KINDS[name].items():
        terms = (
            where(field(f"inputs.{name}") == word, kind.block[1], terms) if kind.block else terms
        )
    return where(field(f"inputs.{name}") == "", 0, terms)


def placement_steps() -> Iterator[Input | Fact]:
    """They follow C's. By default an input is dense, and the batch shares all but `residual`."""
    inner, outer = field("inner_c"), field("outer_c")
    stride = functools.partial(Input, least=-_MOST - 1, most=_MOST)
    vectors: list[Term] = []
    nearness: list[Expr] = []
    for name, kinds in KINDS.items():
        is_stacked = (field("batch") > 1) & (field(f"inputs.{name}") != "")
        dense = where(is_stacked, outer * inner, 0) if name == "residual" else 0
        yield stride(f"batch_stride_{name}", default=dense)
        if name in SCALES:
            yield Fact(f"block_{name}", _terms(name))
        blocks = ceil_div(field("K"), maximum(field(f"block_{name}"), 1))
        yield stride(f"ld_{name}", default=blocks if name in SCALES else inner)
        yield stride(f"inc_{name}", default=1)
        yield Input(f"align_{name}", default=16, least=1 if name in SCALES else 2, most=_MOST)
        yield Input(f"value_{name}", float, 1.0)

        lead, step, aligned = (field(f"{x}_{name}") for x in ("ld", "inc", "align"))
        words = {
            axes: _is_one_of(name, {w: k for w, k in kinds.items() if k.axes == axes})
            for axes in SPREADS.values()
            if axes and any(kind.axes == axes for kind in kinds.values())
        }
        is_matrix = words.get("mn", False)
        is_inner = is_matrix | where(
            field("order_c") == "R", words.get("n", False), words.get("m", False)
        )
        is_fp32 = _is_one_of(name, {w: k for w, k in kinds.items() if k.dtype == "fp32"})
        # A vector of over 16 bytes is read in parts.
        elements = where(aligned % 16 == 0, LONGEST_VECTOR, ceil_div(aligned, where(is_fp32, 4, 2)))
        whole = gcd(elements, where(is_matrix, lead, 0), field(f"batch_stride_{name}"))
        is_absent = field(f"inputs.{name}") == ""
        vectors.append(where(is_absent | ~is_inner, 0, where(step == 1, whole, 1)))
        nearness.append(is_absent | (lead >= 0) & (step >= 0) & (lead + step <= 2**20))

    yield Fact("block_k", maximum(*(field(f"block_{name}") for name in SCALES)))
    has_none = field("inputs") == ""
    yield Fact("vector_inputs", where(has_none, 1, gcd(LONGEST_VECTOR, inner, *vectors)))
    yield Fact("near_inputs", has_none | functools.reduce(operator.and_, nearness))
