"""For each atom of a target, a small kernel that needs it, and what that must compute.

Their inputs are small integers, so the results are exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

import ml_dtypes
import numpy as np
from attrs import frozen

from rocke._dtypes import FLOAT4_PAIRS, POWERS_OF_TWO, numpy_dtype, scalar_type
from rocke._runtime._interop import convert
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._launch import MapArgument, Step, run
from rocke.ir import KernelDef, Scalar, f16, global_ptr, i8, tensor_map_ptr
from rocke.lang import KernelBuilder
from rocke.layout import Layout, steps
from rocke.plugin import Array
from rocke.target import (
    CopyAtom,
    MmaAtom,
    ScaledMmaAtom,
    SharedMmaAtom,
    Target,
    TensorCopyAtom,
    TransposeAtom,
)
from rocke.tile import (
    Load,
    MappedView,
    Mma,
    Pipe,
    Pipeline,
    SharedTile,
    TensorView,
    Tile,
    coalesced,
    dense,
    load_tile,
    shared_memory,
    store_tile,
    wait,
)

_SQUARE = {"row": 64, "col": 64}


@frozen(eq=False)
class Probe:
    """`run` gives the result, and the right one."""

    name: str
    listing: str
    build: Callable[[], KernelDef]
    run: Callable[[CompiledKernel], tuple[Array, Array]]


def probes(target: Target) -> Iterator[Probe]:
    """Where atoms share their ops, each op and each set of attributes is tried, not each pair."""
    for atom in (*target.mma_atoms, *target.scaled_mma_atoms):
        yield _product(target, atom, atom.name, in_registers="mn")
    seen: set[object] = set()
    for shared in target.shared_mma_atoms:
        if shared.op not in seen:
            yield _product(target, shared, shared.op_from_registers, in_registers="m")
        if not seen >= (parts := {shared.op, tuple(shared.attributes.values())}):
            yield _product(target, shared, shared.name, in_registers="")
        seen |= parts
    yield from (_copy(target, copy) for copy in target.copy_atoms)
    yield from (_transpose(target, read) for read in target.transpose_atoms)
    if target.tensor_copy:
        yield _engine_copy(target, target.tensor_copy)


def _view(
    builder: KernelBuilder, name: str, dtype: Scalar, shape: Mapping[str, int], width: int = 1
) -> TensorView:
    outer, inner = shape
    strides = {outer: shape[inner], inner: 1}
    return TensorView(
        builder.parameter(name, global_ptr), dtype, shape, strides, inner, width, True
    )


def _integers(dtype: Scalar, *shape: int, most: int = 2000) -> Array:
    return np.random.default_rng(shape).integers(-most, most, shape).astype(numpy_dtype(dtype))


def _product(
    target: Target, atom: MmaAtom | SharedMmaAtom, name: str, *, in_registers: str
) -> Probe:
    rows, columns, depth = atom.shape
    shape = {"m": rows, "n": columns, "k": max(128 // atom.dtype.bytes, 2 * depth)}
    (along,), width = atom.acc.register[0], 16 // atom.dtype.bytes
    mma = Mma(atom, shape, {"m": 1 << len(atom.acc.wave)}, over="k", along=along)

    def operand(builder: KernelBuilder, axis: str) -> Tile | SharedTile:
        own = {axis: shape[axis], "k": shape["k"]}
        view = _view(builder, axis, atom.dtype, own, width)
        if axis in in_registers:
            return load_tile(view, mma.operand(axis))
        load = Load(target, own, atom.dtype, width=width, route="staged")
        return wait(load.fetch(shared_memory(load.tile_bytes), view))[0]

    def scales(builder: KernelBuilder, axis: str) -> Tile:
        layout = mma.scales(axis)
        return load_tile(_view(builder, f"{axis}_scales", i8, layout.shape), layout)

    blocks = shape["k"] // atom.block if isinstance(atom, ScaledMmaAtom) else 0

    def build() -> KernelDef:
        with KernelBuilder("product", threads=mma.threads, target=target) as builder:
            a, b = operand(builder, "m"), operand(builder, "n")
            both = (scales(builder, "m"), scales(builder, "n")) if blocks else ()
            sums = mma.start(a, b, scales=both).result()
            store_tile(_view(builder, "c", atom.acc_dtype, {x: shape[x] for x in "mn"}), sums)
        return builder.kernel

    def launch(kernel: CompiledKernel) -> tuple[Array, Array]:
        random = np.random.default_rng(0)
        stored, exact = zip(
            *(_terms(random, mma.format(x), shape[x], shape["k"]) for x in "mn"), strict=True
        )
        powers = [2.0 ** random.integers(-1, 2, (len(x), blocks)) for x in exact if blocks]
        for terms, power in zip(exact, powers, strict=False):
            terms *= power.repeat(terms.shape[1] // power.shape[1], axis=1)
        c = np.zeros((shape["m"], shape["n"]), numpy_dtype(atom.acc_dtype))
        kernel.launch(1, *stored, *(x.astype(numpy_dtype(POWERS_OF_TWO)) for x in powers), c)
        return c, exact[0] @ exact[1].T

    return Probe(name, atom.listing, build, launch)


def _terms(random: np.random.Generator, dtype: str, rows: int, depth: int) -> tuple[Array, Array]:
    """As they are stored, and in float64."""
    if dtype != FLOAT4_PAIRS:
        numbers = random.integers(-8, 8, (rows, depth)).astype(np.float64)
        return numbers.astype(numpy_dtype(dtype)), numbers
    codes = random.integers(0, 16, (rows, 2 * depth), np.uint8)
    numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return codes[:, ::2] | codes[:, 1::2] << 4, numbers


def _moved(
    kernel: CompiledKernel, dtype: Scalar = f16, shape: Mapping[str, int] = _SQUARE
) -> tuple[Array, Array]:
    source = _integers(dtype, *shape.values())
    kernel.launch(1, source, result := np.zeros_like(source))
    return result, source


def _copy(target: Target, atom: CopyAtom) -> Probe:
    def build() -> KernelDef:
        with KernelBuilder("copy", threads=target.wave_size, target=target) as builder:
            x, y = (_view(builder, name, f16, _SQUARE, atom.bytes // f16.bytes) for name in "xy")
            layout = dense(_SQUARE, "col")
            (tile,) = wait(shared_memory(layout.size * f16.bytes).copy(x, layout))
            store_tile(y, tile.read(coalesced(_SQUARE, y)))
        return builder.kernel

    return Probe(atom.op, atom.listing, build, _moved)


def _transpose(target: Target, atom: TransposeAtom) -> Probe:
    """The lanes read the rows of a tile, and hold what the atom says that becomes."""
    shape, dtype = (
        {"row": target.wave_size, "col": 1 << len(atom.register)},
        scalar_type(f"int{atom.bits}"),
    )
    read = steps("col", 1, shape["col"]) + steps("row", 1, shape["row"])
    places = dict(zip(atom.register + atom.lane, read, strict=True))
    register, lane = (
        [places[kind, bit] for bit in range(len(bits))]
        for kind, bits in (("register", atom.register), ("lane", atom.lane))
    )

    def build() -> KernelDef:
        with KernelBuilder("transpose", threads=target.wave_size, target=target) as builder:
            x, y = (_view(builder, name, dtype, shape) for name in "xy")
            layout, staged = dense(shape, "col"), load_tile(x, coalesced(shape, x))
            (tile,) = wait(shared_memory(layout.size * dtype.bytes).fill(staged, layout))
            store_tile(y, tile.read(Layout(shape, register, lane)))
        return builder.kernel

    return Probe(atom.op, atom.listing, build, functools.partial(_moved, dtype=dtype, shape=shape))


def _engine_copy(target: Target, atom: TensorCopyAtom) -> Probe:
    load = Load(target, _SQUARE, f16, width=atom.alignment // f16.bytes, route="tma")
    plan = Pipeline(target, target.wave_size, {"x": load})

    def build() -> KernelDef:
        def write(pipe: Pipe) -> None:
            with pipe.hold({"x": x}) as tiles:
                store_tile(y, tiles["x"].read(coalesced(_SQUARE, y)))

        with KernelBuilder("engine_copy", threads=plan.threads, target=target) as builder:
            origin = dict.fromkeys(("col", "row", "plane"), 0)
            x = MappedView(builder.parameter("map", tensor_map_ptr), origin)
            y = _view(builder, "y", f16, _SQUARE)
            plan.run(write)
        return builder.kernel

    def launch(kernel: CompiledKernel) -> tuple[Array, Array]:
        source = _integers(f16, 64, 64)
        tensors, place = convert({"x": source, "y": (result := np.zeros_like(source))}, None)
        box = (*load.box.values(), 1)
        described = MapArgument("x", f16.bytes, (64, 64, 1), (64 * f16.bytes, load.tile_bytes), box)
        run([Step.of(kernel, (1,), [described, "y"])], tensors, {"y"}, place)
        return result, source

    return Probe("tensor_copy", atom.listing, build, launch)
