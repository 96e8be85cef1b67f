"""What a spec launches, and for which requests it is right. All of it is data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum, where
from rocke.ir import KernelDef
from rocke.plugin import Launch, Program, TensorMap
from rocke.target import Target
from rocke_family_attention._kernels._eight_bit._key_biases import build_key_biases
from rocke_family_attention._kernels._eight_bit._operands import (
    MEAN_PARTS,
    REGION_ALIGNMENT,
    has_key_biases,
    prepared_facts,
    prepared_regions,
)
from rocke_family_attention._kernels._eight_bit._quantise import (
    build_quantise,
    build_sums,
    build_transpose,
)
from rocke_family_attention._kernels._forward import _tma as _maps
from rocke_family_attention._kernels._forward._elementwise import (
    OVER_NEW,
    OVER_RESULTS,
    build_append,
    build_merge,
    build_scalar,
    merge_arguments,
)
from rocke_family_attention._kernels._forward._partials import workspace_bytes
from rocke_family_attention._kernels._forward._tiled import build_tiled
from rocke_family_attention._kernels._per_element import THREADS, workgroups_for
from rocke_family_attention._kernels._sparse._tile_lists import build_lists, list_bytes, list_facts
from rocke_family_attention._kernels._varlen import all_rows, clearing_workgroups
from rocke_family_attention._signature._forward import AttentionRequest
from rocke_family_attention._signature._tensors import MAX_SIZE
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._forward_traits import Design

_Stage = tuple[str, Callable[[AttentionSpec, Target], KernelDef], Term]
"""A kernel's suffix, its builder and its workgroups. The main kernel has no suffix."""

GROUP = field("nhead_q") // field("nhead_k")
ROWS = field("seqlen_q") * GROUP

_EXACT: Mapping[str, Term] = {
    **{name: field(name) for name in ("dtype", "kv_dtype", "out_dtype", "page_size", "inputs")},
    "products": field("products"),
    "group": GROUP,
    "capped": field("is_capped"),
    "dropout": field("dropout_p") > 0,
}
_TERMS = where(field("products") == "", 32, 64)
"""Every target has an atom that takes so many features, or a divisor of them."""

INFERRED: Mapping[str, Term] = {
    **_EXACT,
    "tile_d": ceil_div(field("hdim_q"), _TERMS) * _TERMS,
    "tile_dv": ceil_div(field("hdim_v"), 32) * 32,
    "plain": field("is_plain"),
    "mask_run": field("mask_run"),
    "vector": field("vector"),
    "near": field("is_near") & (field("page_size") == 0),
}

ARGUMENTS: Mapping[str, Term] = {"workspace": "workspace", "false": 0}
"""Those that the signatures do not give."""


