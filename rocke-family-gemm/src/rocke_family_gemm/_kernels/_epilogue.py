"""The epilogue: what is done to the accumulators, in any layout, before they are stored."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from rocke.ir import f32, i64
from rocke.lang import KernelBuilder, Value, const, encode, load, schedule_fence, where
from rocke.layout import Layout
from rocke.parts import epilogue
from rocke.plugin import scalar_type
from rocke.tile import TensorView, Tile, is_first_copy, load_tile, tile_loader
from rocke_family_gemm._formats import FLOAT8
from rocke_family_gemm._inputs import BEFORE_ACTIVATION, NUMBER, SCALES, Kind
from rocke_family_gemm._kernels._tensors import declare_batch, projected
from rocke_family_gemm._spec._traits import Traits

_STRIP_BYTES = 96
"""The registers, in a thread, for one strip of the inputs. It loads while the last is worked on."""


@frozen(eq=False)
class Epilogue:
    """The epilogue and its inputs, as they lie for all of C, or after `at` for one tile of it.

    Attributes:
        width: C's columns, which is how far apart a gate's and an up's are.
    """

    traits: Traits
    inputs: Mapping[str, TensorView | Value]
    width: Value

    @classmethod
    def declare(
        cls, builder: KernelBuilder, traits: Traits, sizes: Mapping[str, Value]
    ) -> Epilogue:
        """Declares the inputs' parameters. `sizes` are the product's, before a gate halves N."""
        kinds = {name: kind for name, kind in traits.inputs.items() if not kind.block}
        inputs = {x: _declare(builder, traits, x, kind, sizes) for x, kind in kinds.items()}
        return cls(traits, inputs, traits.columns(sizes["n"]))

    def at(self, plane: Value, m: Value, n: Value, rows: Value | None = None) -> Epilogue:
        """The epilogue of one tile. It reads only `rows` rows: an input may be C, being written."""

        def moved(view: TensorView) -> TensorView:
            origin = {axis: start for axis, start in (("m", m), ("n", n)) if axis in view.extents}
            view = view.select(plane=plane).at(**origin)
            return view if rows is None or "m" not in origin else view.limit(m=rows)

        inputs = {k: moved(x) if isinstance(x, TensorView) else x for k, x in self.inputs.items()}
        return evolve(self, inputs=inputs)

    def __call__(self, accs: Sequence[Tile]) -> Tile:
        """A tile of C, from one accumulator, or with a gate from the gate's and the up's."""
        spec = self.traits.spec
        if spec.dtype_c == "int32":
            return accs[0]
        x = self._in_strips([self._linear(each, half) for half, each in enumerate(accs)])
        if spec.dtype_c not in FLOAT8:
            return x
        together = x.in_chunks(min(4, 1 << len(x.layout.register)))  # as chips convert them
        return encode(together, spec.dtype_c)

    def _linear(self, accs: Tile, half: int) -> Tile:
        """Applies the scales and the bias. They precede the activation, so are as wide as B."""
        accs = accs.to(f32)
        scales = [self._read(name, accs.layout, half) for name in SCALES if name in self.inputs]
        if len(scales) == 2 and any(isinstance(scale, Value) for scale in scales):
            scales = [scales[0] * scales[1]]
        bias = self._read("bias", accs.layout, half) if "bias" in self.inputs else None
        return epilogue(accs, scales=scales, bias=bias)

    def _in_strips(self, halves: Sequence[Tile]) -> Tile:
        """Applies the activation and the rest by strips. All at once, they would spill."""
        x = halves[0]
        layout, names = x.layout, [name for name in self.inputs if name not in BEFORE_ACTIVATION]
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
        # However narrow an access is, its data and its address each take a register.
        size = x.width * sum(max(view.dtype.bytes, 8 // view.width) for view in matrices.values())
        size = max(size, x.width * f32.bytes * bool(self.traits.spec.activation))
        length = max(_STRIP_BYTES // size, 1) if size else len(chunks)
        accs = list(zip(*(half.chunks for half in halves), strict=True))
        results, coming = list[Value](), list(map(inputs, chunks[:length]))
        for first in range(0, len(chunks), length):
            if length < len(chunks):
                schedule_fence()
            held, coming = coming, list(map(inputs, chunks[first + length : first + 2 * length]))
            results += map(self._finish, accs[first:], held)
        return Tile(layout, tuple(results))

    def _own(self, matrix: TensorView, layout: Layout) -> TensorView:
        """Limits a matrix, which may be C itself, to the threads that store its elements.

        With `cshuffle` every thread may read, because a barrier comes before the store.
        """
        if self.traits.spec.epilogue == "cshuffle" or (stores := is_first_copy(layout)) is None:
            return matrix
        return matrix.limit(m=where(stores, const(layout.shape["m"], i64), 0))

    def _finish(self, halves: Sequence[Value], stored: Mapping[str, Value]) -> Value:
        """Applies the activation and the rest to one vector. It gives C's type, or fp32 for fp8."""
        spec = self.traits.spec
        inputs = {name: value.to(f32) for name, value in stored.items()}
        x = epilogue(
            halves[0],
            activation=spec.activation or None,
            up=halves[1] if len(halves) > 1 else None,
            residual=inputs.get("residual"),
            output_scale=inputs.get("output_scale"),
        )
        if spec.formula:
            from rocke.formula import OPERATIONS  # Few kernels have a formula.
            from rocke_family_gemm._formula import evaluate

            number = functools.partial(const, type=x.type)
            x = evaluate(spec.formula, {**inputs, "x": x}, OPERATIONS, number)
        return x if spec.dtype_c in FLOAT8 else encode(x, spec.dtype_c)

    def _read(self, name: str, layout: Layout, half: int = 0) -> Tile | Value:
        """Loads an input as fp32. Each thread reads what its own elements need, and only once."""
        if not isinstance(view := self.inputs[name], TensorView):
            return view
        if not view.extents:
            return load(view.base, view.dtype).to(f32)
        if half and "n" in view.extents:
            view = view.at(n=self.width)
        return load_tile(view, projected(layout, dict.fromkeys(view.extents, 1))).to(f32)


def _declare(
    builder: KernelBuilder, traits: Traits, name: str, kind: Kind, sizes: Mapping[str, Value]
) -> TensorView | Value:
    if kind.dtype == NUMBER:
        return builder.parameter(f"value_{name}", f32)
    spec, c = traits.spec, traits.c
    base, strides = declare_batch(builder, name, spec.batched)
    axes = [axis for axis in (c.outer, c.inner) if axis in kind.axes]
    width = spec.vector_inputs or 1 if c.inner in axes else 1
    for axis in axes[:-1]:
        strides[axis] = builder.parameter(f"ld_{name}", i64)
    for axis in axes[-1:]:
        strides[axis] = builder.parameter(f"inc_{name}", i64) if width == 1 else 1
    lengths = {
        **sizes,
        "n": sizes["n"] if name in BEFORE_ACTIVATION else traits.columns(sizes["n"]),
    }
    extents = {"plane": None, **{axis: lengths[axis] for axis in axes}}
    return TensorView(base, scalar_type(kind.dtype), extents, strides, "", width, not spec.wide)
