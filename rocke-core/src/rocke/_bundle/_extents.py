"""A family's extents as data: those that it declares, or the little that its example shows."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import evolve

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
        for array, extent in (family.extents or _unbounded(family, arch)).items()
    }


def _unbounded(family: Family, arch: str) -> Mapping[str, Extent]:
    """Extents of any size, for the arrays of the family's example.

    One that `bind` writes may be in place of those that `bind` takes for it.
    """
    warn_once(
        f"{family.name} declares no extents, so in C each array that it writes needs an "
        "allocation of its own"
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

    if not (call := bound()):
        return {}
    anywhere = Extent(itemsize=1, axes=(Axis(2**63 - 1, is_bound=True),))
    return {
        name: evolve(anywhere, is_written=True, in_place=in_place(name))
        if name in call.outputs
        else anywhere
        for name in sorted(call.tensors)
    }
