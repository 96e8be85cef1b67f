"""A reduction's signature, which sees any axes of an array as `batch`, `rows` and `col`."""

from __future__ import annotations

from typing import Any

from rocke import ArgumentError
from rocke.expr import Condition, ceil_div, maximum, minimum, where
from rocke.family import (
    Binding,
    Constant,
    DType,
    In,
    Option,
    Out,
    Scratch,
    Signature,
    Size,
    Word,
    choice,
    is_one_of,
    merge_leading,
    read_integer,
)
from rocke.plugin import Tensor
from rocke.rows import FLOATS

INTEGERS = ("int32", "int64")
POWERS = choice(*(1 << bit for bit in range(16)))
LINE_BYTES = 128
_LONGEST_BYTES = 64 * 1024
"""The largest tile. A further kernel costs more than a large workgroup that finds no index."""
MOST_PARTS = 4096
"""The partial results that one tile of a later kernel combines."""


class ReduceRequest(Signature, arguments="input"):
    """Sums, means, products and extremes along the last axis, or along the axes `dim`."""

    op = Word(("sum", "mean", "prod", "max", "min"), help="sum, mean, prod, max or min")
    dim = Option(tuple)
    keepdim = Option(bool)
    return_values = Option(bool)
    return_indices = Option(bool)
    batch = Size(1)
    col = Size(at_most=2**35)
    x = In("batch rows col", dtypes=(*FLOATS, *INTEGERS), keyword="input")
    _picks, _is_integer = is_one_of(op, ("max", "min")), is_one_of(x.dtype, INTEGERS)
    out_dtype = DType(x.dtypes, where(_is_integer & ~_picks, "int64", x.dtype), option=True)
    values = Out("batch rows", dtype=out_dtype, optional=True, vectors=False)
    indices = Out("batch rows", dtype="int64", optional=True, vectors=False)

    has_result = Condition(values.is_given | indices.is_given, "ask for values or indices")
    has_element = Condition(
        ~_picks | (col > 0), "the {op} of an axis with no elements is undefined"
    )
    has_place = Condition(_picks | ~indices.is_given, "a {op} has no indices")
    has_fraction = Condition(
        (op != "mean") | is_one_of(out_dtype, FLOATS),
        "a mean cannot be {out_dtype}; pass a floating-point dtype",
    )

    # A tile takes `chunk` columns. Where rows are neighbours, it takes a cache line of those.
    is_by_rows = (x.stride("rows") == 1) & (x.stride("col") != 1) & (col <= 2**30)
    _itemsize: Any = x.itemsize
    line = where(is_by_rows, minimum(POWERS.at_least(x.size("rows")), LINE_BYTES // _itemsize), 1)
    _is_heavy = indices.is_given & ~is_by_rows & (col > _LONGEST_BYTES // 2 // _itemsize)
    _most = _LONGEST_BYTES // _itemsize // where(_is_heavy, 4, line)
    chunk = Constant(POWERS.at_least(maximum(minimum(col, _most), 2)), at_least=2, hidden=True)
    parts = ceil_div(col, chunk)
    last_parts = ceil_div(parts, MOST_PARTS)
    _wide = where(is_one_of(out_dtype, FLOATS), "fp32", out_dtype)
    wide_dtype = DType(("fp32", *INTEGERS), _wide, hidden=True)
    is_wide = Condition(wide_dtype == _wide, "{out_dtype} is not computed in {wide_dtype}")
    part_values = Scratch("parts batch rows", dtype=wide_dtype, whole=True, vectors=False)
    part_indices = Scratch("parts batch rows", dtype="int64", whole=True, vectors=False)
    last_values = Scratch("last_parts batch rows", dtype=wide_dtype, whole=True, vectors=False)
    last_indices = Scratch("last_parts batch rows", dtype="int64", whole=True, vectors=False)

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """An empty `dim` is every axis. With no output passed or asked for, it gives `values`."""
        x, given = call.array("x"), call.given
        reduced = _axes(given.get("dim", -1), len(x.shape))
        kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
        picks = call.fields.get("op") in ("max", "min")
        if picks and not ("indices" in given or given.get("return_indices")):  # Any order serves.
            reduced.sort(key=lambda axis: -abs(x.strides[axis]))
        order = (*kept, *reduced)
        turned = x.view([x.shape[n] for n in order], [x.strides[n] for n in order])
        splits = [(n, len(kept)) for n in range(max(len(kept), 1))]
        found = ((view, at[0]) for at in splits if (view := _merged(turned, *at)))
        view, split = next(found, None) or (_merged(call.copy("x", turned), *splits[0]), 0)
        assert view
        call.tensors["x"] = view
        call.sizes |= dict(zip(("batch", "rows", "col"), view.shape, strict=True))

        keeps = given.get("keepdim")
        shape = tuple(
            size if n in kept else 1 for n, size in enumerate(x.shape) if n in kept or keeps
        )
        widens = x.dtype in INTEGERS and not picks
        dtypes = {"values": call.fields.get("out_dtype") or ("int64" if widens else x.dtype)}
        dtypes["indices"] = "int64"
        if "values" in given:
            dtypes["values"] = call.array("values").dtype
        for name in [x for x in dtypes if x in given or given.get(f"return_{x}")] or ["values"]:
            result = call.result(name, shape, dtypes[name])
            at = kept[split] if keeps and kept else split
            merged = _merged(result, at) or _merged(call.copy(name, result), at)
            assert merged
            call.tensors[name] = merged


def _axes(dim: Any, rank: int) -> list[int]:
    """As in torch, an array with no axes takes 0 and -1."""
    most, given = max(rank, 1), dim if isinstance(dim, tuple | list) else (dim,)
    axes = sorted(int(read_integer("dim", each, -most, most - 1)) % most for each in given)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"dim is {tuple(given)}, which has an axis twice")
    return axes if axes and rank else list(range(rank))


def _merged(array: Tensor, *cuts: int) -> Tensor | None:
    """A view in which the axes between each two cuts are one, if they step evenly."""
    runs = map(slice, (0, *cuts), (*cuts, None))
    parts = [merge_leading(array.view(array.shape[x], array.strides[x]), 1) for x in runs]
    if len(found := list(filter(None, parts))) < len(parts):
        return None
    return array.view([x.shape[0] for x in found], [x.strides[0] for x in found])
