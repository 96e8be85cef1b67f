"""What is done to the sums before they are stored, in whatever layout they are held."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import f32, global_ptr, i64
from rocke.lang import KernelBuilder, Value, const, encode, load, schedule_fence, where
from rocke.layout import Layout, Point
from rocke.plugin import scalar_type
from rocke.tile import TensorView, Tile, is_first_copy, load_tile, tile_loader
from rocke_family_gemm._formats import FLOAT8
from rocke_family_gemm._inputs import NUMBER, OF_SUMS, SCALES, Kind
from rocke_family_gemm._kernels._activations import OPERATIONS
from rocke_family_gemm._spec._traits import Design

_STRIP_BYTES = 96
"""Of a thread's registers. One strip of the matrices is loaded while the last is worked on."""


@frozen(eq=False)
class Epilogue:
    """The inputs, as they lie for all of C, or after `at` for one tile of it.

    Attributes:
        width: C's columns, which is how far apart a gate's and an up's are.
    """

    design: Design
    inputs: Mapping[str, TensorView | Value]
    width: Value

    @classmethod
    def declare(
        cls, builder: KernelBuilder, design: Design, sizes: Mapping[str, Value]
    ) -> Epilogue:
        """`sizes` are those of the product."""
        kinds = {name: kind for name, kind in design.inputs.items() if not kind.block}
        inputs = {x: _declare(builder, design, x, kind, sizes) for x, kind in kinds.items()}
        return cls(design, inputs, design.columns(sizes["n"]))

    def at(self, plane: Value, m: Value, n: Value, rows: Value | None = None) -> Epilogue:
        """Past `rows`, an input that is C itself is being written by other workgroups."""

        def moved(view: TensorView) -> TensorView:
            origin = {axis: start for axis, start in (("m", m), ("n", n)) if axis in view.extents}
            view = view.select(plane=plane).at(**origin)
            return view if rows is None or "m" not in origin else view.limit(m=rows)

        inputs = {k: moved(x) if isinstance(x, TensorView) else x for k, x in self.inputs.items()}
        return evolve(self, inputs=inputs)

    def __call__(self, sums: Sequence[Tile]) -> Tile:
        """A tile of C, from the sums: of the gate and of the up, if there is a gate."""
        spec = self.design.spec
        if spec.dtype_c == "int32":
            return sums[0]
        x = self._in_strips([self._linear(each, half) for half, each in enumerate(sums)])
        if spec.dtype_c not in FLOAT8:
            return x
        together = x.in_chunks(min(4, 1 << len(x.layout.register)))  # as chips convert them
        return together.map(lambda chunk: encode(chunk, spec.dtype_c))

    def _linear(self, sums: Tile, half: int) -> Tile:
        """What comes before the activation, and so has a value for each column of B."""
        sums = sums.to(f32)
        scales = [self._read(name, sums.layout, half) for name in SCALES if name in self.inputs]
        if len(scales) == 2 and any(isinstance(scale, Value) for scale in scales):
            scales = [scales[0] * scales[1]]
        for scale in scales:
            sums *= scale
        if "bias" in self.inputs:
            sums += self._read("bias", sums.layout, half)
        return sums

    def _in_strips(self, halves: Sequence[Tile]) -> Tile:
        """From the activation on. All at once, that and the matrices would crowd out the sums."""
        x = halves[0]
        layout, names = x.layout, [name for name in self.inputs if name not in OF_SUMS]
        views = ((name, self.inputs[name]) for name in names)
        matrices = {
            name: v for name, v in views if isinstance(v, TensorView) and len(v.extents) > 1
        }
        readers = {x: tile_loader(self._own(view, layout), layout) for x, view in matrices.items()}
        for name in names:
            if name not in matrices:
                read = self._read(name, layout)
                tile = read if isinstance(read, Tile) else Tile.full(layout, read, f32, x.width)
                readers[name] = tile.read(layout).registers

        def inputs(chunk: range) -> dict[str, Value]:
            return {name: read(chunk) for name, read in readers.items()}

        chunks = [range(at, at + x.width) for at in range(0, len(layout.elements), x.width)]
        size = x.width * sum(max(view.dtype.bytes, 4 // view.width) for view in matrices.values())
        size = max(size, x.width * f32.bytes * bool(self.design.spec.activation))
        length = max(_STRIP_BYTES // size, 1) if size else len(chunks)
        sums = list(zip(*(half.chunks for half in halves), strict=True))
        results, coming = list[Value](), list(map(inputs, chunks[:length]))
        for first in range(0, len(chunks), length):
            if length < len(chunks):
                schedule_fence()
            held, coming = coming, list(map(inputs, chunks[first + length : first + 2 * length]))
            results += map(self._finish, sums[first:], held)
        return Tile(layout, tuple(results))

    def _own(self, matrix: TensorView, layout: Layout) -> TensorView:
        """It may be C itself. So of the threads that hold a sum, only the one that stores it reads.

        By way of shared memory they all do, but then a barrier comes before the store.
        """
        if self.design.spec.epilogue == "cshuffle" or (stores := is_first_copy(layout)) is None:
            return matrix
        return matrix.limit(m=where(stores, const(layout.shape["m"], i64), 0))

    def _finish(self, halves: Sequence[Value], stored: Mapping[str, Value]) -> Value:
        """In C's type, unless that is an fp8."""
        spec = self.design.spec
        x = OPERATIONS[spec.activation](*halves) if spec.activation else halves[0]
        inputs = {name: value.to(f32) for name, value in stored.items()}
        if "residual" in inputs:
            x += inputs["residual"]
        if "output_scale" in inputs:
            x *= inputs["output_scale"]
        if spec.formula:
            from rocke_family_gemm._formula._text import evaluate  # Few kernels have one.

            number = functools.partial(const, type=x.type)
            x = evaluate(spec.formula, {**inputs, "x": x}, OPERATIONS, number)
        return x if spec.dtype_c in FLOAT8 else encode(x, spec.dtype_c)

    def _read(self, name: str, layout: Layout, half: int = 0) -> Tile | Value:
        """In fp32. Each thread reads what its own elements need, and only once."""
        if not isinstance(view := self.inputs[name], TensorView):
            return view
        if not view.extents:
            return load(view.base, view.dtype).to(f32)
        if half and "n" in view.extents:
            view = view.at(n=self.width)
        return load_tile(view, _projected(layout, list(view.extents))).to(f32)


def _projected(layout: Layout, axes: Sequence[str]) -> Layout:
    def kept(bases: Sequence[Point]) -> list[Point]:
        return [Point(**{axis: basis[axis] for axis in axes}) for basis in bases]

    shape = {axis: extent for axis, extent in layout.shape.items() if axis in axes}
    return Layout(shape, filter(None, kept(layout.register)), kept(layout.lane), kept(layout.wave))


def _declare(
    builder: KernelBuilder, design: Design, name: str, kind: Kind, sizes: Mapping[str, Value]
) -> TensorView | Value:
    if kind.dtype == NUMBER:
        return builder.parameter(f"value_{name}", f32)
    spec, c = design.spec, design.c
    base = builder.parameter(name, global_ptr)
    strides = {"plane": builder.parameter(f"batch_stride_{name}", i64) if spec.batched else 0}
    axes = [axis for axis in (c.outer, c.inner) if axis in kind.axes]
    width = spec.vector_inputs or 1 if c.inner in axes else 1
    for axis in axes[:-1]:
        strides[axis] = builder.parameter(f"ld_{name}", i64)
    for axis in axes[-1:]:
        strides[axis] = builder.parameter(f"inc_{name}", i64) if width == 1 else 1
    lengths = {**sizes, "n": sizes["n"] if name in OF_SUMS else design.columns(sizes["n"])}
    extents = {"plane": None, **{axis: lengths[axis] for axis in axes}}
    return TensorView(base, scalar_type(kind.dtype), extents, strides, "", width, not spec.wide)
