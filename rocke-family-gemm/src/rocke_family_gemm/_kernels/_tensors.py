"""What the kernels' tensors share: their parameters, and the layouts in which they are read."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.ir import global_ptr, i64
from rocke.lang import KernelBuilder, Value
from rocke.layout import Layout, Point


def declare_batch(
    builder: KernelBuilder, name: str, is_batched: bool | None
) -> tuple[Value, dict[str, Value | int]]:
    """Declares a tensor's address and batch stride. The caller adds the other strides."""
    base = builder.parameter(name, global_ptr)
    return base, {"plane": builder.parameter(f"batch_stride_{name}", i64) if is_batched else 0}


def projected(layout: Layout, groups: Mapping[str, int]) -> Layout:
    """The layout along the axes of `groups` alone, with so many neighbours taken as one."""
    register, lane, wave = (
        [Point(**{axis: basis[axis] // size for axis, size in groups.items()}) for basis in bases]
        for bases in (layout.register, layout.lane, layout.wave)
    )
    shape = {axis: size // groups[axis] for axis, size in layout.shape.items() if axis in groups}
    return Layout(shape, filter(None, register), lane, wave)
