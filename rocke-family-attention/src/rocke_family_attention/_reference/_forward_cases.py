"""The forward cases that every target must pass, and their inputs. Unused memory holds NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.expr import field
from rocke.plugin import Array, Case, Conformance
from rocke.target import Target
from rocke_family_attention._reference._forward import array_dtype, expect
from rocke_family_attention._signature._forward import TENSORS, AttentionRequest, read_inputs

_NOT_IN_THE_REFERENCE = {"cache_batch_idx", "cache_leftpad", "k_new", "v_new", "q_unrotated"}


def _inputs(request: AttentionRequest, random: np.random.Generator) -> dict[str, Any]:
    names, facts, batch = read_inputs(request.inputs), request.facts(), request.batch
    heads, kv_heads = request.nhead_q, request.nhead_k

    def normal(dtype: object, *shape: int) -> Array:
        return random.standard_normal(shape, np.float32).astype(array_dtype(str(dtype)))

    def lengths(most: int, varies: bool) -> Array:
        """The first is the longest, and the second is empty."""
        drawn = random.integers(0, most + 1, batch) if varies else np.full(batch, most)
        drawn[:2] = ([most, 0] if varies else [most, most])[:batch]
        return drawn.astype(np.int32)

    queries = lengths(request.seqlen_q, "cu_seqlens_q" in names)
    has_lengths = bool(names.keys() & {"cu_seqlens_k", "seqused_k"})
    keys = lengths(request.seqlen_k, has_lengths)
    keys[1:] = keys[:0:-1].copy()
    q_rows = (queries.sum(),) if "cu_seqlens_q" in names else (batch, request.seqlen_q)
    inputs: dict[str, Any] = {"q": normal(request.dtype, *q_rows, heads, request.hdim_q)}

    page = request.page_size
    pages = -(-request.seqlen_k // max(1, page))
    table = random.permutation(batch * pages).reshape(batch, pages).astype(np.int32)
    for name, features in ("k", request.hdim_q), ("v", int(facts["hdim_v"])):
        data = normal(facts["kv_dtype"], batch, pages * (page or 1), kv_heads, features)
        used = np.arange(data.shape[1]) < keys[:, None]
        if has_lengths:  # without them, a sequence fills its pages
            data[~used] = np.nan
        if page:
            data = data.reshape(-1, page, kv_heads, features)[np.argsort(table.ravel())]
        inputs[name] = data[used] if "cu_seqlens_k" in names and not page else data
    if request.layout == "BHSD" and not page and "cu_seqlens_q" not in names:
        inputs = {
            name: array.swapaxes(1, 2) if array.ndim == 4 else array
            for name, array in inputs.items()
        }
    inputs["out"] = np.full(
        (*inputs["q"].shape[:-1], int(facts["hdim_v"])),
        np.nan,
        array_dtype(str(facts["out_dtype"])),
    )

    mask_shape = (batch, 1, request.seqlen_q, pages * (page or 1))
    blocks = (batch, heads, int(facts["block_mask_size_q"]), int(facts["block_mask_size_k"]))
    choices = (*blocks[:3], blocks[3] + 2)  # two of each list's are out of range
    makers: dict[str, Callable[[str], Array]] = {
        "cu_seqlens_q": lambda _: np.cumsum([0, *queries], dtype=np.int32),
        "cu_seqlens_k": lambda _: np.cumsum([0, *keys], dtype=np.int32),
        "seqused_k": lambda _: keys,
        "block_table": lambda _: table,
        "mask": lambda t: (
            random.random(mask_shape) < 0.7 if t == "bool" else normal(t, *mask_shape)
        ),
        "block_mask": lambda _: random.random(blocks) < 0.5,
        "block_indices": lambda t: (random.random(choices).argsort()[..., 2:] - 1).astype(t),
        "block_counts": lambda t: random.integers(0, choices[3], blocks[:3]).astype(t),
        "alibi_slopes": lambda t: (random.random((batch, heads)) / 8).astype(array_dtype(t)),
        "seed": lambda _: random.integers(-(2**63), 2**63, 1),
        "output_scale": lambda _: np.array([0.5], np.float32),
        **{
            f"{x}_descale": lambda _: 0.5 + random.random((batch, kv_heads), np.float32)
            for x in "qkv"
        },
    }
    if unknown := names.keys() & _NOT_IN_THE_REFERENCE:
        raise ArgumentError(f"there are no random inputs for {', '.join(sorted(unknown))}")
    for name in sorted(names.keys() - {"lse"}):
        maker = makers.get(name)
        inputs[name] = maker(names[name]) if maker else TENSORS[name].sample(facts, random)
    if request.dropout_p and "seed" not in names:
        inputs["seed"] = int(random.integers(2**63))
    if request.block_k and has_lengths:
        inputs["max_seqlen_k"] = request.seqlen_k
    longest = request.seqlen_q if "cu_seqlens_q" in names else None
    return inputs | {"return_lse": "lse" in names, "max_seqlen_q": longest}


def _cases(target: Target) -> Iterator[Case]:
    def case(name: str, candidate: str | None = None, spec: Any = None, **fields: Any) -> Case:
        sizes = {"batch": 3, "nhead_q": 6, "nhead_k": 2, "seqlen_q": 70, "seqlen_k": 150}
        usual = {**sizes, "hdim_q": 64, "dtype": "bf16", "arch": target.name}
        request = AttentionRequest(**{**usual, **fields})
        return Case(name=name, request=request, candidate=candidate, spec=spec)

    paged = "cu_seqlens_q,seqused_k,block_table,lse"
    everything: dict[str, Any] = {
        "causal": "bottom_right",
        "window_left": 90,
        "softcap": 3.0,
        "page_size": 7,
        "inputs": f"{paged},sinks,alibi_slopes,qq_bias,k_descale,v_descale",
        "kv_dtype": "float8_e4m3fn",
        "dtype": "fp16",
    }
    yield case("causal-d128", hdim_q=128, causal="top_left")
    yield case("band-d192-v128", hdim_q=192, hdim_v=128, window_left=20, window_right=9)
    yield case("masked-d40", hdim_q=40, inputs="mask,lse")
    yield case("odd-head", hdim_q=9, hdim_v=5, inputs="mask:fp32", layout="BSHD")
    yield case("packed", inputs="cu_seqlens_q,cu_seqlens_k,lse", causal="bottom_right")
    yield case("packed-paged", inputs="cu_seqlens_q,cu_seqlens_k,block_table", page_size=32)
    yield case("paged-decode", seqlen_q=1, seqlen_k=1100, page_size=16, inputs=paged)
    yield case("paged-whole", seqlen_q=4, seqlen_k=33, page_size=16, inputs="block_table")
    yield case("long-causal", batch=1, seqlen_q=350, seqlen_k=400, causal="bottom_right")
    yield case("causal-d256", batch=1, hdim_q=256, causal="bottom_right")
    yield case("dropout", dropout_p=0.3, window_left=41, inputs="seed,lse")
    blocks: dict[str, Any] = {"seqlen_q": 150, "seqlen_k": 330, "block_q": 64, "block_k": 64}
    yield case("sparse-mask", **blocks, causal="bottom_right", inputs="block_mask,lse")
    formats = {atom.formats[0] for atom in target.mma_atoms}
    band: dict[str, Any] = {"hdim_q": 128, "seqlen_k": 330, "causal": "bottom_right"}
    for dtype in sorted(formats & {"float8_e4m3fn", "float8_e4m3fnuz"}):
        inputs = "q_descale,k_descale,v_descale,lse"
        yield case("fp8-products", **band, dtype=dtype, products="fp8", inputs=inputs)
    if "int8" in formats:
        yield case("int8-products", **band, products="int8", inputs="lse")
    ring = {"k_buffers": 3, "v_buffers": 3, "direct": bool(target.copy_atoms), "interleave": True}
    yield case("direct-ring", spec=ring, seqlen_k=330)
    yield case("no-lds", spec={"k_buffers": 0, "v_buffers": 0})
    yield case("everything-tiled", "tiled", **everything)
    yield case("everything-split", "split", {"splits": 3}, **everything)
    yield case("everything-scalar", "scalar", seqlen_q=5, seqlen_k=99, hdim_q=8, **everything)


_TIMED: dict[str, Any] = {"nhead_q": 32, "nhead_k": 8, "hdim_q": 128, "dtype": "bf16"}
SCORES = field("batch") * field("nhead_q") * field("seqlen_q") * field("seqlen_k")

CONFORMANCE = Conformance(
    example=AttentionRequest(batch=1, nhead_q=8, nhead_k=2, seqlen_q=256, seqlen_k=256, hdim_q=64),
    cases=_cases,
    inputs=_inputs,
    expect=expect,
    # Enough to fill a card, and little enough for the float64 reference.
    benchmarks={
        "prefill": [AttentionRequest(**_TIMED, batch=8, seqlen_q=1024, seqlen_k=1024)],
        "decode": [AttentionRequest(**_TIMED, batch=16, seqlen_q=1, seqlen_k=4096)],
    },
    flops=2 * SCORES * (field("hdim_q") + field("hdim_v")),
)
