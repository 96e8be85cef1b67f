"""The legality function: a spec resolved against a target, or the reason why it cannot be."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from rocke import SpecError
from rocke.ir import Scalar, f32
from rocke.layout import span
from rocke.plugin import scalar_type
from rocke.target import MmaAtom, Target
from rocke.tile import Mma, Schedule, copy_atom
from rocke_family_gemm._request import VECTOR_BYTES, axes
from rocke_family_gemm._spec import UniversalGemmSpec

_MAX_SUMS = 256
"""For each thread. With more, a kernel does little but spill, and takes minutes to compile."""


@frozen
class Operand:
    """How the kernel sees one matrix."""

    name: str
    dtype: Scalar
    outer: str
    inner: str
    vector: int


@frozen(kw_only=True)
class Design:
    """A legal spec with no field left open, and what the kernels are built from."""

    spec: UniversalGemmSpec
    target: Target
    a: Operand
    b: Operand
    c: Operand
    mma: Mma
    schedule: Schedule

    @property
    def product(self) -> Operand:
        """What the main kernel writes: C, or the partial sums of a split K."""
        if self.spec.split_k == 1:
            return self.c
        vector = min(self.c.vector, VECTOR_BYTES // f32.bytes)
        return Operand("partial", f32, self.c.outer, self.c.inner, vector)

    @property
    def lds_bytes(self) -> int:
        """The epilogue reuses the pipeline's memory."""
        spec = self.spec
        staged = (spec.tile_m + spec.tile_n) * spec.tile_k * self.a.dtype.bytes
        tile = spec.tile_m * spec.tile_n
        return max(
            staged * self.schedule.buffers,
            tile * spec.warp_k * f32.bytes if spec.warp_k > 1 else 0,
            tile * self.product.dtype.bytes if spec.epilogue == "cshuffle" else 0,
        )

    @property
    def kernel_name(self) -> str:
        """It tells every two specs apart, but for punctuation in their names."""
        spec = self.spec
        options = {
            f"stages{spec.stages}": self.schedule.buffers > 2,
            "direct": spec.direct_to_lds,
            "unswizzled": not spec.lds_swizzle,
            "chiplet": spec.chiplet_swizzle,
            "persistent": spec.persistent,
            f"split{spec.split_k}": spec.split_k > 1,
            "batched": spec.batched,
            "wide": spec.wide,
        }
        parts = [
            re.sub(r"\W|^(?=\d)", "_", spec.name, flags=re.ASCII),
            f"{spec.dtype_a}_{spec.dtype_c}_{spec.layout}".lower(),
            f"t{spec.tile_m}x{spec.tile_n}x{spec.tile_k}",
            f"w{spec.warp_m}x{spec.warp_n}x{spec.warp_k}",
            f"a{spec.warp_tile_m}x{spec.warp_tile_n}x{spec.warp_tile_k}",
            f"v{spec.vector_a}{spec.vector_b}{spec.vector_c}",
            spec.pipeline,
            spec.epilogue,
        ]
        return "_".join([*parts, *(name for name, chosen in options.items() if chosen)])


def design(fields: Mapping[str, Any], target: Target) -> Design:
    """Raises `SpecError` unless the kernels for these fields are correct on `target`."""
    given = UniversalGemmSpec.from_dict(fields)
    dtype, layout = given.dtype_a or given.dtype_b or "fp16", given.layout or "RCR"
    if given.dtype_b not in (None, dtype):
        raise SpecError(f"dtype_a {dtype} and dtype_b {given.dtype_b} differ; use one for both")
    out_dtype = given.dtype_c or dtype
    a = _operand("a", dtype, layout, given.vector_a)
    b = _operand("b", dtype, layout, given.vector_b)
    c = _operand("c", out_dtype, layout, given.vector_c)

    atom = _atom(given, dtype, target)
    shape = {"m": given.tile_m, "n": given.tile_n, "k": given.tile_k}
    waves = {"m": given.warp_m, "n": given.warp_n, "k": given.warp_k}
    mma = Mma(atom, shape, waves, over="k", along=c.inner)
    _check_threads(given, mma, target)
    schedule = _schedule(given)
    if schedule.direct:
        _check_direct_copies(given, (a, b), shape, target)

    filled = {
        **dict(zip(("warp_tile_m", "warp_tile_n", "warp_tile_k"), atom.shape, strict=True)),
        "dtype_a": dtype,
        "dtype_b": dtype,
        "dtype_c": out_dtype,
        "layout": layout,
        **{f"vector_{operand.name}": operand.vector for operand in (a, b, c)},
        "batched": False,
        "wide": False,
        "stages": schedule.buffers,
        "wave_size": target.wave_size,
        "block_size": mma.threads,
    }
    spec = UniversalGemmSpec.from_dict(filled | given.to_dict())
    result = Design(spec=spec, target=target, a=a, b=b, c=c, mma=mma, schedule=schedule)
    if result.lds_bytes > target.shared_bytes:
        raise SpecError(
            f"LDS budget {result.lds_bytes} > {target.shared_bytes} cap on {target.name}; "
            "use a smaller tile or fewer stages"
        )
    return result