def row_tiles(tile_q: Expr | int, packed: Expr | int) -> Expr:
    packs = field("batch") * (field("nhead_q") // packed)
    return packs * ceil_div(field("seqlen_q") * packed, tile_q)


def _stages(spec: AttentionSpec, splits: Term) -> Iterator[_Stage]:
    """In launch order."""
    for x, source in ("q", "q_unrotated"), ("k", "k_new"), ("v", "v_new"):
        if source in spec.dtypes:
            build = functools.partial(build_append, tensor=x)
            yield f"_append_{x}", build, workgroups_for(*map(field, OVER_NEW[x]))
    if spec.kernel == "scalar":
        yield "", build_scalar, workgroups_for(*map(field, OVER_RESULTS))
        return
    kv_heads, facts = field("batch") * field("nhead_k"), prepared_facts(spec)
    if spec.products == "int8":
        if has_key_biases(spec):
            yield (
                "_biases",
                build_key_biases,
                workgroups_for(field("batch"), field("nhead_k"), facts["key_stride"]),
            )
        yield "_sums", build_sums, kv_heads * MEAN_PARTS
        for x in "qk":
            blocks = field("batch") * field(f"nhead_{x}") * facts[f"{x}_blocks"]
            yield f"_quantise_{x}", functools.partial(build_quantise, tensor=x), blocks
    if spec.transposes_values:
        yield "_transpose", build_transpose, kv_heads * facts["value_tiles"]
    if spec.is_sparse:
        yield (
            "_lists",
            build_lists,
            workgroups_for(field("batch"), field("nhead_q"), list_facts(spec)["row_tiles"]),
        )
    jobs = row_tiles(spec.tile_q, spec.packed) * splits
    in_pairs = minimum(ceil_div(jobs, 2), field("target.compute_units"))
    yield "", build_tiled, in_pairs if spec.persistent else jobs
    if spec.splits > 1:
        threads = merge_arguments(splits)["row_threads"]
        yield "_merge", build_merge, workgroups_for(*map(field, OVER_RESULTS[:-1]), threads)


def _regions(spec: AttentionSpec, splits: Term) -> Iterator[tuple[str, Expr]]:
    """The parts of the workspace, and their bytes."""
    if spec.splits > 1:
        yield "partials", workspace_bytes(spec, splits)
    if spec.is_sparse and spec.kernel == "tiled":
        yield "lists", list_bytes(spec)
    yield from prepared_regions(spec)


def program(spec: AttentionSpec, target: Target, splits: Term | None = None) -> Program:
    splits = spec.splits if splits is None else splits
    arguments: dict[str, Term | TensorMap] = {
        **AttentionRequest.declared.launch_arguments,
        **ARGUMENTS,
        **list_facts(spec),
        **prepared_facts(spec),
        **merge_arguments(splits),
        "splits": splits,
        "all_rows_q": all_rows(spec, "q"),
        "clearing_workgroups": (clearing := clearing_workgroups(field("total_q"))),
    }
    if spec.producer and spec.kernel == "tiled":
        arguments |= _maps.describe(Design(spec, target))
    workspace: Expr | int = 0
    for region, size in _regions(spec, splits):
        start = (workspace + (REGION_ALIGNMENT - 1)) // REGION_ALIGNMENT * REGION_ALIGNMENT
        arguments[f"{region}_offset"], workspace = start, start + size

    launches = [
        Launch(
            name=spec.name + suffix,
            build=functools.partial(build, spec, target),
            grid=(grid + clearing if "cu_seqlens_q" in spec.dtypes and not suffix else grid,),
            arguments={**arguments, "workgroups": grid},
        )
        for suffix, build, grid in _stages(spec, splits)
    ]
    largest = max(THREADS, (spec.waves << spec.producer) * target.wave_size)
    most = min(2**31 - 1, target.max_grid_threads // largest)
    fits = (
        Condition(maximum(x.grid[0], 0) <= most, f"it needs over {most} workgroups")
        for x in launches
    )
    return Program(
        launches=tuple(launches),
        conditions=(*_conditions(spec, splits), *fits),
        workspace_bytes=workspace,
    )


def mask_conditions(run: int) -> Iterator[Condition]:
    yield Condition(
        (field("mask_run") > 0) | (run == 0),
        "the mask's keys are not neighbours, or a stride of it is negative or huge",
    )
    yield Condition(
        maximum(field("mask_run"), 1) >= run,
        f"the mask's rows are not aligned to {run} keys, or there is a window on the left",
    )


def _conditions(spec: AttentionSpec, splits: Term) -> Iterator[Condition]:
    for name, term in _EXACT.items():
        value = getattr(spec, name)
        yield Condition(
            operator.eq(term, value), f"the request's {name} is not the spec's {value!r}"
        )
    yield Condition(field("vector") >= spec.vector, f"the rows are not aligned to {spec.vector}")
    yield Condition(field("is_near") | (not spec.near), "a stride of k or v is negative or huge")
    yield Condition(
        field("is_plain") | (not spec.plain),
        "the spec is for a positive scale, with no cap, bias, mask or descale of the scores",
    )
    yield from mask_conditions(spec.mask_run)
    wanted = (field("splits") == 0) | (field("splits") == splits)
    yield Condition(wanted, f"num_splits is {{splits}}, but the spec has {spec.splits}")
    if spec.kernel == "tiled":
        fits = (field("hdim_q") <= spec.tile_d) & (field("hdim_v") <= spec.tile_dv)
        yield Condition(fits, f"the heads exceed the spec's {spec.tile_d} and {spec.tile_dv}")
        yield Condition(ROWS <= MAX_SIZE, f"a KV head has over {MAX_SIZE} queries")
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
