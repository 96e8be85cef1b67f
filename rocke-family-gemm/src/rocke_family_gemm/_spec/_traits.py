"""A kernel's traits: its spec as resolved against a target, and all that follows from that."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from typing import Any

from attrs import frozen

from rocke.ir import Scalar, f32
from rocke.lang import Value, ceil_div
from rocke.target import ScaledMmaAtom, Target
from rocke.tile import Load, Mma, Pipeline, Schedule, Store
from rocke_family_gemm._formats import FLOAT4
from rocke_family_gemm._inputs import GATED, SCALES, Kind, read_inputs
from rocke_family_gemm._signature._matrices import VECTOR_BYTES
from rocke_family_gemm._spec._atoms import WIDENED_DTYPE
from rocke_family_gemm._spec._fields import UniversalGemmSpec

_PATHS: dict[str, Any] = {"default": "direct", "cshuffle": "lds", "engine": "tma"}
_EPILOGUES = {path: epilogue for epilogue, path in _PATHS.items()}


@frozen
class Operand:
    """How the kernel sees one matrix."""

    name: str
    dtype: Scalar
    outer: str
    inner: str
    vector: int


@frozen(kw_only=True)
class Traits:
    """A legal spec with no field left open, and what the kernels are built from."""

    spec: UniversalGemmSpec
    target: Target
    a: Operand
    b: Operand
    c: Operand
    mma: Mma
    schedule: Schedule
    is_grouped: bool = False

    @property
    def halves(self) -> int:
        """The products in a work tile. With a gate there are two, each `mma` on a half of B."""
        return halves_of(self.spec)

    def columns(self, of_b: Value) -> Value:
        """The columns of C, for so many of B."""
        return of_b if self.halves == 1 else of_b // self.halves

    @property
    def inputs(self) -> dict[str, Kind]:
        return read_inputs(self.spec.inputs)

    @property
    def block_scales(self) -> dict[str, Kind]:
        """The inputs that vary along K, and so belong to the main loop and not to the epilogue."""
        return {name: kind for name, kind in self.inputs.items() if kind.block}

    def block_of(self, scale: str) -> dict[str, int]:
        """The shape of the block of elements that one value of that scale is for."""
        rows, depth = self.block_scales[scale].block
        return {SCALES[scale]: rows, "k": depth // 2 if self.spec.dtype_a == FLOAT4 else depth}

    def scaled_columns(self, of_gate: Value) -> Value:
        """The columns that the gate takes up in the blocks of `scale_b`."""
        kind = self.block_scales.get("scale_b")
        if not (kind and kind.by_halves):
            return of_gate
        return ceil_div(of_gate, kind.block[0]) * kind.block[0]

    @property
    def is_microscaled(self) -> bool:
        return isinstance(self.mma.atom, ScaledMmaAtom)

    @property
    def is_widened(self) -> bool:
        return self.mma.atom.dtype != self.a.dtype

    @property
    def promotes(self) -> bool:
        return must_promote(self.spec, self.mma)

    @property
    def acc_dtype(self) -> Scalar:
        return f32 if self.promotes else self.mma.atom.acc_dtype

    @property
    def notes(self) -> tuple[str, ...]:
        spec, name, bits = self.spec, self.target.name, self.mma.atom.sum_bits
        if self.is_widened:
            pair = " and ".join(dict.fromkeys(map(str, (spec.dtype_a, spec.dtype_b))))
            remedy = f"they widen exactly to {WIDENED_DTYPE}"
            return (f"{name} has no matrix instruction for {pair}; {remedy}",)
        span = f"{spec.tile_k} of K, and is then added in fp32" if self.promotes else "all of K"
        return (f"the accumulator keeps about {bits} bits over {span}",) if bits else ()

    @property
    def output(self) -> Operand:
        """What the main kernel writes: C, or the partial sums of a split K."""
        if self.spec.split_k == 1:
            return self.c
        vector = min(self.c.vector, VECTOR_BYTES // f32.bytes)
        return Operand("partial", self.acc_dtype, self.c.outer, self.c.inner, vector)

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """It loads `a`, `b` and with a gate `up`, which is B's second half. It stores `c`."""
        spec, sums, output = self.spec, self.mma.sums, self.output
        a, b = self._load(self.a, "m"), self._load(self.b, "n")
        loads = {"a": a, **dict.fromkeys(("b", "up")[: self.halves], b)}
        result = sums.onto("mn") if spec.warp_k > 1 else sums
        is_mapped, path = not self.why_c_has_no_map, _PATHS.get(spec.epilogue or "")
        return Pipeline(
            self.target,
            self.mma.threads,
            loads,
            {"c": Store(result, output.dtype, output.inner, is_mapped, path, output.vector)},
            together=[list(loads)],
            scratch_bytes=math.prod(sums.shape.values()) * f32.bytes if spec.warp_k > 1 else 0,
            pingpong=self.schedule.pingpong,
        )

    @property
    def epilogue(self) -> str:
        """How C is stored: as the spec says, or else as the pipeline chooses."""
        return self.spec.epilogue or _EPILOGUES[self.pipeline.paths["c"]]

    @property
    def why_c_has_no_map(self) -> str | None:
        """What a TMA store lacks, if anything."""
        spec, tma = self.spec, self.target.tensor_copy
        if not (tma and self.schedule.producer):
            return "needs pipeline producer; use default or cshuffle"
        if spec.split_k > 1 or spec.warp_k > 1:
            return "stores finished tiles; leave split_k and warp_k at 1"
        if self.c.vector * self.c.dtype.bytes < tma.alignment:
            return f"needs C's rows aligned to {tma.alignment} bytes"
        return None

    def _load(self, operand: Operand, axis: str) -> Load:
        tile, reader, options = (
            self.tile_of(operand),
            self.mma.reader(axis),
            self.schedule.load_options,
        )
        return Load(self.target, tile, operand.dtype, reader, width=operand.vector, **options)

    @property
    def tma_operands(self) -> tuple[Operand, ...]:
        """The matrices that TMA moves."""
        loaded = (self.a, self.b) if self.schedule.producer else ()
        return (*loaded, self.c) if self.epilogue == "engine" else loaded

    def tile_of(self, operand: Operand) -> dict[str, int]:
        return {axis: self.mma.shape[axis] for axis in (operand.outer, operand.inner)}

    @property
    def kernel_name(self) -> str:
        """A name that tells specs apart, but for their counts of splits and their punctuation."""
        spec = self.spec
        options = {
            f"stages{spec.stages}": self.schedule.buffers > 2,
            "direct": spec.direct_to_lds,
            "unswizzled": not spec.lds_swizzle,
            "chiplet": spec.chiplet_swizzle,
            "persistent": spec.persistent,
            "split": spec.split_k > 1,
            "batched": spec.batched,
            "wide": spec.wide,
            "fast": spec.fast_accum,
        }
        parts = [
            re.sub(r"\W|^(?=\d)", "_", spec.name, flags=re.ASCII),
            *(_short(str(dtype)) for dtype in dict.fromkeys((spec.dtype_a, spec.dtype_b))),
            f"{_short(str(spec.dtype_c))}_{spec.layout}".lower(),
            f"t{spec.tile_m}x{spec.tile_n}x{spec.tile_k}",
            f"w{spec.warp_m}x{spec.warp_n}x{spec.warp_k}",
            f"a{spec.warp_tile_m}x{spec.warp_tile_n}x{spec.warp_tile_k}",
            f"v{spec.vector_a}{spec.vector_b}{spec.vector_c}",
            spec.pipeline,
            self.epilogue,
        ]
        parts += (name for name, chosen in options.items() if chosen)
        if spec.inputs or spec.formula:
            # Written out, they would be too long for a file's name.
            text = f"{spec.inputs} {spec.vector_inputs} {spec.formula}"
            parts += [*self.inputs, hashlib.sha256(text.encode()).hexdigest()[:16]]
        return "grouped_" * self.is_grouped + "_".join([*parts, *filter(None, [spec.activation])])


def _short(dtype: str) -> str:
    return dtype.split("_")[1] if "_" in dtype else dtype


def must_promote(spec: UniversalGemmSpec, mma: Mma) -> bool:
    """Whether each step's product starts from zero, and is then added to an fp32 accumulator."""
    has_blocks = any(kind.block for kind in read_inputs(spec.inputs).values())
    is_short = mma.atom.sum_bits is not None and not spec.fast_accum
    return is_short or (has_blocks and not isinstance(mma.atom, ScaledMmaAtom))


def halves_of(spec: UniversalGemmSpec) -> int:
    return 2 if spec.activation == GATED else 1
