"""What a kernel is compiled to know of where its tensors lie, and of the axes that it takes whole.

Each is a field of the spec, which a rule infers from the problem:

    NAME_fastest    Which of the tensor's axes has a stride of 1, or else its last.
    NAME_vector     How many neighbours along that axis one access moves; 0 if its stride is not 1.
    NAME_aligned    Of a `ragged` tensor, how many it moves in a tile that the axis does not cut.
    NAME_far        A digit for each axis, from 0 where 32-bit offsets reach all of it to 4.
    AXIS_block      The power of two that a whole axis is rounded up to.
    AXIS_full       Whether that is just its size.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rocke._trace._nodes import Storage
from rocke._trace._types import as_dtype, stored_as
from rocke.expr import Condition, Expr, Term, field, gcd, maximum, where
from rocke.family._tensors import ALIGNMENT, In, Scratch

_NEAR_BYTES = 2**31 - 32
_MAPPED_BYTES = 2**40
_BLOCKS = tuple(1 << bit for bit in range(1, 18))
_NEAR = (None, _BLOCKS[-1], 256, 0, 0)
"""By an axis's digit, how many indices in a row are near. The last digit suits no tensor map."""

Rule = tuple[Term, Sequence[Any]]
"""What infers a field, and its legal values, of which the first is always right."""


def _vector(tensor: In, axis: str, *, may_be_cut: bool = True) -> Expr:
    others = (tensor.stride(other) for other in tensor.axes if other != axis)
    aligned = gcd(field(f"{tensor.name}_alignment"), ALIGNMENT) // tensor.itemsize
    vector = gcd(maximum(aligned, 1), tensor.size(axis) if may_be_cut else 0, *others)
    # Along an axis of one element, any stride serves as 1.
    return where(tensor.stride(axis) == 1, vector, where(tensor.size(axis) <= 1, 1, 0))


def _digit(tensor: In, axis: str) -> Expr:
    """Each axis has an equal share of what 32 bits reach."""
    size, stride = tensor.size(axis), tensor.stride(axis)
    itemsize: Any = tensor.itemsize
    room = _NEAR_BYTES // len(tensor.axes) // itemsize
    digit: Term = where(stride < _MAPPED_BYTES // itemsize, 3, 4)
    for level in 2, 1:
        digit = where(stride <= room // (_NEAR[level] or 1), level, digit)
    digit = where(stride <= room // maximum(size - 1, 1), 0, digit)
    return where((size > 0) & (stride >= 0), digit, 4)


def tensor_rules(tensor: In) -> Iterator[tuple[str, Rule]]:
    name, rank = tensor.name, len(tensor.axes)
    if not rank:
        return
    fastest: Term = rank - 1
    vector: Term = _vector(tensor, tensor.axes[-1])
    for number, axis in enumerate(tensor.axes):
        is_unit = tensor.stride(axis) == 1
        fastest, vector = (
            where(is_unit, number, fastest),
            where(is_unit, _vector(tensor, axis), vector),
        )
    far = functools.reduce(lambda a, b: a * 10 + b, (_digit(tensor, x) for x in tensor.axes))

    def if_given(term: Term, otherwise: int) -> Term:
        return where(tensor.is_given, term, otherwise) if tensor.is_optional else term

    if rank > 1 and tensor.is_vectorised:
        yield f"{name}_fastest", (if_given(fastest, rank - 1), range(rank - 1, -1, -1))
    if tensor.is_vectorised:
        yield f"{name}_vector", (if_given(vector, 0), (0, 1, 2, 4, 8, 16))
    if tensor.is_ragged:
        aligned = _vector(tensor, tensor.axes[-1], may_be_cut=False)
        yield f"{name}_aligned", (if_given(aligned, 0), (0, 1, 2, 4, 8, 16))
    yield f"{name}_far", (if_given(far, 0), range(int("4" * rank), -1, -1))


def whole_rules(axis: str) -> Iterator[tuple[str, Rule]]:
    block: Term = _BLOCKS[-1]
    for smaller in _BLOCKS[-2::-1]:
        block = where(field(axis) <= smaller, smaller, block)
    yield f"{axis}_block", (block, (128, *_BLOCKS))
    yield f"{axis}_full", (field(axis) == block, (False, True))


def _digits(tensor: In, fields: Mapping[str, Any]) -> dict[str, int]:
    text = str(fields.get(f"{tensor.name}_far", "")).zfill(len(tensor.axes))
    return dict(zip(tensor.axes, (min(int(digit), 4) for digit in text), strict=True))


def storage_of(tensor: In, dtype: str, fields: Mapping[str, Any], *, is_written: bool) -> Storage:
    own, digits = tensor.packed or as_dtype(dtype), _digits(tensor, fields)
    vector = fields.get(f"{tensor.name}_vector", 0)
    return Storage(
        name=tensor.name,
        dtype=own,
        axes=tensor.axes,
        groups=tensor.groups,
        fastest=tensor.axes[fields.get(f"{tensor.name}_fastest", -1)] if tensor.axes else "",
        vector=min(max(vector, 1), ALIGNMENT // stored_as(own).bytes),
        aligned=min(fields.get(f"{tensor.name}_aligned", 0), ALIGNMENT // stored_as(own).bytes),
        has_unit_stride=vector > 0,
        near={axis: _NEAR[digit] for axis, digit in digits.items()},
        is_mappable=4 not in digits.values() and not isinstance(tensor, Scratch),
        is_output=tensor.is_output,
        is_written=is_written,
        is_kept=tensor.is_partial,
        in_place=tensor.in_place,
        is_scratch=isinstance(tensor, Scratch),
    )


def conditions_of(tensor: In, storage: Storage, fields: Mapping[str, Any]) -> Iterator[Condition]:
    """What the spec's fields promise of a tensor."""
    if storage.has_unit_stride:
        vector = storage.vector
        lacks = f"aligned to {vector} elements" if vector > 1 else "contiguous"
        reason = f"{tensor.name} is not {lacks} along {storage.fastest}"
        yield Condition(_vector(tensor, storage.fastest) >= vector, reason)
    if storage.aligned > storage.vector:
        aligned = _vector(tensor, tensor.axes[-1], may_be_cut=False)
        reason = f"{tensor.name}'s rows do not start at multiples of {storage.aligned} elements"
        yield Condition(aligned >= storage.aligned, reason)
    for axis, digit in _digits(tensor, fields).items():
        reason = f"{tensor.name} is empty along {axis}, or reaches further than this spec addresses"
        yield from [Condition(_digit(tensor, axis) <= digit, reason)] * (digit < 4)
