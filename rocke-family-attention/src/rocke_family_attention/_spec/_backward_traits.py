"""The backward kernels' traits on one target (MMAs, copies and LDS), and a spec's legality."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from rocke import ArgumentError, SpecError
from rocke.ir import f32
from rocke.layout import Layout, steps
from rocke.plugin import scalar_type
from rocke.target import MmaAtom, SharedMmaAtom, Target
from rocke.tile import Load, Mma, Pipeline, RouteName, Store, copy_atom
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._spec._backward import BackwardSpec, backward_spec_fields
from rocke_family_attention._spec._common import (
    along,
    best_atom,
    check_heads,
    check_lds,
    check_registers,
)
from rocke_family_attention._spec._workspace import PARTS, RUN, STATISTICS

FEATURES = dict.fromkeys(("q", "k", "dq", "dk"), "d") | dict.fromkeys(
    ("v", "out", "dv", "dout"), "dv"
)
_TENSORS = {"q": {"d": "q", "dv": "dout"}, "k": {"d": "k", "dv": "v"}}


def validate(fields: Mapping[str, Any], target: Target) -> BackwardSpec:
    """Raises `SpecError` unless the kernels for these fields are correct on `target`."""
    spec = BackwardSpec(**backward_spec_fields(fields))
    try:
        sizes = dict.fromkeys(("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k", "hdim_q"), 1)
        AttentionBackwardRequest(**sizes, dtype=spec.dtype, inputs=spec.inputs)
    except ArgumentError as error:
        raise SpecError(str(error)) from None
    if spec.kernel == "tiled":
        kernel_traits(spec, target)
    elif spec.splits > 1:
        raise SpecError("the scalar kernel does not split its heads")
    return spec


def kernel_traits(spec: BackwardSpec, target: Target) -> list[BackwardTraits]:
    """The traits of each of the tiled kernels, in launch order."""
    _check_fields(spec, target)
    of_keys = [("dk", "dv")] if spec.together else [("dk",), ("dv",)]
    return [BackwardTraits(spec, target, results) for results in (("dq",), *of_keys)]


def _check_fields(spec: BackwardSpec, target: Target) -> None:
    if spec.dtype == "fp32":
        raise SpecError("the matrix units take 16-bit floats, not fp32")
    check_heads(spec.tile_d, spec.tile_dv)
    if spec.group % spec.splits:
        raise SpecError(f"{spec.splits} splits do not divide a group of {spec.group} heads")
    reads_lds = any(atom.shape[0] == spec.atom for atom in target.shared_mma_atoms)
    # Before CUDA 13.3, ptxas can give away the registers of a wgmma operand that a loop keeps.
    if reads_lds and spec.held != "lds":
        raise SpecError(f"an atom of {spec.atom} rows reads its operands from LDS; set held to lds")
    if spec.producer:
        if not (tma := target.tensor_copy):
            raise SpecError(f"{target.name} has no TMA for a producer")
        if not (reads_lds and spec.direct and spec.vector * 2 >= tma.alignment):
            raise SpecError(
                "a producer needs an atom that reads LDS itself, direct copies, and rows aligned "
                f"to {tma.alignment} bytes"
            )
    elif spec.direct and not spec.near:
        raise SpecError("direct copies need tensors that are near, or a producer")
    elif spec.pingpong:
        raise SpecError("ping-pong needs a producer")


class BackwardTraits:
    """One tiled kernel, which holds rows along the axis `outer` and loops along `inner`.

    Each side has two tensors: q and dout, or k and v. They go by their features, `d` and `dv`.

    Attributes:
        results: The gradients that it writes.
        rows, dq_rows: How many rows a work tile has in this kernel, and in the kernel for dq.
        score_mmas: The MMAs of a held tile and a step's, which give the scores and dP.
        result_mmas: The MMAs that give the results. P and dS go to them in place.
        queries: One element for each query, in every thread that has a score of it.
        held, streamed: The tensors that stay for a work tile, and those that come step by step.
        pipeline: It loads those, and stores the results.
    """

    def __init__(self, spec: BackwardSpec, target: Target, results: tuple[str, ...]) -> None:
        self.spec, self.target, self.dtype = spec, target, scalar_type(spec.dtype)
        self.results = {FEATURES[name]: name for name in results}
        self.outer, self.inner = ("q", "k") if results == ("dq",) else ("k", "q")
        self.waves, self.step, self.buffers = (
            (spec.dq_waves, spec.dq_step, spec.dq_buffers)
            if self.outer == "q"
            else (spec.dkv_waves, spec.dkv_step, spec.dkv_buffers)
        )
        self.is_persistent = spec.persistent and self.outer == "k"
        self.splits = spec.splits if self.outer == "k" else 1
        self.features = {"d": spec.tile_d, "dv": spec.tile_dv}
        self.rows = self._count_warpgroups(self.waves, self.step) * spec.atom
        self.dq_rows = self._count_warpgroups(spec.dq_waves, spec.dq_step) * spec.atom

        # dv needs only the weights.
        paired = ("d", "dv") if "d" in self.results else ("d",)
        self.score_mmas = {x: self._product(x, over=x, along=self.inner) for x in paired}
        self.scores = self.score_mmas["d"].sums
        self.queries = along(self.scores, "q")
        # A step's tile lies with its features together, so threads take those in runs.
        reads_runs = self.score_mmas["d"].reader(self.inner) and not target.transpose_atoms
        run = 4 if spec.lean else 8
        options = {"terms": self.scores, "in_turn": run if reads_runs else 1}
        self.result_mmas = {
            x: self._product(x, over=self.inner, along=x, **options) for x in self.results
        }
        for product in self.result_mmas.values():
            product.operand(self.outer)

        self.held = {x: _TENSORS[self.outer][x] for x in paired}
        self.streamed = dict(_TENSORS[self.inner])
        if self.inner == "q":
            self.streamed[STATISTICS] = STATISTICS
        self.pipeline = self._plan_pipeline()
        mmas = (*self.score_mmas.values(), *self.result_mmas.values())
        accumulators = sum(len(mma.sums.elements) for mma in mmas)
        remedy = "use a shorter step, or turn together off"
        check_registers(target, self.pipeline.threads, accumulators, remedy)
        check_lds(target, self.pipeline.shared_bytes, "use a shorter step or fewer buffers")

    @functools.cached_property
    def statistics(self) -> Layout:
        """`queries` for each part in turn. TMA brings a whole panel of parts."""
        count, tma = 1 << (len(PARTS) - 1).bit_length(), self.target.tensor_copy
        if tma and self.spec.producer:
            count = tma.period // tma.row_bytes
        register = (*self.queries.register, *steps("part", 1, count))
        return evolve(self.queries, shape={"part": count, "q": self.step}, register=register)

    def _atom(self, columns: int, terms: int) -> MmaAtom | SharedMmaAtom:
        return best_atom(self.target, self.dtype, self.spec.atom, columns, terms)

    def _count_warpgroups(self, waves: int, step: int) -> int:
        return max(waves >> len(self._atom(step, self.spec.tile_d).acc.wave), 1)

    def _product(self, features: str, *, over: str, along: str, **options: Any) -> Mma:
        shape = {self.outer: self.rows, self.inner: self.step, features: self.features[features]}
        atom = self._atom(shape[along], shape[over])
        return Mma(atom, shape, {self.outer: self.waves}, over=over, along=along, **options)

    def _plan_pipeline(self) -> Pipeline:
        spec, is_whole = self.spec, self.splits == 1
        loads = {name: self._held(x) for x, name in self.held.items()}
        for x, name in self.streamed.items():
            loads[name] = self._of_statistics() if name == STATISTICS else self._streamed(x)
        dtype, is_mapped = self.dtype if is_whole else f32, spec.producer and is_whole
        stores = {
            name: Store(self.result_mmas[x].sums, dtype, x, mapped=is_mapped, width=spec.vector)
            for x, name in self.results.items()
        }
        threads = self.score_mmas["d"].threads
        return Pipeline(
            self.target, threads, loads, stores, pingpong=spec.pingpong, producer_registers=24
        )

    def _held(self, features: str) -> Load:
        mma, stays = self.score_mmas[features], self.spec.held == "lds"
        shape = {self.outer: self.rows, features: self.features[features]}
        reader = mma.reader(self.outer) if stays else mma.operand(self.outer)
        route: RouteName = self._route if stays else "registers"
        width = self.spec.vector
        return Load(self.target, shape, self.dtype, reader, width=width, route=route, stages=1)

    def _streamed(self, features: str) -> Load:
        uses = (self.score_mmas, self.inner), (self.result_mmas, features)
        reader, *also = (mmas[features].reader(axis) for mmas, axis in uses if features in mmas)
        shape = {self.inner: self.step, features: self.features[features]}
        options = {**self._depth, "width": self.spec.vector, "also": [*filter(None, also)]}
        return Load(self.target, shape, self.dtype, reader, route=self._route, **options)

    def _of_statistics(self) -> Load:
        """Staged beside direct copies, they would wait for every copy."""
        layout, route = self.statistics, self._route
        atom = copy_atom(self.target, RUN * f32.bytes, math.prod(layout.shape.values()) * f32.bytes)
        route = "staged" if route == "direct" and not (atom and atom.can_mask) else route
        reader = None if self.spec.producer else layout
        return Load(self.target, layout.shape, f32, reader, width=RUN, route=route, **self._depth)

    @property
    def _route(self) -> RouteName:
        return "tma" if self.spec.producer else "direct" if self.spec.direct else "staged"

    @property
    def _depth(self) -> dict[str, Any]:
        """The options that all the streamed loads share."""
        return {"stages": self.buffers, "ahead": self.buffers - 1, "lean": self.spec.lean}
