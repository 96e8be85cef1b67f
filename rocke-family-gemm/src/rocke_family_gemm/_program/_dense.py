"""What a spec launches for a dense request, and the conditions under which that is right."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from attrs import evolve

from rocke.expr import Condition, Expr, Term, ceil_div, field, gcd, maximum, minimum, where
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke_family_gemm._inputs import match_in_one_row
from rocke_family_gemm._signature._fused import PLACEMENT
from rocke_family_gemm._signature._matrices import IS_GATED, OPERANDS, VECTOR_BYTES, element_bytes
from rocke_family_gemm._spec._fields import MAX_TILE, UniversalGemmSpec
from rocke_family_gemm._spec._legality import resolve
from rocke_family_gemm._spec._traits import Traits

_MAX_WORK_TILES, _MAX_K = 2**28, 2**33
"""Kernels count their work tiles and their steps in 32 bits, with room to spare."""


def tiles(rows: Expr | int, columns: Expr | int) -> Expr:
    """How many tiles of that size cover the product."""
    return field("batch") * ceil_div(field("M"), rows) * ceil_div(field("N"), columns)


def _longest_vector(operand: str) -> Expr:
    aligned = gcd(field(f"align_{operand}"), VECTOR_BYTES) // element_bytes(operand)
    multiples = [field(prefix + operand) for prefix in ("inner_", "ld", "batch_stride_")]
    if operand == "b":  # whose second half begins where the gate ends
        multiples.append(where(IS_GATED & (field("order_b") == "R"), field("N") // 2, 0))
    return where(field(f"inc{operand}") == 1, gcd(aligned, *multiples), 1)


_LD_PARTIAL = where(field("order_c") == "R", field("N"), field("M"))


def _is_near(operand: str) -> Expr:
    """Whether any tile, even of C's partial sums in fp32, lies within 2 GiB of its start."""
    lead, step = field(f"ld{operand}"), field(f"inc{operand}")
    reach = (lead + step) * MAX_TILE * (4 if operand == "c" else element_bytes(operand))
    near = (lead >= 0) & (step >= 0) & (reach <= 2**31)
    return near & (_LD_PARTIAL * MAX_TILE * 4 < 2**31) if operand == "c" else near


_IS_NEAR = _is_near("a") & _is_near("b") & _is_near("c") & field("near_inputs")


def _fits_tma(operand: str) -> Expr:
    stride = field(f"batch_stride_{operand}")
    return (stride >= 0) & (stride < 2**38)


_FITS_TMA = (
    _fits_tma("a")
    & _fits_tma("b")
    & _fits_tma("c")
    & (field("K") > 0)
    & (maximum(field("M"), field("N"), field("K")) < 2**30)
)
"""Whether TMA descriptors can describe the matrices, if they are aligned and near."""

INFERRED: Mapping[str, Term] = {
    "name": "gemm",
    "dtype_a": field("dtype"),
    "dtype_b": field("dtype_b"),
    "dtype_c": field("out_dtype"),
    "layout": field("layout"),
    "batched": field("batch") > 1,
    "wide": ~_IS_NEAR,
    **{f"vector_{operand}": _longest_vector(operand) for operand in OPERANDS},
    **{name: field(name) for name in ("inputs", "activation", "vector_inputs")},
    "formula": field("epilogue"),
    "fast_accum": (field("fast_accum") == 1) & (field("bytes_ab") == 1),
}


def _arguments(traits: Traits) -> dict[str, Term | TensorMap]:
    """The kernels' arguments, but for those of the tile scheduler and of a split K."""
    names = (prefix + x for x in OPERANDS for prefix in ("batch_stride_", "ld", "inc"))
    return {
        **dict(_tensor_maps(traits)),
        **{name: field(name) for name in ("M", "N", *names)},
        "K": field("depth"),
        **{array: array for array in (*OPERANDS, *traits.inputs)},
        **{f"{x}_{name}": field(f"{x}_{name}") for name in traits.inputs for x in PLACEMENT},
        "partial": "workspace",
        "batch_stride_partial": field("M") * field("N"),
        "ldpartial": _LD_PARTIAL,
        "incpartial": 1,
    }


def main_program(traits: Traits, work_tiles: Expr, own: Mapping[str, Term]) -> Program:
    """The launch of the GEMM kernel and its conditions. `own` adds or replaces arguments."""
    target, is_persistent = traits.target, traits.spec.persistent
    grid = minimum(work_tiles, target.compute_units) if is_persistent else work_tiles
    most = _MAX_WORK_TILES if is_persistent else _most_workgroups(traits.pipeline.threads, target)
    conditions = *_conditions(traits), Condition(work_tiles <= most, f"C has over {most} tiles")

    def build() -> KernelDef:
        from rocke_family_gemm._kernels._gemm import build_gemm  # Dispatch does not need it.

        return build_gemm(traits)

    arguments = {**_arguments(traits), "jobs": work_tiles, "workgroups": grid, **own}
    launch = Launch(name=traits.kernel_name, build=build, grid=(grid,), arguments=arguments)
    return Program(launches=(launch,), conditions=conditions, notes=traits.notes)


