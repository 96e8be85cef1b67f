"""The forward kernel's traits on one target (its MMAs, copies and LDS), and a spec's legality."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from rocke import SpecError
from rocke.family import ALIGNMENT
from rocke.ir import Scalar, f32, i8
from rocke.layout import Layout
from rocke.plugin import scalar_type
from rocke.target import SharedMmaAtom, Target
from rocke.tile import Load, Mma, Pipeline, Store, Tile
from rocke_family_attention._signature._tensors import FP8
from rocke_family_attention._spec._common import best_atom, check_heads, check_lds, check_registers
from rocke_family_attention._spec._forward import AttentionSpec, spec_fields

_PLACES_KEYS = ("cu_seqlens_k", "seqused_k", "block_table")


def validate(fields: Mapping[str, Any], target: Target) -> AttentionSpec:
    """Raises `SpecError` unless the kernels for these fields are correct on `target`."""
    return _legal(AttentionSpec(**spec_fields(fields)), target)


@functools.lru_cache(maxsize=1024)
def _legal(spec: AttentionSpec, target: Target) -> AttentionSpec:
    """A server meets new lengths all the time, and they lead to the same few specs."""
    if spec.kernel == "tiled":
        Traits(spec, target)
    elif spec.products:
        raise SpecError(f"the scalar kernel has no {spec.products} products")
    elif spec.splits > 1:
        raise SpecError("the scalar kernel does not split its keys")
    return spec


class Traits:
    """What a spec comes to in the tiled kernel. Making one refuses a spec that is not legal.

    Attributes:
        qk: The MMA of one slice of the queries and the keys.
        pv: The MMA of the weights and the values. The weights go to it in place.
        dtype: The type of the weights.
        query_slices: The names of Q's loads, one for each slice of the head.
        pipeline: It loads those, `k` and `v`, and stores `out`.
    """

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        self.spec, self.target = spec, target
        # Without fp8 products, fp8 is decoded to bf16, or to the type of Q.
        pv = "bf16" if spec.dtype in FP8 and not spec.products else spec.dtype
        qk = "int8" if spec.products == "int8" else pv
        self.dtype = scalar_type(pv)
        self._check_fields()

        tile, waves = {"q": spec.tile_q, "k": spec.tile_k}, {"q": spec.waves}
        self.slice = spec.tile_d // spec.k_slices
        self.qk = Mma(
            best_atom(target, qk, spec.atom, spec.tile_k, self.slice),
            {**tile, "d": self.slice},
            waves,
            over="d",
            along="k",
        )
        self.pv = Mma(
            best_atom(target, pv, spec.atom, spec.tile_dv, spec.tile_k),
            {**tile, "dv": spec.tile_dv},
            waves,
            over="k",
            along="dv",
            terms=self.qk.sums,
            in_turn=1 if spec.v_buffers or not self.qk.reader("k") else spec.vector,
        )
        self.pv.operand("q")

        # Before CUDA 13.3, ptxas can give away the registers of a wgmma operand that a loop keeps.
        if isinstance(self.qk.atom, SharedMmaAtom) and spec.queries != "lds":
            raise SpecError(f"an atom of {spec.atom} rows reads Q from LDS; set queries to lds")

        self.query_slices = [f"q{number}" for number in range(spec.k_slices)]
        self.pipeline = self._plan_pipeline()
        accumulators = max(len(mma.sums.elements) for mma in (self.qk, self.pv))
        check_registers(target, self.pipeline.threads, accumulators, "use more waves or fewer rows")
        check_lds(target, self.pipeline.shared_bytes, "use a smaller tile_k or fewer buffers")

    def scores(self) -> Tile:
        """Zeros in the form of a step's scores."""
        zeros = self.qk.zeros()
        return Tile.full(zeros.layout, 0, f32, zeros.width)

    def _plan_pipeline(self) -> Pipeline:
        spec, dtype = self.spec, scalar_type(self.spec.out_dtype)
        queries = dict.fromkeys(self.query_slices, self._queries())
        loads = {"k": self._keys(), "v": self._values(), **queries}
        is_mapped = spec.producer and dtype.bits == 16
        result = Store(self.pv.sums, dtype, "dv", mapped=is_mapped, width=spec.vector)
        stores = {"out": result} if spec.splits == 1 else {}
        return Pipeline(self.target, self.qk.threads, loads, stores, pingpong=spec.pingpong)

    def _queries(self) -> Load:
        spec = self.spec
        stays = spec.queries == "lds" and self._stored("q") == self.qk.atom.dtype
        return self._load(
            "q",
            {"q": spec.tile_q, "d": self.slice},
            self.qk.reader("q") if stays else self.qk.operand("q"),
            route="tma" if spec.producer else "registers" if spec.queries == "direct" else "staged",
            stages=1,
            overlay=int(spec.queries == "registers"),  # It has left LDS before K and V come.
        )

    def _keys(self) -> Load:
        spec = self.spec
        return self._load(
            "k",
            {"k": spec.tile_k, "d": self.slice},
            self.qk.reader("k"),
            **self._streamed("k", self.qk, spec.k_buffers),
            ahead=max(spec.k_buffers - 1, 1),
            slices=spec.k_slices,
        )

    def _values(self) -> Load:
        """A staggered V can even be loaded in the step that needs it."""
        spec, atom, tma = self.spec, self.pv.atom, self.target.tensor_copy
        shape, options = (
            {"k": spec.tile_k, "dv": spec.tile_dv},
            self._streamed("v", self.pv, spec.v_buffers),
        )
        if tma and isinstance(atom, SharedMmaAtom) and not atom.can_transpose:
            # The atom reads only rows of keys. For TMA, an earlier kernel has transposed V.
            options["layout"] = self.pv.in_shared_memory(shape, "k", tma)
            options |= {"fastest": "k"} if spec.producer else {"route": "staged"}
        ahead = max(spec.v_buffers - 1, int(not spec.staggered))
        return self._load(
            "v", shape, self.pv.reader("dv"), **options, ahead=ahead, late=not spec.early_v
        )

    def _streamed(self, tensor: str, mma: Mma, buffers: int) -> dict[str, Any]:
        """The options that the loads of K and V share."""
        spec = self.spec
        if isinstance(mma.atom, SharedMmaAtom) and not (
            buffers and self._stored(tensor) == mma.atom.dtype
        ):
            raise SpecError(f"an atom of {spec.atom} rows reads K and V from LDS, in Q's type")
        route = "tma" if spec.producer else "direct" if spec.direct else "staged"
        return {
            "route": route if buffers else "registers",
            "stages": max(buffers, 1),
            "lean": spec.lean,
            "parts": spec.page_parts,
        }

    def _load(
        self, tensor: str, shape: dict[str, int], reader: Layout | None, **options: Any
    ) -> Load:
        spec, dtype = self.spec, self._stored(tensor)
        is_quantised = dtype != scalar_type(spec.dtypes[tensor])
        width = ALIGNMENT if is_quantised else min(spec.vector, ALIGNMENT // dtype.bytes)
        options |= {"width": width, "banks": spec.banks}
        return Load(self.target, shape, dtype, reader, **options)

    def _stored(self, tensor: str) -> Scalar:
        is_quantised = self.spec.products == "int8" and tensor != "v"
        return i8 if is_quantised else scalar_type(self.spec.dtypes[tensor])

    def _check_fields(self) -> None:
        spec = self.spec
        if "fp32" in (spec.dtype, spec.kv_dtype):
            raise SpecError("the matrix units take 16-bit and 8-bit floats, not fp32")
        check_heads(spec.tile_d, spec.tile_dv)
        if spec.tile_d % spec.k_slices:
            raise SpecError(f"{spec.k_slices} slices do not divide a head of {spec.tile_d}")
        if spec.products and spec.tile_k.bit_count() != 1:
            raise SpecError(f"{spec.products} products need a tile_k that is a power of two")
        if spec.producer:
            self._check_producer()
        elif spec.direct and (spec.page_size or not spec.near):
            raise SpecError("direct copies need K and V that are near and not paged, or a producer")
        elif spec.pingpong:
            raise SpecError("ping-pong needs a producer")

    def _check_producer(self) -> None:
        spec, tma = self.spec, self.target.tensor_copy
        if not tma:
            raise SpecError(f"{self.target.name} has no TMA for a producer")
        rows = tma.period // tma.row_bytes
        sizes = {atom.shape[0] for atom in self.target.shared_mma_atoms}
        row_bytes = spec.vector * scalar_type(spec.kv_dtype).bytes
        has_lengths = not spec.dtypes.keys().isdisjoint(_PLACES_KEYS)
        for holds, need in (
            (spec.atom in sizes, f"an atom that reads LDS itself, of {sorted(sizes)} rows"),
            (spec.direct and spec.staggered, "direct copies and staggered waits"),
            (spec.k_slices == 1, "K in one slice"),
            (spec.kv_dtype not in FP8 or spec.products, "K and V that are not to be decoded"),
            (not (spec.transposes_values and has_lengths), "dense keys of one length for fp8"),
            (spec.page_rows % rows == 0, f"pages that are a multiple of {rows} keys"),
            (row_bytes >= tma.alignment, f"rows aligned to {tma.alignment} bytes"),
        ):
            if not holds:
                raise SpecError(f"a producer needs {need}")
