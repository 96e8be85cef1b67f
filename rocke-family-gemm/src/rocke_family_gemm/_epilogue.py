"""What is done to the sums before they are stored, in whatever layout they are held."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import f32, global_ptr, i64
from rocke.lang import KernelBuilder, Value, const, encode, load
from rocke.layout import Layout, Point
from rocke.plugin import scalar_type
from rocke.tile import TensorView, Tile, load_tile
from rocke_family_gemm._design import Design
from rocke_family_gemm._formats import FLOAT8
from rocke_family_gemm._inputs import NUMBER, OF_FORMULA, OF_SUMS, SCALES, Kind
from rocke_family_gemm._math import OPERATIONS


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
        first, *others = (self._linear(each, half) for half, each in enumerate(sums))
        x = first.map(OPERATIONS[spec.activation], *others) if spec.activation else first
        if "residual" in self.inputs:
            x += self._read("residual", x.layout)
        if "output_scale" in self.inputs:
            x *= self._read("output_scale", x.layout)
        if spec.formula:
            x = self._formula(spec.formula, x)
        if spec.dtype_c in FLOAT8:  # Chips convert several at once.
            x = x.in_chunks(min(4, 1 << len(x.layout.register)))
        return x.map(lambda chunk: encode(chunk, spec.dtype_c))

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

    def _formula(self, formula: str, x: Tile) -> Tile:
        from rocke_family_gemm._formula import evaluate  # Few kernels have one.

        def chunk(x: Value, *others: Value) -> Value:
            spread = (Tile.full(layout, y, f32, x.length).chunks[0] for y in others)
            arguments = {"x": x, **dict(zip(names, spread, strict=True))}
            return evaluate(formula, arguments, OPERATIONS, lambda number: const(number, x.type))

        names, layout = [name for name in OF_FORMULA if name in self.inputs], x.layout
        return x.map(chunk, *(self._read(name, layout) for name in names))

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