def _operand(name: str, dtype: str, layout: str, vector: int | None) -> Operand:
    scalar = scalar_type(dtype)
    longest = VECTOR_BYTES // scalar.bytes
    if vector and vector > longest:
        raise SpecError(f"vector_{name} {vector} > {longest} elements of {dtype} in one access")
    return Operand(name, scalar, *axes(name, layout), vector or longest)


def _atom(spec: UniversalGemmSpec, dtype: str, target: Target) -> MmaAtom:
    wanted = (spec.warp_tile_m, spec.warp_tile_n, spec.warp_tile_k)
    atoms = [atom for atom in target.mma_atoms if atom.dtype == scalar_type(dtype)]
    matching = [
        atom
        for atom in atoms
        if all(want in (None, have) for want, have in zip(wanted, atom.shape, strict=True))
    ]
    if not matching:
        shapes = (wanted, *(atom.shape for atom in atoms))
        asked, *known = (f"({','.join(str(n or '_') for n in shape)})" for shape in shapes)
        raise SpecError(
            f"unsupported {dtype} warp_tile {asked} on {target.name}; "
            f"choose from {', '.join(known) or '(none)'}"
        )

    def preference(atom: MmaAtom) -> tuple[bool, int, int]:
        m, n, k = atom.shape
        return (True, m * n, k) if spec.tile_k % (spec.warp_k * k) else (False, m * n, -k)

    return min(matching, key=preference)


def _check_threads(spec: UniversalGemmSpec, mma: Mma, target: Target) -> None:
    if spec.wave_size not in (None, target.wave_size):
        raise SpecError(f"wave_size is {spec.wave_size}, but {target.name} has {target.wave_size}")
    if spec.block_size not in (None, mma.threads):
        raise SpecError(f"block_size is {spec.block_size}, but these warps make {mma.threads}")
    if mma.threads > target.max_threads:
        raise SpecError(
            f"{mma.threads} threads > {target.max_threads} cap on {target.name}; use fewer warps"
        )
    if (sums := spec.tile_m * spec.tile_n * spec.warp_k // mma.threads) > _MAX_SUMS:
        raise SpecError(f"{sums} sums a thread > {_MAX_SUMS} cap; use more warps or a smaller tile")


def _schedule(spec: UniversalGemmSpec) -> Schedule:
    stages = spec.stages or (2 if spec.pipeline == "compv4" else 1)
    if (stages > 1) != (spec.pipeline == "compv4"):
        raise SpecError(
            f"{spec.pipeline} cannot have {stages} stages; compv4 has 2 or more, others 1"
        )
    return Schedule(
        buffers=stages,
        prefetch=spec.pipeline != "mem",
        direct=spec.direct_to_lds,
        swizzle=spec.lds_swizzle,
    )


def _check_direct_copies(
    spec: UniversalGemmSpec, operands: tuple[Operand, ...], shape: Mapping[str, int], target: Target
) -> None:
    if spec.wide:
        raise SpecError("direct_to_lds cannot reach across negative or huge strides; turn it off")
    for operand in operands:
        size = operand.dtype.bytes
        block = math.prod(span(shape[axis]) for axis in (operand.outer, operand.inner))
        if not copy_atom(target, operand.vector * size, block * size):
            raise SpecError(
                f"{target.name} has no direct_to_lds copy for {operand.name.upper()}'s vectors of "
                f"{operand.vector * size} bytes; turn it off, or align the rows"
            )
