"""The backward pass's launches and workspace, and the requests for which a spec is right."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke_family_attention._program._common import ARGUMENTS, EXACT, grid_fits, spec_conditions
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._tensors import MAX_SIZE
from rocke_family_attention._spec import _grids, _workspace
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._backward_traits import kernel_traits
from rocke_family_attention._spec._tensor_maps import backward_maps


class _Stage(NamedTuple):
    """One launch, with the arguments that the others do not have."""

    name: str
    grid: Expr
    threads: int = _grids.THREADS
    arguments: Mapping[str, Term | TensorMap] = {}


def backward_program(spec: BackwardSpec, target: Target) -> Program:
    launches, conditions = [], list(_conditions(spec))
    size = _workspace.statistics_bytes(spec.forward)
    shared = {
        **AttentionBackwardRequest.declared.launch_arguments,
        **ARGUMENTS,
        "line": _workspace.line_length(spec.forward),
        "partials_offset": size,
        "all_rows_k": _workspace.all_rows(spec.forward, "k"),
    }
    if spec.splits > 1:
        size += _workspace.backward_partials_bytes(spec)
    for stage in _stages(spec, target):
        name = spec.name if stage.name == "dq" else f"{spec.name}_{stage.name}"
        build = functools.partial(_build, stage.name, name, spec, target)
        arguments = {**shared, "workgroups": stage.grid, **stage.arguments}
        launches.append(Launch(name=name, build=build, grid=(stage.grid,), arguments=arguments))
        conditions.append(grid_fits(stage.grid, stage.threads, target))
    return Program(launches=tuple(launches), conditions=tuple(conditions), workspace_bytes=size)


def _stages(spec: BackwardSpec, target: Target) -> Iterator[_Stage]:
    """The kernels, in launch order."""
    per_element = {x: _grids.per_element_grid(over) for x, over in _grids.OVER_GRADIENTS.items()}
    if spec.kernel == "scalar":
        yield from (_Stage(result, grid) for result, grid in per_element.items())
    else:
        for traits in kernel_traits(spec, target):
            tiles = ceil_div(field(f"seqlen_{traits.outer}"), traits.rows)
            grid = field("batch") * field(f"nhead_{traits.outer}") * traits.splits * tiles
            grid = _grids.persistent_grid(grid) if traits.is_persistent else grid
            name = "_".join(traits.results.values())
            yield _Stage(name, grid, traits.pipeline.threads, backward_maps(traits))
    if spec.splits > 1:
        yield from (_Stage(f"merge_{result}", per_element[result]) for result in ("dk", "dv"))
    if "cu_seqlens_q" in spec.forward.dtypes:
        grid = _grids.clearing_workgroups(maximum(field("total_q"), field("total_k")))
        yield _Stage("clear", grid, arguments={"clearing_workgroups": grid})


def _build(stage: str, name: str, spec: BackwardSpec, target: Target) -> KernelDef:
    from rocke_family_attention._kernels._backward import build  # Dispatch needs no kernel.

    return build(stage, name, spec, target)


def _conditions(spec: BackwardSpec) -> Iterator[Condition]:
    yield from spec_conditions(spec, EXACT)
    if spec.kernel == "scalar":
        return
    yield Condition(field("vector") >= spec.vector, f"the rows are not aligned to {spec.vector}")
    yield Condition(field("is_near") | (not spec.near), "a stride is negative or huge")
    is_short = _workspace.line_length(spec.forward) <= _workspace.MAX_LINE
    yield Condition(is_short, f"a head has over {_workspace.MAX_LINE} statistics, with padding")
    if spec.persistent:
        heads = field("batch") * field("nhead_k") * spec.splits
        is_few = heads * ceil_div(field("seqlen_k"), spec.atom) <= MAX_SIZE
        yield Condition(is_few, f"there may be over {MAX_SIZE} tiles of keys")
    if spec.producer:
        yield Condition(
            field("is_mappable"), "a producer needs strides that are not negative or huge"
        )
