"""From a user's bias, residual and the like to the epilogue's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from rocke import ArgumentError
from rocke.plugin import Tensor, choices
from rocke_family_gemm._formats import is_number
from rocke_family_gemm._inputs import (
    DTYPES,
    GATED,
    KINDS,
    LEAST_AXES,
    NUMBER,
    SCALES,
    Kind,
    Placement,
    read_inputs,
    spell_inputs,
)
from rocke_family_gemm._problem import VECTOR_BYTES
from rocke_family_gemm._request import known_activation, known_dtype


@frozen
class Fused:
    """The inputs of one call. Each array is a stack of matrices, with C's batch axes."""

    kinds: Mapping[str, Kind]
    arrays: Mapping[str, Tensor]
    numbers: Mapping[str, float]

    @classmethod
    def of(
        cls,
        given: Mapping[str, object],
        spread: Callable[[str, Tensor], Tensor],
        planned: str,
        scaled: Mapping[str, tuple[int, ...]],
        readings: Collection[bool],
    ) -> Fused:
        """`scaled` has the shape of each scale's operand, as a stack of matrices of numbers.

        `readings` are those of `block_readings`.
        """
        kinds, arrays, values, wanted = {}, {}, {}, read_inputs(planned)
        for name, value in given.items():
            if name not in LEAST_AXES:
                raise ArgumentError(f"there is no option {name!r}; {choices(name, LEAST_AXES)}")
            if isinstance(value, Tensor) and name in SCALES:
                own = scaled[name], wanted.get(name), readings if name == "scale_b" else (False,)
                kinds[name], arrays[name] = _scale(name, value, *own)
            elif isinstance(value, Tensor):
                matrices = spread(name, value)
                kinds[name] = _kind(name, matrices, wanted.get(name))
                arrays[name] = _distinct(matrices, kinds[name])
            elif value is not None:
                kinds[name], values[name] = Kind(NUMBER, ""), _number(name, value)
        return cls(kinds, arrays, values)

    def alike(self, c: Tensor) -> list[str]:
        """Those that may be C itself, because a thread reads an element before it writes it."""

        def form(x: Tensor) -> object:
            strides = [stride * (n > 1) for n, stride in zip(x.shape, x.strides, strict=True)]
            return x.itemsize, x.shape, strides

        own = (name for name in self.arrays if name not in SCALES)
        return [name for name in own if form(self.arrays[name]) == form(c)]

    def clobbered_by(self, c: Tensor) -> list[Tensor]:
        """Those that must not overlap C."""
        same = [name for name in self.alike(c) if self.arrays[name].address == c.address]
        return [array for name, array in self.arrays.items() if name not in same]

    def fields(self, stacks: Mapping[str, Tensor], order: str) -> dict[str, Any]:
        """The request's, where the arrays lie as `stacks` and C in that order."""
        placements = [_placement(x, stacks[x], self.kinds[x], order) for x in self.arrays]
        placements += [Placement(name, value=value) for name, value in self.numbers.items()]
        return {"inputs": spell_inputs(self.kinds), "placements": tuple(sorted(placements))}


def _number(name: str, value: Any) -> float:
    """A call is recognised by equality, which cannot tell -0 from 0, so both are 0."""
    if not is_number(value):
        raise ArgumentError(f"{name} is a {type(value).__name__}; pass an array or a number")
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(value)) + 0.0
    except (OverflowError, ValueError, TypeError):
        raise ArgumentError(f"{name} is {value!r:.40}; pass a number that a float holds") from None


def broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """By NumPy's rules, with a stride of 0 along each axis that it lacks or has one element on."""
    known_dtype(f"{name}'s dtype", tensor.dtype, DTYPES)
    return _stretched(name, tensor, shape)