def program(spec: UniversalGemmSpec, target: Target, split_k: Expr | None = None) -> Program:
    traits = resolve(spec.to_dict(), target)
    splits = spec.split_k if split_k is None else split_k
    work_tiles = tiles(spec.tile_m, spec.tile_n) * splits
    depth = ceil_div(ceil_div(field("depth"), spec.tile_k), splits) * spec.tile_k
    main = main_program(traits, work_tiles, {"splits": splits, "split_depth": depth})
    if spec.split_k == 1:
        return main

    tile, threads = _reduction_tile(traits), 4 * target.wave_size
    pieces, most = tiles(tile["m"], tile["n"] * traits.halves), _most_workgroups(threads, target)

    def build() -> KernelDef:
        from rocke_family_gemm._kernels._gemm import build_reduction

        return build_reduction(traits, tile, threads)

    (product,) = main.launches
    reduction = evolve(product, name=f"{product.name}_sum", build=build, grid=(pieces,))
    return Program(
        launches=(product, reduction),
        conditions=(*main.conditions, Condition(pieces <= most, "C is too large to split K")),
        workspace_bytes=field("batch") * field("M") * field("N") * splits * 4,
        notes=main.notes,
    )


def _reduction_tile(traits: Traits) -> dict[str, int]:
    """The tile of the kernel that adds the partial sums."""
    outer, inner = traits.c.outer, traits.c.inner
    return {outer: math.gcd(traits.mma.shape[outer], 16), inner: min(traits.mma.shape[inner], 64)}


def _tensor_maps(traits: Traits) -> Iterator[tuple[str, TensorMap]]:
    for operand in traits.tma_operands:
        x, box = operand.name, traits.pipeline.boxes[operand.name]
        # No extent may be 0, and a grouped kernel runs even with no groups.
        extents = field(f"inner_{x}"), field(f"outer_{x}"), maximum(field("batch"), 1)
        strides = field(f"ld{x}"), field(f"batch_stride_{x}")
        yield (
            f"map_{x}",
            TensorMap(array=x, extents=extents, strides=strides, box=(*box.values(), 1)),
        )


def _most_workgroups(threads: int, target: Target) -> int:
    return min(_MAX_WORK_TILES, target.max_grid_threads // threads)


def _epilogue_conditions(traits: Traits) -> Iterator[Condition]:
    spec = traits.spec
    fused = {"inputs": spec.inputs, "activation": spec.activation, "epilogue": spec.formula}
    for fact, value in fused.items():
        theirs = "spec's formula is" if fact == "epilogue" else "spec has"
        reason = f"{fact} is '{{{fact}}}', but the {theirs} {value or 'none'}"
        holds = field(fact) == (value or "")
        if fact == "inputs" and value and traits.c.outer == "m":
            # There, shapes cannot tell a value for each row from a value for all.
            holds |= (field("outer_c") == 1) & match_in_one_row(traits.inputs)
        yield Condition(holds, reason)
    if spec.vector_inputs:
        yield Condition(
            field("vector_inputs") >= spec.vector_inputs,
            f"vector_inputs={spec.vector_inputs} must divide the lengths, strides and addresses of "
            "the inputs that lie along C's rows",
        )


def _conditions(traits: Traits) -> Iterator[Condition]:
    spec = traits.spec
    types = {"dtype": spec.dtype_a, "dtype_b": spec.dtype_b, "out_dtype": spec.dtype_c}
    for fact, value in {**types, "layout": spec.layout}.items():
        reason = f"{fact} is {{{fact}}}, but the spec has {value}"
        yield Condition(field(fact) == str(value), reason)
    yield from _epilogue_conditions(traits)
    if spec.fast_accum:
        yield Condition(
            field("fast_accum") == 1, "the spec has fast_accum, but the request has not"
        )
    yield Condition(field("K") <= _MAX_K, f"K is {{K}}; the limit is {_MAX_K}")
    if not spec.batched:
        yield Condition(field("batch") <= 1, "batch is {batch}, but the spec is not batched")
    if not spec.wide:
        yield Condition(_IS_NEAR, "a stride is negative or huge, but the spec is not wide")
    if traits.schedule.producer:
        yield Condition(_FITS_TMA, "K is 0, or a size or a batch stride is beyond TMA's limits")
    for operand in (traits.a, traits.b, traits.c):
        x = operand.name
        yield Condition(
            _longest_vector(x) >= operand.vector,
            f"the layout must be {spec.layout}, and "
            f"vector_{x}={operand.vector} must divide {operand.inner.upper()}={{inner_{x}}}, "
            f"ld{x}={{ld{x}}}, the batch stride and the address of {x.upper()}, with inc{x}=1",
        )
