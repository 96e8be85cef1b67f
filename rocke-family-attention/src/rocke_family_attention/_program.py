"""What a spec launches, for which requests it is right, and the candidates. All of it is data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping

from rocke.expr import Condition, Expr, Term, ceil_div, field, maximum, minimum, where
from rocke.ir import KernelDef
from rocke.plugin import Candidate, Launch, Program
from rocke.target import Target
from rocke_family_attention import _maps
from rocke_family_attention._design import Design
from rocke_family_attention._elementwise import (
    OVER_NEW,
    OVER_RESULTS,
    THREADS,
    build_append,
    build_merge,
    build_scalar,
)
from rocke_family_attention._partials import workspace_bytes
from rocke_family_attention._problem import MAX_SIZE
from rocke_family_attention._spec import AttentionSpec
from rocke_family_attention._tensors import FORMS
from rocke_family_attention._tiled import build_tiled

_GROUP = field("nhead_q") // field("nhead_k")
_ROWS = field("seqlen_q") * _GROUP

_EXACT: Mapping[str, Term] = {
    **{name: field(name) for name in ("dtype", "kv_dtype", "out_dtype", "page_size", "inputs")},
    "group": _GROUP,
    "capped": field("is_capped"),
    "dropout": field("dropout_p") > 0,
}
INFERRED: Mapping[str, Term] = {
    **_EXACT,
    "tile_d": ceil_div(field("hdim_q"), 32) * 32,
    "tile_dv": ceil_div(field("hdim_v"), 32) * 32,
    "plain": field("is_plain"),
    "vector": field("vector"),
    "near": field("is_near") & (field("page_size") == 0),
}

_FACTS = (
    *("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k", "hdim_q", "hdim_v", "appended"),
    *("left", "right", "is_bottom_right", "is_banded", "is_interleaved"),
    *("scale", "softcap", "gain", "dropout_p", "host_seed"),
    *(
        f"{t}_{x}_{axis}"
        for t, form in FORMS.items()
        for axis in form.axes
        for x in ("size", "stride")
    ),
)
_ARGUMENTS = {name: field(name) for name in _FACTS} | {t: t for t in (*FORMS, "workspace")}


def _blocks(tile_q: Expr | int, packed: Expr | int = _GROUP) -> Expr:
    packs = field("batch") * (field("nhead_q") // packed)
    return packs * ceil_div(field("seqlen_q") * packed, tile_q)


def program(spec: AttentionSpec, target: Target) -> Program:
    is_mapped = spec.producer and spec.kernel == "tiled"
    arguments = {**_ARGUMENTS, **(_maps.describe(Design(spec, target)) if is_mapped else {})}

    def launch(suffix: str, build: Callable[[], KernelDef], grid: Expr) -> Launch:
        return Launch(name=spec.name + suffix, build=build, grid=(grid,), arguments=arguments)

    def threads(facts: tuple[str, ...]) -> Expr:
        return ceil_div(functools.reduce(operator.mul, map(field, facts)), THREADS)

    launches = [
        launch(
            f"_append_{x}", functools.partial(build_append, spec, target, x), threads(OVER_NEW[x])
        )
        for x, source in (("q", "q_unrotated"), ("k", "k_new"), ("v", "v_new"))
        if source in spec.dtypes
    ]
    if spec.kernel == "scalar":
        launches.append(
            launch("", functools.partial(build_scalar, spec, target), threads(OVER_RESULTS))
        )
    else:
        jobs = _blocks(spec.tile_q, spec.packed) * spec.splits
        grid = minimum(ceil_div(jobs, 2), target.compute_units) if spec.persistent else jobs
        launches.append(launch("", functools.partial(build_tiled, spec, target), grid))
    if spec.splits > 1:
        launches.append(
            launch("_merge", functools.partial(build_merge, spec, target), threads(OVER_RESULTS))
        )

    largest = max(THREADS, (spec.waves << spec.producer) * target.wave_size)
    most = min(2**31 - 1, target.max_grid_threads // largest)
    fits = (
        Condition(maximum(x.grid[0], 0) <= most, f"it needs over {most} workgroups")
        for x in launches
    )
    return Program(
        launches=tuple(launches),
        conditions=(*_conditions(spec), *fits),
        workspace_bytes=workspace_bytes(spec.splits) if spec.splits > 1 else 0,
    )


def _conditions(spec: AttentionSpec) -> Iterator[Condition]:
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
    wanted = (field("splits") == 0) | (field("splits") == spec.splits)
    yield Condition(wanted, f"num_splits is {{splits}}, but the spec has {spec.splits}")
    if spec.kernel == "tiled":
        fits = (field("hdim_q") <= spec.tile_d) & (field("hdim_v") <= spec.tile_dv)
        yield Condition(fits, f"the heads exceed the spec's {spec.tile_d} and {spec.tile_dv}")
        yield Condition(_ROWS <= MAX_SIZE, f"a KV head has over {MAX_SIZE} queries")
        if spec.persistent:
            is_few = _blocks(spec.tile_q, spec.packed) * spec.splits <= MAX_SIZE
            yield Condition(is_few, f"there are over {MAX_SIZE} tiles of rows")
        if spec.producer:
            yield Condition(
                field("is_mappable"),
                "a producer needs strides that are neither negative nor huge, and no window or "
                "padding on the left of a paged cache",
            )


def _splits() -> Term:
    """As many as give each compute unit eight waves, with at least 256 keys each."""
    seen = minimum(field("seqlen_k"), field("left") + field("right") + field("seqlen_q"))
    waves = _blocks(field("spec.tile_q")) * field("spec.waves")
    splits: Term = 1
    for parts in (2, 4, 8, 16, 32, 64, 128):
        is_idle = waves * parts <= field("target.compute_units") * 8
        splits = where(is_idle & (seen >= parts * 256), parts, splits)
    return where(field("splits") == 0, splits, field("splits"))


_PREFILL: Mapping[str, Term] = {"tile_q": 128, "waves": 8, "splits": maximum(field("splits"), 1)}
_IS_WIDE = maximum(field("hdim_q"), field("hdim_v")) > 128
_IS_ALONE = field("spec.waves") == 1
"""One wave has nobody to share K with."""

CANDIDATES = (
    Candidate(
        name="tiled",
        family="attention",
        description="for prefill and mixed batches",
        spec={
            **_PREFILL,
            "tile_k": where(_IS_WIDE | (field("kv_dtype") != field("dtype")), 32, 64),
        },
        rank=20,
    ),
    Candidate(
        name="wide",
        family="attention",
        description="for prefill with heads of up to 256 features",
        spec={**_PREFILL, "tile_k": 32},
        rank=15,
        conditions=(Condition(_IS_WIDE, "the heads have at most 128 features"),),
    ),
    Candidate(
        name="split",
        family="attention",
        description="best when a KV head has at most 64 queries",
        spec={
            "waves": where(_IS_WIDE | (_ROWS > 32), 4, where(_ROWS > 16, 2, 1)),
            "tile_q": field("spec.waves") * 16,
            "tile_k": where(_IS_ALONE, 16, 32),
            "k_buffers": where(_IS_ALONE, 0, 1),
            "mask_free": False,
            "splits": _splits(),
        },
        rank=where(_ROWS <= 64, 10, 30),
    ),
    Candidate(
        name="scalar",
        family="attention",
        description="slow, but takes fp32 and any head size",
        spec={"kernel": "scalar"},
        rank=90,
    ),
)
