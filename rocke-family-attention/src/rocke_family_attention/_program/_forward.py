"""The forward pass's launches and workspace, and the requests for which a spec is right."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from rocke.expr import Condition, Expr, Term, ceil_div, field, where
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke_family_attention._program import _common
from rocke_family_attention._signature._forward import AttentionRequest
from rocke_family_attention._signature._tensors import MAX_SIZE
from rocke_family_attention._spec import _grids, _workspace
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Traits
from rocke_family_attention._spec._grids import per_element_grid, row_tiles
from rocke_family_attention._spec._tensor_maps import forward_maps
from rocke_family_attention._spec._workspace import REGION_ALIGNMENT, list_facts, prepared_facts

_EXACT: Mapping[str, Term] = {
    **_common.EXACT,
    **{name: field(name) for name in ("kv_dtype", "out_dtype", "page_size", "products")},
}
_DEPTH = where(field("products") == "", 32, 64)
"""Every target has an atom that takes so many features, or a divisor of them."""

INFERRED: Mapping[str, Term] = {
    **_common.INFERRED,
    **_EXACT,
    "tile_d": ceil_div(field("hdim_q"), _DEPTH) * _DEPTH,
    "near": field("is_near") & (field("page_size") == 0),
}


def _stages(spec: AttentionSpec, splits: Term) -> Iterator[tuple[str, Expr]]:
    """Each kernel's stage and its workgroups, in launch order."""
    for x, source in ("q", "q_unrotated"), ("k", "k_new"), ("v", "v_new"):
        if source in spec.dtypes:
            yield f"append_{x}", per_element_grid(_grids.OVER_NEW[x])
    if spec.kernel == "scalar":
        yield "scalar", per_element_grid(_grids.OVER_RESULTS)
        return
    kv_heads, facts = field("batch") * field("nhead_k"), prepared_facts(spec)
    if spec.products == "int8":
        if _workspace.has_key_biases(spec):
            yield "biases", per_element_grid(_grids.OVER_KEYS, **facts)
        yield "sums", kv_heads * _workspace.MEAN_PARTS
        for x in "qk":
            yield f"quantise_{x}", field("batch") * field(f"nhead_{x}") * facts[f"{x}_blocks"]
    if spec.transposes_values:
        yield "transpose", kv_heads * facts["value_tiles"]
    if spec.is_sparse:
        yield "lists", per_element_grid(_grids.OVER_LISTS, **list_facts(spec))
    work_tiles = row_tiles(spec.tile_q, spec.packed) * splits
    yield "tiled", _grids.persistent_grid(work_tiles) if spec.persistent else work_tiles
    if spec.splits > 1:
        yield "merge", per_element_grid(_grids.OVER_PARTS, **_grids.merge_arguments(splits))


def _build(stage: str, name: str, spec: AttentionSpec, target: Target) -> KernelDef:
    from rocke_family_attention._kernels._forward import BUILDERS  # Dispatch needs no kernel.

    return BUILDERS[stage](name, spec, target)


def _regions(spec: AttentionSpec, splits: Term) -> Iterator[tuple[str, Expr]]:
    """The parts of the workspace, and their bytes."""
    if spec.splits > 1:
        yield "partials", _workspace.partials_bytes(spec, splits)
    if spec.is_sparse and spec.kernel == "tiled":
        yield "lists", _workspace.list_bytes(spec)
    yield from _workspace.prepared_regions(spec)


def program(spec: AttentionSpec, target: Target, splits: Term | None = None) -> Program:
    splits = spec.splits if splits is None else splits
    arguments: dict[str, Term | TensorMap] = {
        **AttentionRequest.declared.launch_arguments,
        **_common.ARGUMENTS,
        **list_facts(spec),
        **prepared_facts(spec),
        **_grids.merge_arguments(splits),
        "splits": splits,
        "all_rows_q": _workspace.all_rows(spec, "q"),
        "clearing_workgroups": (clearing := _grids.clearing_workgroups(field("total_q"))),
    }
    if spec.producer and spec.kernel == "tiled":
        arguments |= forward_maps(Traits(spec, target))
    workspace: Expr | int = 0
    for region, size in _regions(spec, splits):
        start = (workspace + (REGION_ALIGNMENT - 1)) // REGION_ALIGNMENT * REGION_ALIGNMENT
        arguments[f"{region}_offset"], workspace = start, start + size

    launches, conditions = [], list(_conditions(spec, splits))
    threads = max(_grids.THREADS, (spec.waves << spec.producer) * target.wave_size)
    for stage, workgroups in _stages(spec, splits):
        is_main = stage == spec.kernel
        name = spec.name if is_main else f"{spec.name}_{stage}"
        grid = workgroups + clearing if is_main and "cu_seqlens_q" in spec.dtypes else workgroups
        build = functools.partial(_build, stage, name, spec, target)
        own = {**arguments, "workgroups": workgroups}
        launches.append(Launch(name=name, build=build, grid=(grid,), arguments=own))
        conditions.append(_common.grid_fits(grid, threads, target))
    return Program(
        launches=tuple(launches), conditions=tuple(conditions), workspace_bytes=workspace
    )


def _conditions(spec: AttentionSpec, splits: Term) -> Iterator[Condition]:
    yield from _common.spec_conditions(spec, _EXACT)
    yield Condition(field("vector") >= spec.vector, f"the rows are not aligned to {spec.vector}")
    yield Condition(field("is_near") | (not spec.near), "a stride of k or v is negative or huge")
    wanted = (field("splits") == 0) | (field("splits") == splits)
    yield Condition(wanted, f"num_splits is {{splits}}, but the spec has {spec.splits}")
    if spec.kernel == "tiled":
        if spec.page_size:
            is_near = field("block_table_size_k") <= MAX_SIZE // 2
            yield Condition(is_near, f"a sequence's table has over {MAX_SIZE // 2} pages")
        if spec.is_sparse:
            yield Condition(
                (field("block_q") % spec.tile_q == 0) & (field("block_k") % spec.tile_k == 0),
                f"a tile of {spec.tile_q}x{spec.tile_k} does not divide {{block_q}}x{{block_k}}",
            )
            is_short = list_facts(spec)["list_slots"] <= MAX_SIZE
            yield Condition(is_short, f"a list could have over {MAX_SIZE} tiles")
        if spec.persistent:
            is_few = row_tiles(spec.tile_q, spec.packed) * splits <= MAX_SIZE
            yield Condition(is_few, f"there are over {MAX_SIZE} tiles of rows")
        if spec.producer:
            yield Condition(
                field("is_mappable"),
                "a producer needs strides that are neither negative nor huge, and no window or "
                "padding on the left of a paged cache",
            )
