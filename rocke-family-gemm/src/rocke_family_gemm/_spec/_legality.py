"""The legality function: a spec's traits on a target, or the reason why it has none."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from rocke import ArgumentError, SpecError
from rocke.layout import span
from rocke.plugin import dtype_name, scalar_type
from rocke.target import SharedMmaAtom, Target
from rocke.tile import Mma, Schedule, copy_atom, panels
from rocke_family_gemm._formats import FLOAT8, result_dtype
from rocke_family_gemm._inputs import GATED, read_inputs
from rocke_family_gemm._signature._dense import known_formula
from rocke_family_gemm._signature._matrices import VECTOR_BYTES, axes
from rocke_family_gemm._spec._atoms import atoms_for
from rocke_family_gemm._spec._fields import MAX_TILE, UniversalGemmSpec
from rocke_family_gemm._spec._traits import Operand, Traits, halves_of, must_promote

_MAX_ACCUMULATORS = 256
"""The most in a thread. With more, a kernel does little but spill, and compiles for minutes."""
_MAX_PROMOTED = 192
"""The most accumulators in a thread, with one warpgroup atom's, that leave room for the rest."""


def resolve(fields: Mapping[str, Any], target: Target) -> Traits:
    """The traits for these fields. Raises `SpecError` unless the kernels are right on `target`."""
    given = UniversalGemmSpec.from_dict(fields)
    dtype, layout = given.dtype_a or given.dtype_b or "fp16", given.layout or "RCR"
    if (dtype_b := given.dtype_b or dtype) != dtype and not {dtype, dtype_b} <= {*FLOAT8}:
        raise SpecError(f"dtype_a {dtype} and dtype_b {given.dtype_b} differ; use one for both")
    usual = result_dtype(dtype, is_plain=not (given.inputs or given.activation or given.formula))
    if (out_dtype := given.dtype_c or usual) == "int32" != usual:
        raise SpecError("dtype_c int32 is for int8 with no inputs and no epilogue; use a float")
    a = _operand("a", dtype, layout, given.vector_a)
    b = _operand("b", dtype_b, layout, given.vector_b)
    c = _operand("c", out_dtype, layout, given.vector_c)

    mma, schedule = _mma(given, (dtype, dtype_b), (a, b, c), target), _schedule(given)
    atom, acc = mma.atom.shape, dtype_name(mma.atom.acc_dtype)
    if given.dtype_acc not in (None, acc):
        raise SpecError(f"dtype_acc is {given.dtype_acc}, but {dtype} is summed in {acc}")
    filled = {
        **dict(zip(("warp_tile_m", "warp_tile_n", "warp_tile_k"), atom, strict=True)),
        "dtype_a": dtype,
        "dtype_b": dtype_b,
        "dtype_acc": acc,
        "dtype_c": out_dtype,
        "layout": layout,
        **{f"vector_{operand.name}": operand.vector for operand in (a, b, c)},
        "batched": False,
        "wide": False,
        "fast_accum": False,
        "stages": schedule.buffers,
        "wave_size": target.wave_size,
        "block_size": mma.threads,
    }
    vector = {"vector_inputs": given.vector_inputs or 1 if given.inputs else None}
    spec = UniversalGemmSpec.from_dict(filled | given.to_dict() | vector)
    try:
        known_formula(spec.formula, spec.inputs)
    except ArgumentError as error:
        raise SpecError(str(error)) from None
    if spec.activation != GATED and any(x.by_halves for x in read_inputs(spec.inputs).values()):
        raise SpecError(f"scale_b has blocks for each half of b; that needs {GATED}")
    result = Traits(spec=spec, target=target, a=a, b=b, c=c, mma=mma, schedule=schedule)
    schedule.require(target, mma.threads)
    if schedule.direct:
        _check_direct_copies(result)
    _check_threads(result)
    _check_blocks(result)
    if spec.epilogue == "engine" and (reason := result.why_c_has_no_map):
        raise SpecError(f"epilogue engine {reason}")
    if (needed := result.pipeline.shared_bytes) > target.shared_bytes:
        raise SpecError(
            f"LDS budget {needed} > {target.shared_bytes} cap on {target.name}; "
            "use a smaller tile or fewer stages"
        )
    stored = spec.to_dict() | {"epilogue": result.epilogue}
    return result if spec.epilogue else evolve(result, spec=UniversalGemmSpec.from_dict(stored))


def _operand(name: str, dtype: str, layout: str, vector: int | None) -> Operand:
    scalar = scalar_type(dtype)
    longest = VECTOR_BYTES // scalar.bytes
    if vector and vector > longest:
        raise SpecError(f"vector_{name} {vector} > {longest} elements of {dtype} in one access")
    return Operand(name, scalar, *axes(name, layout), vector or longest)


