"""The forward kernel's traits on one target (its MMAs, copies and LDS), and a spec's legality."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal

from rocke import SpecError
from rocke.family import ALIGNMENT
from rocke.ir import Scalar, f32, i8
from rocke.layout import Layout
from rocke.plugin import scalar_type
from rocke.target import SharedMmaAtom, Target
from rocke.tile import Crew, Mma, Outbox, Route, Tile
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

        stays = spec.queries == "lds" and self._stored("q") == self.qk.atom.dtype
        reader = self.qk.reader("q") if stays else self.qk.operand("q")
        self.q = self._route("q", {"q": spec.tile_q, "d": self.slice}, reader)
        self.k = self._route("k", {"k": spec.tile_k, "d": self.slice}, self.qk.reader("k"))
        self.v = self._route("v", {"k": spec.tile_k, "dv": spec.tile_dv}, self.pv.reader("dv"))
        accumulators = max(len(mma.sums.elements) for mma in (self.qk, self.pv))
        check_registers(target, self.threads, accumulators, "use more waves or fewer rows")
        check_lds(target, self.lds_bytes, "use a smaller tile_k or fewer buffers")

    def scores(self) -> Tile:
        """Zeros in the form of a step's scores."""
        zeros = self.qk.zeros()
        return Tile.full(zeros.layout, 0, f32, zeros.width)

    @functools.cached_property
    def transposed(self) -> Layout | None:
        """How V lies in LDS, if the atom reads it there and only in rows of keys."""
        atom, tma, spec = self.pv.atom, self.target.tensor_copy, self.spec
        if not (tma and isinstance(atom, SharedMmaAtom)) or atom.can_transpose:
            return None
        return self.pv.in_shared_memory({"k": spec.tile_k, "dv": spec.tile_dv}, "k", tma)

    @property
    def q_sizes(self) -> list[int]:
        """The bytes of the slots that Q passes through or stays in."""
        return [self.q.tile_bytes] * self.spec.k_slices * (self.spec.queries != "direct")

    @property
    def ring_sizes(self) -> list[int]:
        spec = self.spec
        return [self.k.tile_bytes] * spec.k_buffers + [self.v.tile_bytes] * spec.v_buffers

    @functools.cached_property
    def roles(self) -> Crew:
        """The warp specialisation of a kernel with a producer. It has pipelines for Q, K and V."""
        counts = {self.q: 1, self.k: self.spec.k_buffers, self.v: self.spec.v_buffers}
        pipelines = [(count, route.tile_bytes) for route, count in counts.items()]
        return Crew(self.target, self.qk.threads, pipelines)

    @functools.cached_property
    def tma_store(self) -> Outbox | None:
        """With a producer, the TMA store of a whole 16-bit result. It gets the LDS that is left."""
        if self.spec.splits > 1 or (dtype := scalar_type(self.spec.out_dtype)).bits != 16:
            return None
        room = self.target.shared_bytes - self.roles.shared_bytes
        return Outbox.of(self.target, self.pv.sums, dtype, "dv", room)

    @property
    def warpgroups(self) -> int:
        """How many groups of waves there are that execute one matrix instruction together."""
        return self.spec.waves >> len(self.qk.atom.acc.wave)

    @property
    def threads(self) -> int:
        return self.roles.threads if self.spec.producer else self.qk.threads

    @property
    def lds_bytes(self) -> int:
        if self.spec.producer:
            return self.roles.shared_bytes + (self.tma_store.bytes if self.tma_store else 0)
        parts = sum(self.q_sizes), sum(self.ring_sizes)
        return sum(parts) if self.spec.queries == "lds" else max(parts)

    def _stored(self, tensor: str) -> Scalar:
        is_quantised = self.spec.products == "int8" and tensor != "v"
        return i8 if is_quantised else scalar_type(self.spec.dtypes[tensor])

    def _route(self, tensor: str, shape: dict[str, int], reader: Layout | None) -> Route:
        spec = self.spec
        buffers = {"q": 0, "k": spec.k_buffers, "v": spec.v_buffers}[tensor]
        dtype, mma = self._stored(tensor), self.pv if tensor == "v" else self.qk
        if tensor != "q" and not reader and not (buffers and dtype == mma.atom.dtype):
            raise SpecError(f"an atom of {spec.atom} rows reads K and V from LDS, in Q's type")
        banks: Literal["padded", "swizzled"] = "padded" if spec.banks == "padded" else "swizzled"
        is_quantised = dtype != scalar_type(spec.dtypes[tensor])
        layout = self.transposed if tensor == "v" else None
        return Route(
            self.target,
            shape,
            dtype,
            fastest=list(shape)[-1],
            width=ALIGNMENT if is_quantised else min(spec.vector, ALIGNMENT // dtype.bytes),
            reader=reader,
            direct=spec.direct and buffers > 0 and not layout,
            banks=banks,
            layout=layout,
        )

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