def _stretched(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    while len(axes) > len(shape) and axes[0][0] == 1:
        del axes[0]
    axes[:0] = [(1, 0)] * (len(shape) - len(axes))
    if len(axes) > len(shape) or any(
        n not in (1, m) for (n, _), m in zip(axes, shape, strict=True)
    ):
        raise ArgumentError(
            f"{name} has the shape {tensor.shape}, which does not broadcast to {tuple(shape)}"
        )
    return tensor.view(shape, [stride * (n > 1) for n, stride in axes])


def block_readings(scale_b_blocks: object, activation: object) -> tuple[bool, ...]:
    """What `Kind.by_halves` may be for `scale_b`, from the caller's options."""
    is_gated, words = known_activation(activation) == GATED, ("whole", "halves")
    if scale_b_blocks is None:
        return (False, True) if is_gated else (False,)
    if not (isinstance(scale_b_blocks, str) and scale_b_blocks in words):
        known = choices(str(scale_b_blocks), words)
        raise ArgumentError(f"scale_b_blocks {scale_b_blocks!r:.40} is unknown; {known}")
    if scale_b_blocks == "halves" and not is_gated:
        raise ArgumentError(f"scale_b_blocks is 'halves', but b has halves only with {GATED}")
    return (scale_b_blocks == "halves",)


def _scale(
    name: str,
    scale: Tensor,
    operand: tuple[int, ...],
    planned: Kind | None,
    readings: Collection[bool],
) -> tuple[Kind, Tensor]:
    """Its shape tells its kind, but for blocks across a gate: the caller or the plan tells that."""
    *batch, rows, columns = operand
    turn = 1 if SCALES[name] == "m" else -1
    length, terms = (rows, columns)[::turn]
    kinds = [kind for kind in KINDS[name].values() if kind.dtype != NUMBER]
    known_dtype(f"{name}'s dtype", scale.dtype, tuple(dict.fromkeys(x.dtype for x in kinds)))
    given = scale.shape

    def is_offered(kind: Kind) -> bool:
        if kind.block and kind.block[0] > 1 and length % (2 * kind.block[0]):
            return kind.by_halves in readings
        return not kind.by_halves or kind == planned  # Both readings mean the same here.

    kinds = [kind for kind in kinds if kind.dtype == scale.dtype and is_offered(kind)]
    if len(given) < 2:
        scale = scale.view((scale.size, 1)[::turn], (sum(scale.strides), 0)[::turn])

    def shape_of(kind: Kind) -> tuple[int, ...]:
        if kind.block:
            return (kind.blocks_along(length), -(-terms // kind.block[1]))[::turn]
        return (length if kind.axes else 1, 1)[::turn]

    matching = [kind for kind in kinds if shape_of(kind) == scale.shape[-2:]]
    if len(given) < 2 and scale.size not in (1, length):
        matching = []  # or one for each matrix of a batch could pass for one for each block
    if not matching:
        words = {kind: word for word, kind in KINDS[name].items()}
        known = ", ".join(f"{shape_of(kind)} for {words[kind]}" for kind in kinds)
        raise ArgumentError(
            f"{name} has the shape {given}; for an operand of {(rows, columns)}, pass {known}"
        )
    is_covered = planned in matching or (planned in kinds and not matching[0].axes)
    kind = planned if planned and is_covered else matching[0]
    if kind != planned and kind._replace(by_halves=not kind.by_halves) in matching:
        size, half = kind.block[0], length // 2
        raise ArgumentError(
            f"{name} has the shape {given}, which fits two readings with {GATED}: blocks of {size} "
            f"that run through all {length} columns of b, or that begin anew in each half of "
            f"{half}; pass scale_b_blocks='whole' for the first, or 'halves' for the second"
        )
    return kind, _stretched(name, scale, (*batch, *shape_of(kind)))


def _kind(name: str, matrices: Tensor, planned: Kind | None) -> Kind:
    """The plan's, if that can read it. A plan for elements can read a row, with a stride of 0."""
    varying = (axis for axis, stride in zip("mn", matrices.strides[-2:], strict=True) if stride)
    axes = "".join(sorted({*varying, *LEAST_AXES[name]}))
    is_covered = planned and {*axes} <= {*planned.axes}
    return Kind(matrices.dtype, planned.axes if planned and is_covered else axes)


def _distinct(matrices: Tensor, kind: Kind) -> Tensor:
    """With one element along each axis that it does not vary along, so that a copy is small."""
    *batch, m, n = matrices.shape
    shape = (*batch, m if "m" in kind.axes else min(m, 1), n if "n" in kind.axes else min(n, 1))
    return matrices.view(shape, matrices.strides)


def _placement(name: str, stack: Tensor, kind: Kind, order: str) -> Placement:
    """`order` is C's. The stride of an axis with one element must not spoil a vector."""
    if not stack.size:
        return Placement(name)
    batch, rows, columns = (
        stride // stack.itemsize * (n > 1)
        for n, stride in zip(stack.shape, stack.strides, strict=True)
    )
    lead, step = {
        "": (0, 1),
        "m": (0, rows),
        "n": (0, columns),
        "mk": (rows, columns),
        "nk": (columns, rows),
        "mn": (rows, columns) if order == "R" else (columns, rows),
    }[kind.axes]
    return Placement(name, batch, lead, step, math.gcd(stack.address, VECTOR_BYTES))
