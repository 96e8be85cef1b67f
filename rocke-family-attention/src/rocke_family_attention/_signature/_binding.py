"""Binds what named axes cannot state: attention's layouts, packed rows, pages and new keys."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from rocke import ArgumentError
from rocke.family import Binding, broadcast_shapes, broadcast_to, read_float, read_integer
from rocke.plugin import Tensor
from rocke_family_attention._signature._tensors import FP8, MAX_SIZE

count = functools.partial(read_integer, least=0, most=MAX_SIZE)

_SCALES = ("q_descale", "k_descale", "v_descale", "output_scale")


class Arrangement:
    """Gives each of a call's tensors the axes of its declaration, or leaves it to `Binding`."""

    def __init__(self, call: Binding) -> None:
        self._call, self._given, self._fields = call, call.given, call.fields
        self._tensors = call.tensors
        for name, value in call.arguments.items():
            if value is None:  # That turns a plan's option off.
                self._fields.pop(name, None)
        self._fields["splits"] = count("num_splits", self._given.get("num_splits", 0))
        call.fallbacks.clear()  # A plan refuses what it cannot take: a cache is too large to copy.
        self._add_main()
        self._add_lengths()
        self._fold_numbers()
        self._add_masks()
        if "appended" in self._fields:
            self._add_new()

    def _as_bshd(self, name: str, array: Tensor, is_packed: bool) -> Tensor:
        if is_packed:
            if len(array.shape) != 3:
                raise ArgumentError(
                    f"{name} has the shape {array.shape}, but needs (total, heads, features)"
                )
            return array.view((1, *array.shape), (0, *array.strides))
        if not self._is_bhsd:
            if len(array.shape) != 4:
                raise ArgumentError(f"{name} has the shape {array.shape}, but needs 4 axes")
            return array
        array = self._call.merged(name, array, 4)
        return array.view(*([x[0], x[2], x[1], x[3]] for x in (array.shape, array.strides)))

    def _refusal(self, why: str) -> ArgumentError:
        shapes = (self._given[name].shape for name in "qkv")
        return ArgumentError("q, k and v have the shapes {}, {} and {}; {}".format(*shapes, why))

    def _add_main(self) -> None:
        call, given = self._call, self._given
        arrays = {name: call.array(name) for name in "qkv"}
        self._is_packed, is_paged = "cu_seqlens_q" in given, "block_table" in given
        self._is_bhsd = self._fields.get("layout") != "BSHD" and not (self._is_packed or is_paged)
        if min(len(array.shape) for array in arrays.values()) < 2:
            raise self._refusal("each needs positions and features")
        if self._is_bhsd and "cache_batch_idx" not in given:
            arrays = self._broadcast(arrays)
        self._q_shape, are_keys_packed = arrays["q"].shape, "cu_seqlens_k" in given and not is_paged
        q = self._as_bshd("q", arrays["q"], self._is_packed)
        k, v = (self._as_bshd(name, arrays[name], are_keys_packed) for name in "kv")
        self._tensors |= {"q": q, "k": k, "v": v}
        if q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
            raise self._refusal("q and k must agree in features, and k and v in the rest")

        batch = q.shape[0]
        if self._is_packed:
            starts = call.place("cu_seqlens_q", b=None).shape[0]
            batch = count("the length of cu_seqlens_q, less 1,", starts - 1)
        if not (is_paged or are_keys_packed or "cache_batch_idx" in given) and k.shape[0] != batch:
            raise self._refusal(f"k must have q's {batch} sequences")
        call.sizes |= dict(zip("bqhd", (batch, *q.shape[1:]), strict=True))
        call.sizes |= {"k": k.shape[1], "g": k.shape[2]}
        self._fields |= {"batch": batch, "nhead_q": q.shape[2], "nhead_k": k.shape[2]}
        self._fields |= {"hdim_q": q.shape[3], "hdim_v": v.shape[3]}

    def _broadcast(self, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        """Broadcasts the axes before the positions; but with grouped heads, k and v keep theirs."""
        kept = 3 if self._given.get("enable_gqa", True) else 2
        if (lead := broadcast_shapes(*(array.shape[:-kept] for array in arrays.values()))) is None:
            hint = "" if kept == 3 else ", or pass enable_gqa=True"
            raise self._refusal(f"make their leading axes equal{hint}")
        ones = (1,) * kept if lead else ()
        return {
            name: broadcast_to(name, array, (*lead, *(*ones, *array.shape)[-kept:]))
            for name, array in arrays.items()
        }

    def _add_lengths(self) -> None:
        call, given, sizes, fields = self._call, self._given, self._call.sizes, self._fields
        if "cu_seqlens_k" in given:
            call.place("cu_seqlens_k", b=sizes["b"] + 1)
        if "block_table" in given:
            entries = None if "cache_batch_idx" in given else sizes["b"]
            table = call.place("block_table", b=entries, k=None)
            if table.shape[1] > 1 and table.strides[1] != table.itemsize:
                self._tensors["block_table"] = call.copy("block_table", table)
            fields["page_size"] = count("the page size", sizes["k"], least=1)
            sizes["k"] = sizes["k"] * table.shape[1]
        if ("k_new" in given) != ("v_new" in given):
            raise ArgumentError("k_new and v_new go together; pass both or neither")
        if "k_new" in given:
            fields["appended"] = call.place("k_new", k=None).shape[1]

        fields |= {"seqlen_q": sizes["q"], "seqlen_k": sizes["k"]}
        used = given.get("seqused_k")
        if "max_seqlen_k" in given:
            if not ("cu_seqlens_k" in given or isinstance(used, Tensor)):
                raise ArgumentError("max_seqlen_k bounds lengths on the device, but there are none")
            fields["seqlen_k"] = min(sizes["k"], count("max_seqlen_k", given["max_seqlen_k"]))
        if "max_seqlen_q" in given:
            if not self._is_packed:
                raise ArgumentError("max_seqlen_q bounds packed queries, but these are not packed")
            fields["seqlen_q"] = min(sizes["q"], count("max_seqlen_q", given["max_seqlen_q"]))
        if used is None and fields.get("appended"):
            raise ArgumentError("new keys need the cache's lengths, to know where they go")
        if not isinstance(used, Tensor | None):
            keys = count("the cache's length", given.pop("seqused_k")) + fields.get("appended", 0)
            if keys > sizes["k"]:
                raise ArgumentError(f"{keys} keys do not fit in a cache of {sizes['k']}")
            fields["seqlen_k"] = keys

    def _fold_numbers(self) -> None:
        """Scales and a seed that are no arrays become arguments of the kernels."""
        given, fields = self._given, self._fields
        are_numbers = {x for x in (*_SCALES, "seed") if not isinstance(given.get(x), Tensor | None)}
        if "k_new" in given and are_numbers & {"k_descale", "v_descale"}:
            raise ArgumentError("new keys need a cache that has no descales")
        q, k, v, out = (read_float(x, given.pop(x)) if x in are_numbers else 1.0 for x in _SCALES)
        if not out:
            raise ArgumentError("output_scale is 0; the result is divided by it")
        fields["gain"] = _product(v / out)
        if q * k != 1:
            scale = fields.get("scale")
            usual = count("hdim_q", fields["hdim_q"], least=1) ** -0.5
            fields["scale"] = _product((usual if scale is None else scale) * (q * k))
        if "seed" in are_numbers:
            fields["host_seed"] = _seed_bits(given.pop("seed"))
        elif "seed" not in given and fields.get("dropout_p"):
            raise ArgumentError("dropout needs a seed; pass an integer, or an int64 array of one")

    def _add_masks(self) -> None:
        call, given = self._call, self._given
        if "qq_bias" in given:
            call.place("qq_bias", q=None, k=None)
        if "mask" in given:
            if self._is_packed or self._fields["seqlen_k"] != call.sizes["k"]:
                raise ArgumentError("a mask needs unpacked queries, and a column for every key")
            self._add_by_head("mask", call.sizes["q"], call.sizes["k"])
        if not (tables := given.keys() & {"block_mask", "block_indices", "block_counts"}):
            return
        if not (self._fields.get("block_q") and self._fields.get("block_k")):
            raise ArgumentError("sparse attention needs a block size; set block_q and block_k")
        for name in sorted(tables):
            *_, rows, columns = 1, 1, *call.array(name).shape
            if name == "block_counts":
                self._add_by_head(name, self._count_blocks("q", columns))
            else:
                columns = self._count_blocks("k", columns) if name == "block_mask" else columns
                self._add_by_head(name, self._count_blocks("q", rows), columns)

    def _add_by_head(self, name: str, *shape: int) -> None:
        """Broadcasts a tensor to the batch's axes, the heads and then `shape`."""
        call = self._call
        lead = self._q_shape[:-3] if self._is_bhsd else (call.sizes["b"],)
        self._tensors[name] = broadcast_to(name, call.array(name), (*lead, call.sizes["h"], *shape))

    def _count_blocks(self, side: str, own: int) -> int:
        """The blocks along one axis of a table, which has `own` of them or is broadcast.

        It spans `max_seqlen` as given, however few positions a packed batch happens to have. As
        that bound may be too small, a table may go on as far as a sequence could.
        """
        size: int = self._fields[f"block_{side}"]
        if (bound := self._given.get(name := f"max_seqlen_{side}")) is None:
            return -(-count(f"seqlen_{side}", self._fields[f"seqlen_{side}"]) // size)
        least, most = -(-count(name, bound) // size), -(-self._tensors[side].shape[1] // size)
        return max(least, most if own == 1 else min(own, most))

    def _add_new(self) -> None:
        call, (q, k, v) = self._call, (self._tensors[name] for name in "qkv")
        call.place("v_new", k=self._fields["appended"], d=v.shape[3])
        if not (k.writable and v.writable):
            raise ArgumentError("new keys and values need a writable cache")
        call.written |= {"k", "v"}
        if "rotary_cos" in self._given and "rotary_sin" in self._given:
            positions, pairs = call.place("rotary_cos", k=None, d=None).shape
            call.place("rotary_sin", k=positions, d=pairs)
            if positions < (keys := self._fields["seqlen_k"]):
                raise ArgumentError(f"rotary_cos has {positions} positions, but needs {keys}")
            self._tensors |= {"q_unrotated": q, "q": q.empty(q.shape, q.dtype)}
            call.written.add("q")
            self._fields["is_interleaved"] = bool(self._given.get("rotary_interleaved", True))
        self._protect_caches(k, v)

    def _protect_caches(self, k: Tensor, v: Tensor) -> None:
        """What is read of their memory is read as it was before the new keys came."""
        if k.may_overlap(v):
            raise ArgumentError("k overlaps v, and both take new rows; give each memory of its own")
        for name, cache in ("k", k), ("v", v):
            if cache.may_overlap_itself():
                raise ArgumentError(f"{name} takes new rows, but its strides repeat its elements")
        self._call.place_inputs()
        for name, array in self._tensors.items():
            if name not in self._call.written and (array.may_overlap(k) or array.may_overlap(v)):
                self._tensors[name] = self._call.copy(name, array)

    def add_results(self) -> None:
        """Binds `out`, and `lse` if that is asked for."""
        call, (q, v) = self._call, (self._tensors[name] for name in "qv")
        shape, is_new = (*self._q_shape[:-1], v.shape[3]), "out" not in self._given
        dtype = (call.planned and call.planned.out_dtype) or ("bf16" if q.dtype in FP8 else q.dtype)
        if is_new and dtype in FP8:
            raise ArgumentError(f"a result of {dtype} is not allocated; pass it as out")
        if self._is_packed and (is_new or self._given.get("return_lse")):
            self._fields |= {"total_q": q.shape[1], "keeps_out": not is_new}
        self._add_result("out", shape, dtype)
        if self._given.get("return_lse"):
            batch, rows = call.sizes["b"], (q.shape[2], q.shape[1])
            own = rows if self._is_packed else (batch, *rows)
            lse = call.result("lse", shape[:-1] if self._is_bhsd else own, "fp32")
            if self._is_packed:  # Its rows are there with no sequence too.
                self._tensors["lse"] = broadcast_to("lse", lse, (max(batch, 1), *rows))

    def _add_result(self, name: str, shape: Sequence[int], dtype: str) -> None:
        array = self._call.result(name, tuple(shape), dtype)
        self._tensors[name] = self._as_bshd(name, array, self._is_packed)


def _product(of_scales: float) -> float:
    """A product of scales as kernels would hold it: one too small for a normal fp32 is 0."""
    if abs(of_scales) >= 2.0**127:
        raise ArgumentError("a product of the scales and descales overflows fp32; lower them")
    return of_scales if abs(of_scales) >= 2.0**-126 else 0.0


def _seed_bits(seed: Any) -> int:
    """The 64 bits of a seed, as a signed number."""
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise ArgumentError(f"seed is {seed!r:.40}; pass an integer, or an int64 array of one")
    return (read_integer("seed", seed, most=2**64 - 1) + 2**63) % 2**64 - 2**63
