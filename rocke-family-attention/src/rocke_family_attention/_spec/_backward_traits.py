"""What a spec means on one target: its walks, their products and LDS. The legality function."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from rocke import ArgumentError, SpecError
from rocke.family import stored_type
from rocke.ir import f32
from rocke.layout import Layout, steps
from rocke.target import MmaAtom, SharedMmaAtom, Target
from rocke.tile import Crew, Mma, Outbox, Route, copy_atom
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._spec._backward import BackwardSpec, spec_fields
from rocke_family_attention._spec._forward_traits import MAX_HEAD, best_atom
from rocke_family_attention._spec._workspace import PARTS, RUN, STATISTICS

FEATURES = dict.fromkeys(("q", "k", "dq", "dk"), "d") | dict.fromkeys(
    ("v", "out", "dv", "dout"), "dv"
)
_TENSORS = {"q": {"d": "q", "dv": "dout"}, "k": {"d": "k", "dv": "v"}}

_MAX_SUMS = 256


def validate(fields: Mapping[str, Any], target: Target) -> BackwardSpec:
    """Raises `SpecError` unless the kernels for these fields are correct on `target`."""
    spec = BackwardSpec(**spec_fields(fields))
    try:
        sizes = dict.fromkeys(("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k", "hdim_q"), 1)
        AttentionBackwardRequest(**sizes, dtype=spec.dtype, inputs=spec.inputs)
    except ArgumentError as error:
        raise SpecError(str(error)) from None
    if spec.kernel == "tiled":
        designs(spec, target)
    elif spec.splits > 1:
        raise SpecError("the scalar kernel does not split its heads")
    return spec


def designs(spec: BackwardSpec, target: Target) -> list[Design]:
    """Of the tiled kernels, in launch order."""
    _check_fields(spec, target)
    of_keys = [("dk", "dv")] if spec.together else [("dk",), ("dv",)]
    return [Design(spec, target, results) for results in (("dq",), *of_keys)]


def _check_fields(spec: BackwardSpec, target: Target) -> None:
    if spec.dtype == "fp32":
        raise SpecError("the matrix units take 16-bit floats, not fp32")
    if max(spec.tile_d, spec.tile_dv) > MAX_HEAD:
        raise SpecError(f"a head of more than {MAX_HEAD} features does not fit in the registers")
    if spec.group % spec.splits:
        raise SpecError(f"{spec.splits} splits do not divide a group of {spec.group} heads")
    reads_lds = any(atom.shape[0] == spec.atom for atom in target.shared_mma_atoms)
    # Before CUDA 13.3, ptxas can give away the registers of a wgmma operand that a loop keeps.
    if reads_lds and spec.held != "lds":
        raise SpecError(f"an atom of {spec.atom} rows reads its operands from LDS; set held to lds")
    if spec.producer:
        if not (engine := target.tensor_copy):
            raise SpecError(f"{target.name} has no copy engine for a producer")
        if not (reads_lds and spec.direct and spec.vector * 2 >= engine.alignment):
            raise SpecError(
                "a producer needs an atom that reads LDS itself, direct copies, and rows aligned "
                f"to {engine.alignment} bytes"
            )
    elif spec.direct and not spec.near:
        raise SpecError("direct copies need tensors that are near, or a producer")
    elif spec.pingpong:
        raise SpecError("ping-pong needs a producer")


class Design:
    """Of one tiled kernel. It holds rows along the axis `own`, and walks along `walked`.

    Each side has two tensors: q and dout, or k and v. They go by their features, `d` and `dv`.

    Attributes:
        results: The gradients that it writes.
        rows, dq_rows: How many a job of this kernel holds, and one of the kernel for dq.
        pairs: The products of a held tile and a step's: the scores, and the weights' gradients.
        sums: The products that give the results. Their first operands go to them in place.
        held, passing: The tensors that stay for a job, and those of which each step has a tile.
    """

    def __init__(self, spec: BackwardSpec, target: Target, results: tuple[str, ...]) -> None:
        self.spec, self.target, self.dtype = spec, target, stored_type(spec.dtype)
        self.results = {FEATURES[name]: name for name in results}
        self.own, self.walked = ("q", "k") if results == ("dq",) else ("k", "q")
        self.waves, self.step, self.buffers = (
            (spec.dq_waves, spec.dq_step, spec.dq_buffers)
            if self.own == "q"
            else (spec.dkv_waves, spec.dkv_step, spec.dkv_buffers)
        )
        self.is_persistent = spec.persistent and self.own == "k"
        self.splits = spec.splits if self.own == "k" else 1
        self.features = {"d": spec.tile_d, "dv": spec.tile_dv}
        self.teams = self._count_teams(self.waves, self.step)
        self.rows = self.teams * spec.atom
        self.dq_rows = self._count_teams(spec.dq_waves, spec.dq_step) * spec.atom

        # dv needs only the weights.
        paired = ("d", "dv") if "d" in self.results else ("d",)
        self.pairs = {x: self._product(x, over=x, along=self.walked) for x in paired}
        self.scores = self.pairs["d"].sums
        # A step's tile lies with its features together, so threads take those in runs.
        reads_runs = self.pairs["d"].reader(self.walked) and not target.transpose_atoms
        run = 4 if spec.lean else 8
        options = {"terms": self.scores, "in_turn": run if reads_runs else 1}
        self.sums = {
            x: self._product(x, over=self.walked, along=x, **options) for x in self.results
        }
        for product in self.sums.values():
            product.operand(self.own)

        self.held = {x: _TENSORS[self.own][x] for x in paired}
        self.passing = dict(_TENSORS[self.walked])
        self.routes = {
            name: self._route({self.own: self.rows, x: self.features[x]}, [mma.reader(self.own)])
            for (x, mma), name in zip(self.pairs.items(), self.held.values(), strict=True)
            if spec.held == "lds"
        }
        for x, name in self.passing.items():
            uses = (self.pairs, self.walked), (self.sums, x)
            readers = [products[x].reader(axis) for products, axis in uses if x in products]
            self.routes[name] = self._route({self.walked: self.step, x: self.features[x]}, readers)
        if self.walked == "q":
            self.passing[STATISTICS], self.routes[STATISTICS] = STATISTICS, self._of_statistics()
        self._check_resources()

    @functools.cached_property
    def queries(self) -> Layout:
        """One element for each query, in every thread that has a score of it."""
        scores = self.scores
        lane, wave = ([x.without("k") for x in bases] for bases in (scores.lane, scores.wave))
        register = [basis for basis in scores.register if "q" in basis]
        return Layout({"q": scores.shape["q"]}, register, lane, wave)

    @functools.cached_property
    def statistics(self) -> Layout:
        """`queries` for each part in turn. The copy engine brings a whole panel of parts."""
        count, engine = 1 << (len(PARTS) - 1).bit_length(), self.target.tensor_copy
        if engine and self.spec.producer:
            count = engine.period // engine.row_bytes
        register = (*self.queries.register, *steps("part", 1, count))
        return evolve(self.queries, shape={"part": count, "q": self.step}, register=register)

    @property
    def slots(self) -> dict[str, int]:
        """How many tiles of each tensor LDS holds."""
        return {name: 1 if name in self.held.values() else self.buffers for name in self.routes}

    @functools.cached_property
    def crew(self) -> Crew:
        """With a producer. It has a channel for each of the routes."""
        channels = [(self.slots[name], route.tile_bytes) for name, route in self.routes.items()]
        return Crew(self.target, self.pairs["d"].threads, channels, producer_registers=24)

    @functools.cached_property
    def outboxes(self) -> dict[str, Outbox]:
        """With a producer, for each whole result. They share the LDS that is left."""
        if not self.spec.producer or self.splits > 1:
            return {}
        room = (self.target.shared_bytes - self.crew.shared_bytes) // len(self.results)
        return {
            name: Outbox.of(self.target, self.sums[x].sums, self.dtype, x, room)
            for x, name in self.results.items()
        }

    @property
    def threads(self) -> int:
        return self.crew.threads if self.spec.producer else self.pairs["d"].threads

    @property
    def lds_bytes(self) -> int:
        if self.spec.producer:
            return self.crew.shared_bytes
        return sum(self.slots[name] * route.tile_bytes for name, route in self.routes.items())

    def _atom(self, columns: int, terms: int) -> MmaAtom | SharedMmaAtom:
        return best_atom(self.target, self.dtype, self.spec.atom, columns, terms)

    def _count_teams(self, waves: int, step: int) -> int:
        return max(waves >> len(self._atom(step, self.spec.tile_d).acc.wave), 1)

    def _product(self, features: str, *, over: str, along: str, **options: Any) -> Mma:
        shape = {self.own: self.rows, self.walked: self.step, features: self.features[features]}
        atom = self._atom(shape[along], shape[over])
        return Mma(atom, shape, {self.own: self.waves}, over=over, along=along, **options)

    def _route(self, shape: dict[str, int], readers: list[Layout | None]) -> Route:
        return Route(
            self.target,
            shape,
            self.dtype,
            fastest=list(shape)[-1],
            width=self.spec.vector,
            reader=readers[0],
            also=[reader for reader in readers[1:] if reader],
            direct=self.spec.direct,
        )

    def _of_statistics(self) -> Route:
        """Were they staged beside direct copies, their store would have to wait for every copy."""
        is_sent, layout = self.spec.producer, self.statistics
        atom = copy_atom(self.target, RUN * f32.bytes, math.prod(layout.shape.values()) * f32.bytes)
        direct = is_sent or bool(self.spec.direct and atom and atom.can_mask)
        reader = None if is_sent else layout
        return Route(
            self.target, layout.shape, f32, fastest="q", width=RUN, reader=reader, direct=direct
        )

    def _check_resources(self) -> None:
        target = self.target
        if self.threads > target.max_threads:
            raise SpecError(f"{self.threads} threads > {target.max_threads} cap on {target.name}")
        sums = sum(len(mma.sums.elements) for mma in (*self.pairs.values(), *self.sums.values()))
        if sums > _MAX_SUMS:
            raise SpecError(
                f"{sums} sums a thread > {_MAX_SUMS} cap; use a shorter step, or turn together off"
            )
        if self.lds_bytes > target.shared_bytes:
            raise SpecError(
                f"LDS budget {self.lds_bytes} > {target.shared_bytes} cap on {target.name}; "
                "use a shorter step or fewer buffers"
            )
        _ = self.outboxes
