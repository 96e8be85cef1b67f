"""What a spec launches, and for which requests it is right. All of it is data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke.tile import panel_box
from rocke_family_attention._backward import _statistics
from rocke_family_attention._backward._design import FEATURES, Design, designs
from rocke_family_attention._backward._elementwise import OVER, build_clear, build_scalar
from rocke_family_attention._backward._family import EXACT
from rocke_family_attention._backward._spec import BackwardSpec
from rocke_family_attention._backward._tiled import build_tiled
from rocke_family_attention._each import THREADS
from rocke_family_attention._maps import tensor_map
from rocke_family_attention._problem import MAX_SIZE
from rocke_family_attention._program import ARGUMENTS
from rocke_family_attention._tensors import GRADIENTS, MAIN

_PLACES = (
    f"{gradient}_{what}_{axis}"
    for gradient, tensor in GRADIENTS.items()
    for axis in MAIN[tensor].axes
    for what in ("size", "stride")
)
_ARGUMENTS = {
    **ARGUMENTS,
    **{name: field(name) for name in (*_PLACES, "total_q", "total_k")},
    **{name: name for name in GRADIENTS},
}


def program(spec: BackwardSpec, target: Target) -> Program:
    launches, conditions = [], list(_conditions(spec))

    def launch(
        part: str,
        build: Callable[[str], KernelDef],
        grid: Expr,
        threads: int,
        **more: Term | TensorMap,
    ) -> None:
        name = spec.name if part == "dq" else f"{spec.name}_{part}"
        most = min(2**31 - 1, target.max_grid_threads // threads)
        conditions.append(Condition(grid <= most, f"it needs over {most} workgroups"))
        arguments = {**_ARGUMENTS, "line": _statistics.line_length(spec.forward), **more}
        launches.append(
            Launch(
                name=name, build=functools.partial(build, name), grid=(grid,), arguments=arguments
            )
        )

    if spec.kernel == "scalar":
        for result, facts in OVER.items():
            each = functools.partial(build_scalar, spec=spec.forward, target=target, result=result)
            count = functools.reduce(operator.mul, map(field, facts))
            launch(result, each, ceil_div(count, THREADS), THREADS)
    else:
        for design in designs(spec, target):
            tiles = ceil_div(field(f"seqlen_{design.own}"), design.rows)
            jobs = field("batch") * field(f"nhead_{design.own}") * tiles
            conditions.append(Condition(jobs <= MAX_SIZE, f"there are over {MAX_SIZE} tiles"))
            grid = (
                minimum(ceil_div(jobs, 2), target.compute_units) if design.is_persistent else jobs
            )
            build = functools.partial(build_tiled, design=design)
            launch("_".join(design.results.values()), build, grid, design.threads, **_maps(design))
    if "cu_seqlens_q" in spec.forward.dtypes:
        grid = minimum(maximum(field("total_q"), field("total_k")), target.compute_units)
        clear = functools.partial(build_clear, spec=spec.forward, target=target)
        launch("clear", clear, grid, THREADS, workgroups=grid)
    return Program(
        launches=tuple(launches),
        conditions=tuple(conditions),
        workspace_bytes=_statistics.workspace_bytes(spec.forward),
    )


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
    maps[_statistics.STATISTICS] = _statistics.tensor_map(design.spec.forward, engine)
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
    if spec.kernel == "scalar":
        return
    yield Condition(field("vector") >= spec.vector, f"the rows are not aligned to {spec.vector}")
    yield Condition(field("is_near") | (not spec.near), "a stride is negative or huge")
    fits = (field("hdim_q") <= spec.tile_d) & (field("hdim_v") <= spec.tile_dv)
    yield Condition(fits, f"the heads exceed the spec's {spec.tile_d} and {spec.tile_dv}")
    is_few = field("seqlen_q") * spec.group <= MAX_SIZE
    yield Condition(is_few, f"a KV head has over {MAX_SIZE} queries")
    is_short = _statistics.line_length(spec.forward) <= _statistics.MAX_LINE
    yield Condition(is_short, f"the batch has over {_statistics.MAX_LINE} queries, with padding")
    if spec.producer:
        yield Condition(
            field("is_mappable"), "a producer needs strides that are not negative or huge"
        )
