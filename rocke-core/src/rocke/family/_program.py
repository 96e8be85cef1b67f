"""From traced kernels to their program: the launches, their arguments, and when they are right."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from rocke._expand import WORK_TILES, Plan, build, map_axes, name_of
from rocke._trace._axes import grid
from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Affine, Call, Storage, Store
from rocke._trace._tensor import Tensor
from rocke._trace._types import stored_as
from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum
from rocke.family._declarations import Declarations
from rocke.family._placement import conditions_of
from rocke.family._reduction import StreamK, reduction_workspace, stream_k
from rocke.family._tensors import ALIGNMENT, Scratch
from rocke.family._tracing import recording
from rocke.ir import Location
from rocke.ir._ops import MAP_RANKS
from rocke.lang._tracer import at_location, fail
from rocke.plugin import Launch, Program, TensorMap

_CLEARED_BYTES = 4096
"""What one workgroup fills with zeros."""

_Arguments = dict[str, Term]


class Stage(NamedTuple):
    """One of a family's kernels: its function's name and place, and what it is to do."""

    name: str
    location: Location
    plan: Plan


def _counts(graph: Graph) -> dict[str, Expr | int]:
    """The tiles along each axis of the grid."""
    counts: dict[str, Expr | int] = {x.name: ceil_div(field(x.name), x.block) for x in graph.grid}
    for axis in (axis for exchange in graph.exchanges for axis in exchange.axes):
        counts[axis] = maximum(counts[axis], 1)
    if graph.cluster > 1:
        name, block, _ = graph.grid[-1]
        counts[name] = ceil_div(field(name), block * graph.cluster) * graph.cluster
    return counts


def _stream_k(plan: Plan, **workspace: Any) -> StreamK:
    *counts, steps = _counts(plan.graph).values()
    target, tiles = plan.graph.target, math.prod(counts)
    return stream_k(target, tiles=tiles, steps=steps, workgroups=plan.workgroups, **workspace)


def _tensor_map(access: Access, box: tuple[int, ...]) -> TensorMap:
    name, axes = access.tensor.name, map_axes(access)
    spare = max(min(MAP_RANKS) - len(axes), 0)
    return TensorMap(
        array=name,
        extents=(*map(field, axes), *[1] * spare),
        strides=(*(field(f"{name}_stride_{axis}") for axis in axes[1:]), *[0] * spare),
        box=(*box, *[1] * (len(axes) + spare - len(box))),
    )


def _launch(name: str, plan: Plan, arguments: Mapping[str, Term]) -> tuple[Launch, Condition]:
    graph, target, counts = plan.graph, plan.graph.target, list(_counts(plan.graph).values())
    count = math.prod(counts[:-1] if graph.run else counts)
    workgroups = minimum(count, plan.workgroups) if graph.is_persistent else count
    maps = {f"map_{name_of(x)}": _tensor_map(x, box) for x, box in plan.mapped.items()}
    if taken := arguments.keys() & {WORK_TILES, *maps}:
        fail(f"a kernel has its own {min(taken)!r}; use another name")
    launch = Launch(
        name=name,
        build=functools.partial(build, name, plan),
        grid=(_stream_k(plan).grid if graph.run else workgroups,),
        arguments={**arguments, WORK_TILES: count, **maps},
    )
    most = min(2**31 - 1 - target.compute_units, target.max_grid_threads // plan.pipeline.threads)
    return launch, Condition(count <= most, f"it needs over {most} workgroups; use larger tiles")


def _clearing(tensor: Storage, like: Graph) -> Plan:
    """A kernel that fills the tensor with zeros."""
    plain = evolve(tensor, dtype=stored_as(tensor.dtype), groups={})
    order = sorted(plain.axes, key=plain.fastest.__eq__)
    room = _CLEARED_BYTES // stored_as(tensor.dtype).bytes
    sizes = [room] if len(order) == 1 else [*[1] * (len(order) - 2), 8, room // 8]
    blocks: dict[str, Any] = dict(zip(order, sizes, strict=False))
    with recording(graph := Graph(like.target, evolve(like.sizes, blocks={}))):
        ranges = grid(**blocks) if order else ()
        by_axis = dict(zip(order, [ranges] if len(order) == 1 else ranges, strict=True))
        Tensor(plain)[tuple(by_axis[axis] for axis in plain.axes)] = 0
    return Plan(graph)


def _unwritten(
    declared: Declarations, plans: Sequence[Plan], tensors: Mapping[str, Storage]
) -> Iterator[Storage]:
    """The outputs that would hold old memory, were they not cleared first."""
    nodes = [node for plan in plans for node in plan.graph.body.walk()]
    stored = {x.tensor for x in nodes if isinstance(x, Store)}
    stored |= {tensor for x in nodes if isinstance(x, Call) for tensor in x.tensors}
    for name, tensor in tensors.items():
        first = next((plan for plan in plans if tensor in plan.tensors), None)
        if not tensor.is_output or tensor.is_kept or (tensor.is_scratch and not first):
            continue
        if tensor not in stored:
            fail(f"the kernel never writes its output {name}; assign to {name}[...]")
        if declared.stored[name].is_whole or (first and tensor in first.written):
            continue
        if tensor.in_place:
            fail(
                f"{name} may be an input in place, so the kernel must write all of it, by the "
                "ranges of its own axes; or else declare it without in_place"
            )
        yield tensor


def _size_conditions(plan: Plan, declared: Declarations) -> Iterator[Condition]:
    graph = plan.graph
    facts = declared.facts & graph.sizes.naturals
    for axis in sorted(facts | graph.scalar_axes):
        fits = (field(axis) >= 0) & (field(axis) < 2**30)
        yield Condition(fits, f"{axis} is {{{axis}}}; it must be 0 to 2**30 - 1")
    for axis, block in graph.wholes.items():
        reason = f"{axis} is {{{axis}}} > a tile of {block}; a longer axis needs a loop of tiles()"
        yield Condition(field(axis) <= block, reason)
    for axis, least in graph.least_sizes.items():
        yield Condition(field(axis) >= least, f"{axis} is {{{axis}}} < {least}; use a smaller tile")
    for axis, (block, is_full) in graph.sizes.blocks.items():
        yield from [Condition(field(axis) == block, f"{axis} is {{{axis}}}, not {block}")] * is_full
    if graph.run:
        yield _stream_k(plan).condition
        return
    reduced = {name for exchange in graph.exchanges for name in exchange.axes}
    for name, block, _ in (axis for axis in graph.grid if axis.name in reduced):
        if Affine.of(graph.parameter(name)).multiple % block == 0:  # Such a tile has no edge.
            yield Condition(field(name) > 0, f"{name} is 0, but its tile cannot be empty")


def _exchanges(name: str, plan: Plan, start: Expr | int) -> tuple[list[Launch], _Arguments, Any]:
    """For its reductions across the grid: the launches before it, its arguments, and their end."""
    graph, counts, launches = plan.graph, _counts(plan.graph), []
    arguments: _Arguments = {}
    for number, exchange in enumerate(graph.exchanges):
        own: Any = {"slot_bytes": exchange.bytes, "offset": start, "name": f"{name}_clear_{number}"}
        groups = math.prod(count for axis, count in counts.items() if axis not in exchange.axes)
        own |= {} if graph.run else {"groups": groups, "slots": math.prod(counts.values())}
        needs = _stream_k(plan, **own) if graph.run else reduction_workspace(graph.target, **own)
        arguments |= {"workspace": "workspace", f"workspace_offset_{number}": start}
        launches.append(needs.launch)
        start += needs.bytes
    return launches, arguments, start


def _scratch(declared: Declarations, plans: Sequence[Plan]) -> tuple[_Arguments, Any]:
    """The arguments that place the scratch tensors in the workspace, and where the last ends."""
    arguments: _Arguments = {}
    end: Any = 0
    for name in dict.fromkeys(x.name for plan in plans for x in plan.tensors if x.is_scratch):
        tensor = declared.stored[name]
        assert isinstance(tensor, Scratch)
        arguments |= {name: "workspace", f"{name}_offset": end}
        end += (tensor.bytes + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    return arguments, maximum(end, ALIGNMENT) if arguments else 0  # An empty one has no address.


def program_of(
    name: str,
    stages: Sequence[Stage],
    declared: Declarations,
    fields: Mapping[str, Any],
    tensors: Mapping[str, Storage],
) -> Program:
    """The last stage's kernel has the name, and the others' have their own after it."""
    plans = {f"{name}_{x.name}" if x is not stages[-1] else name: x for x in stages}
    every = [stage.plan for stage in stages]
    conditions = [each for plan in every for each in _size_conditions(plan, declared)]
    for tensor in tensors.values():
        conditions += conditions_of(declared.stored[tensor.name], tensor, fields)
    shared, workspace = _scratch(declared, every)
    launches: list[Launch] = []
    arguments: dict[str, _Arguments] = {}
    for own, stage in plans.items():
        before, arguments[own], workspace = _exchanges(own, stage.plan, workspace)
        launches += (_located(launch, stage.location) for launch in before)
    cleared = {
        f"{name}_clear_{x.name}": stages[-1]._replace(plan=_clearing(x, every[-1].graph))
        for x in _unwritten(declared, every, tensors)
    }
    for own, stage in (cleared | plans).items():
        given = declared.launch_arguments | shared | arguments.get(own, {})
        launch, fits = _launch(own, stage.plan, given)
        launches.append(_located(launch, stage.location))
        conditions.append(fits)
    return Program(
        launches=(*launches,),
        conditions=(*conditions,),
        workspace_bytes=workspace,
        notes=tuple(note for plan in every for note in plan.notes),
    )


def _located(launch: Launch, location: Location) -> Launch:
    return evolve(launch, build=at_location(location)(launch.build))