def _mma(
    spec: UniversalGemmSpec, dtypes: tuple[str, str], operands: Sequence[Operand], target: Target
) -> Mma:
    """The tiled MMA, with the best atom that matches the spec and divides its tile."""
    *inputs, c = operands
    atoms, formats = atoms_for(spec, dtypes, target)
    wanted = (spec.warp_tile_m, spec.warp_tile_n, spec.warp_tile_k)
    if spec.tile_n % halves_of(spec):
        raise SpecError(f"tile_n is {spec.tile_n}; {GATED} needs an even one")
    shape = {"m": spec.tile_m, "n": spec.tile_n // halves_of(spec), "k": spec.tile_k}
    waves = {"m": spec.warp_m, "n": spec.warp_n, "k": spec.warp_k}

    refusals = []
    for atom in atoms:
        if all(want in (None, have) for want, have in zip(wanted, atom.shape, strict=True)):
            # A square atom can be turned so that a thread's accumulators are neighbours in C.
            is_square, (natural,) = atom.shape[0] == atom.shape[1], atom.acc.register[0]
            try:
                mma = Mma(atom, shape, waves, over="k", along=c.inner if is_square else natural)
                if mma.format("m") != formats[0]:
                    continue
                if isinstance(atom, SharedMmaAtom) and (tma := target.tensor_copy):
                    _require_room_to_promote(spec, mma)
                    for x in inputs:
                        mma.require_panels({n: shape[n] for n in (x.outer, x.inner)}, x.inner, tma)
                return mma
            except SpecError as error:
                refusals.append((atom.shape, error))
    if refusals:
        reason = min(refusals, key=lambda refusal: refusal[0])[1]
        raise SpecError(f"{GATED} halves tile_n, and {reason}") if halves_of(spec) > 1 else reason
    shapes = (wanted, *sorted({atom.shape for atom in atoms}))
    asked, *known = (f"({','.join(str(n or '_') for n in shape)})" for shape in shapes)
    raise SpecError(
        f"unsupported {formats[0]} warp_tile {asked} on {target.name}; "
        f"choose from {', '.join(known) or '(none)'}"
    )


def _require_room_to_promote(spec: UniversalGemmSpec, mma: Mma) -> None:
    count = len(mma.sums.elements) * halves_of(spec) + len(mma.atom.acc.elements)
    if must_promote(spec, mma) and count > _MAX_PROMOTED:
        raise SpecError(
            f"with one step's, {count} accumulators a thread > {_MAX_PROMOTED} cap; "
            "use a smaller tile or warp_tile_n"
        )


def _check_blocks(traits: Traits) -> None:
    for name in traits.block_scales if traits.promotes else ():
        if (depth := traits.block_of(name)["k"]) % traits.spec.tile_k:
            raise SpecError(
                f"tile_k is {traits.spec.tile_k}; it must divide the {depth} of {name}'s blocks"
            )


def _schedule(spec: UniversalGemmSpec) -> Schedule:
    has_producer, is_pingpong = spec.pipeline == "producer", spec.pipeline == "pingpong"
    is_ring = spec.pipeline not in ("mem", "compv3")
    stages = spec.stages or 1 + is_ring + (is_pingpong and spec.direct_to_lds)
    if (stages > 1) != is_ring:
        remedy = "use 2 or more" if is_ring else "use compv4"
        raise SpecError(f"{spec.pipeline} cannot have {stages} stages; {remedy}")
    if is_pingpong and (lap := stages * spec.tile_k) > MAX_TILE:
        raise SpecError(f"pingpong's stages span {lap} of K > {MAX_TILE} cap; use a smaller tile_k")
    if has_producer and spec.direct_to_lds:
        raise SpecError("a producer has copies of its own; leave direct_to_lds off")
    return Schedule(
        buffers=stages,
        prefetch=spec.pipeline != "mem",
        direct=spec.direct_to_lds or has_producer,
        swizzle=spec.lds_swizzle,
        producer=has_producer,
        pingpong=is_pingpong,
    )


def _check_threads(traits: Traits) -> None:
    spec, target, consumers = traits.spec, traits.target, traits.mma.threads
    if spec.wave_size != target.wave_size:
        raise SpecError(f"wave_size is {spec.wave_size}, but {target.name} has {target.wave_size}")
    if spec.block_size != consumers:
        raise SpecError(f"block_size is {spec.block_size}, but these warps make {consumers}")
    if (threads := traits.pipeline.threads) > target.max_threads:
        raise SpecError(
            f"{threads} threads > {target.max_threads} cap on {target.name}; use fewer warps"
        )
    if (count := len(traits.mma.sums.elements) * traits.halves) > _MAX_ACCUMULATORS:
        raise SpecError(
            f"{count} accumulators a thread > {_MAX_ACCUMULATORS} cap; "
            "use more warps or a smaller tile"
        )


def _check_direct_copies(traits: Traits) -> None:
    target, tma = traits.target, traits.target.tensor_copy
    what = "pipeline producer" if traits.schedule.producer else "direct_to_lds"
    if traits.spec.wide:
        raise SpecError(f"{what} cannot reach across negative or huge strides; do without it")
    for operand in (traits.a, traits.b):
        tile, size = traits.tile_of(operand), operand.dtype.bytes
        vector, block = operand.vector * size, math.prod(map(span, tile.values())) * size
        if not traits.schedule.producer:
            possible = copy_atom(target, vector, block) is not None
        elif tma is None:
            raise SpecError(f"{target.name} has no TMA for a producer; use compv4")
        else:
            panels(tile, operand.inner, operand.dtype, tma)
            possible = vector >= tma.alignment
        if not possible:
            raise SpecError(
                f"{target.name} has no {what} copy for {operand.name.upper()}'s vectors of "
                f"{vector} bytes; do without it, or align the rows"
            )
