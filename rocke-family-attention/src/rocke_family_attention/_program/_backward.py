"""What a spec launches, and for which requests it is right. All of it is data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke.tile import panel_box
from rocke_family_attention._kernels._backward import _partials, _statistics
from rocke_family_attention._kernels._backward._elementwise import (
    OVER,
    build_clear,
    build_merge,
    build_scalar,
)
from rocke_family_attention._kernels._backward._tiled import build_tiled
from rocke_family_attention._kernels._forward._tma import tensor_map
from rocke_family_attention._kernels._per_element import THREADS, workgroups_for
from rocke_family_attention._kernels._varlen import all_rows, clearing_workgroups
from rocke_family_attention._program._forward import ARGUMENTS, mask_conditions
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._tensors import MAX_SIZE
from rocke_family_attention._spec._backward import EXACT, BackwardSpec
from rocke_family_attention._spec._backward_traits import FEATURES, Design, designs
from rocke_family_attention._spec._workspace import STATISTICS

_ARGUMENTS = {**AttentionBackwardRequest.declared.launch_arguments, **ARGUMENTS}


class _Part(NamedTuple):
    """One launch. `build` takes the kernel's name."""

    suffix: str
    build: Callable[[str], KernelDef]
    grid: Expr
    threads: int = THREADS
    arguments: Mapping[str, Term | TensorMap] = {}


def program(spec: BackwardSpec, target: Target) -> Program:
    launches, conditions = [], list(_conditions(spec))
    first = _statistics.workspace_bytes(spec.forward)
    shared = {
        **_ARGUMENTS,
        "line": _statistics.line_length(spec.forward),
        "partials_offset": first,
        "all_rows_k": all_rows(spec.forward, "k"),
    }
    for part in _parts(spec, target):
        name = spec.name if part.suffix == "dq" else f"{spec.name}_{part.suffix}"
        build = functools.partial(part.build, name)
        arguments = {**shared, "workgroups": part.grid, **part.arguments}
        launches.append(Launch(name=name, build=build, grid=(part.grid,), arguments=arguments))
        most = min(2**31 - 1, target.max_grid_threads // part.threads)
        conditions.append(Condition(part.grid <= most, f"it needs over {most} workgroups"))
    return Program(
        launches=tuple(launches),
        conditions=tuple(conditions),
        workspace_bytes=first + _partials.workspace_bytes(spec) if spec.splits > 1 else first,
    )


def _parts(spec: BackwardSpec, target: Target) -> Iterator[_Part]:
    def for_each(result: str) -> Expr:
        return workgroups_for(*map(field, OVER[result]))

    if spec.kernel == "scalar":
        for result in OVER:
            build = functools.partial(build_scalar, spec=spec.forward, target=target, result=result)
            yield _Part(result, build, for_each(result))
    else:
        yield from map(_tiled, designs(spec, target))
    for result in ("dk", "dv") * (spec.splits > 1):
        build = functools.partial(build_merge, spec=spec, target=target, result=result)
        yield _Part(f"merge_{result}", build, for_each(result))
    if "cu_seqlens_q" in spec.forward.dtypes:
        grid = clearing_workgroups(maximum(field("total_q"), field("total_k")))
        build = functools.partial(build_clear, spec=spec.forward, target=target)
        yield _Part("clear", build, grid, arguments={"clearing_workgroups": grid})


def _tiled(design: Design) -> _Part:
    tiles = ceil_div(field(f"seqlen_{design.own}"), design.rows)
    grid = field("batch") * field(f"nhead_{design.own}") * design.splits * tiles
    if design.is_persistent:
        grid = minimum(ceil_div(grid, 2), field("target.compute_units"))
    build = functools.partial(build_tiled, design=design)
    return _Part("_".join(design.results.values()), build, grid, design.threads, _maps(design))


def _maps(design: Design) -> Mapping[str, TensorMap]:
    if not (design.spec.producer and (engine := design.target.tensor_copy)):
        return {}
    boxes: dict[str, Mapping[str, int]] = {
        name: panel_box(route.shape, FEATURES[name], route.dtype, engine)
        for name, route in design.routes.items()
        if name in FEATURES
    }
    boxes |= {name: outbox.box for name, outbox in design.outboxes.items()}
    sizes = {name: tuple(box.values()) for name, box in boxes.items()}
    maps = {name: tensor_map(name, width, 1, rows) for name, (width, rows) in sizes.items()}
    maps[STATISTICS] = _statistics.tensor_map(design.spec.forward, engine)
    return {f"map_{name}": described for name, described in maps.items()}


def _conditions(spec: BackwardSpec) -> Iterator[Condition]:
    for name, term in EXACT.items():
        value = getattr(spec, name)
        yield Condition(
            operator.eq(term, value), f"the request's {name} is not the spec's {value!r}"
        )
    yield Condition(
        field("is_plain") | (not spec.plain),
        "the spec is for a positive scale, with no cap, bias or mask of the scores",
    )
    yield from mask_conditions(spec.mask_run)
    if spec.kernel == "scalar":
        return
    yield Condition(field("vector") >= spec.vector, f"the rows are not aligned to {spec.vector}")
    yield Condition(field("is_near") | (not spec.near), "a stride is negative or huge")
    fits = (field("hdim_q") <= spec.tile_d) & (field("hdim_v") <= spec.tile_dv)
    yield Condition(fits, f"the heads exceed the spec's {spec.tile_d} and {spec.tile_dv}")
    is_few = field("seqlen_q") * spec.group <= MAX_SIZE
    yield Condition(is_few, f"a KV head has over {MAX_SIZE} queries")
    is_short = _statistics.line_length(spec.forward) <= _statistics.MAX_LINE
    yield Condition(is_short, f"a head has over {_statistics.MAX_LINE} statistics, with padding")
    if spec.persistent:
        jobs = (
            field("batch") * field("nhead_k") * spec.splits * ceil_div(field("seqlen_k"), spec.atom)
        )
        yield Condition(jobs <= MAX_SIZE, f"there may be over {MAX_SIZE} tiles of keys")
    if spec.producer:
        yield Condition(
            field("is_mappable"), "a producer needs strides that are not negative or huge"
        )
