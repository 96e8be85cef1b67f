"""A family's extents as data: those that it declares, or the little that its example shows."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocke._errors import ArgumentError
from rocke._registry import warn_once
from rocke._runtime._interop import convert
from rocke.expr import to_data
from rocke.plugin import Axis, Call, Extent, Family, Tensor


def stored_extents(family: Family, arch: str) -> dict[str, object]:
    return {
        array: {
            "itemsize": to_data(extent.itemsize),
            "axes": [
                {name: to_data(getattr(axis, name)) for name in ("size", "stride", "is_bound")}
                for axis in extent.axes
            ],
            "is_written": to_data(extent.is_written),
            "in_place": extent.in_place,
        }
        for array, extent in (family.extents or _first_bytes(family, arch)).items()
    }


def _first_bytes(family: Family, arch: str) -> Mapping[str, Extent]:
    """Of each array that `bind` writes. It may be in place of those that `bind` takes for it."""
    warn_once(
        f"{family.name} declares no extents, so C sees an overlap only at an array's first byte"
    )
    example = family.conformance.example
    inputs, _ = convert(family.conformance.inputs(example, np.random.default_rng(0)), None)

    def bound(**changes: Any) -> Call | None:
        with contextlib.suppress(ArgumentError, TypeError):
            return next(iter(family.bind(example, arch, **(inputs | changes))), None)
        return None

    def in_place(output: str) -> tuple[str, ...]:
        calls = (bound(**{output: each}) for each in inputs.values() if isinstance(each, Tensor))
        same = (
            name
            for call in calls
            if call and output in call.tensors
            for name, tensor in call.tensors.items()
            if tensor.address == call.tensors[output].address
        )
        return tuple(sorted(set(same) - {output}))

    axes, call = (Axis(1, is_bound=True),), bound()
    return {
        output: Extent(itemsize=1, axes=axes, is_written=True, in_place=in_place(output))
        for output in sorted(call.outputs if call else ())
    }
