"""One sequence of the batch under one KV head: where it lies, what it sees, and its scores."""

from __future__ import annotations

import math

from rocke.family import stored_type
from rocke.ir import f32, i1, i32, i64
from rocke.lang import Value, branch, const, decode, exp2, fma, load, maximum, minimum, where
from rocke.tile import TensorView
from rocke_family_attention._kernels._dropout import Dropout
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._varlen import packed_rows, saturated
from rocke_family_attention._signature._forward import TENSORS
from rocke_family_attention._signature._tensors import MAX_SIZE

LOG2_E = math.log2(math.e)


class Sequence:
    """Query i of head h sees key j if `i + offset - left <= j <= i + offset + right`.

    The lanes of a wave agree on the sequence, though not always on the KV head.

    Every length, offset and index that is read on the device is made safe here. The queries lie
    within their tensor, as do packed keys, and `cache` ends where the cache does.

    Attributes:
        is_active: Its length is not negative, and its entry is in the cache. Else it has no keys.
        length: Of its keys before this call's new ones, and with the padding on their left.
    """

    def __init__(self, parameters: Parameters, batch: Value, kv_head: Value) -> None:
        self.parameters, self.batch, self.kv_head = parameters, batch, kv_head
        self.first_query, self.queries = self._rows("q")
        self._place_keys()
        self.context = self.keys - self.queries
        self._offset = self.context * parameters.fact("is_bottom_right")
        self._left, self._right = parameters.fact("left"), parameters.fact("right")

        q, k, v = (parameters.factor(f"{x}_descale", b=batch, g=kv_head) for x in "qkv")
        self.scale = parameters.fact("scale", f32) * q * k
        self.gain = parameters.fact("gain", f32) * v / parameters.factor("output_scale")
        self.dropout = Dropout(parameters, batch) if parameters.spec.dropout else None
        if self.dropout:
            self.gain *= self.dropout.gain
        self.tables = self._open_tables()

    def _rows(self, side: str) -> tuple[Value, Value]:
        if f"cu_seqlens_{side}" in self.parameters:
            return packed_rows(self.parameters, side, self.batch)
        return const(0, i32), self.parameters.fact(f"seqlen_{side}")

    def _place_keys(self) -> None:
        parameters, batch = self.parameters, self.batch
        is_paged = "block_table" in parameters
        appended = parameters.fact("appended") if "k_new" in parameters else 0
        self.first_key, self.keys = self._rows("k")
        self.entry, self.length, self.is_active = batch, self.keys - appended, const(True, i1)
        if is_paged:
            self.first_key = const(0, i32)  # its pages are its own
        if "seqused_k" in parameters:
            most = self.keys if "cu_seqlens_k" in parameters and not is_paged else MAX_SIZE
            self.length = parameters.read_uniform("seqused_k", b=batch)
            self.is_active = self.length >= 0
            self.keys = minimum(self.length, most - appended) + appended
        if "cache_batch_idx" in parameters:
            entry = parameters.read_uniform("cache_batch_idx", b=batch)
            entries = saturated(parameters.size("block_table" if is_paged else "k", "b"))
            self.is_active &= (entry >= 0) & (entry < entries)
            self.entry = where(self.is_active, entry, 0)
        self.keys = where(self.is_active, self.keys, 0)
        if "cache_leftpad" in parameters:
            padding = parameters.read_uniform("cache_leftpad", b=batch)
            padding = maximum(minimum(padding, self.keys - appended), 0)
            self.first_key, self.keys = self.first_key + padding, self.keys - padding

    def among_all(self, side: str) -> Value:
        """The place of its first query (`q`) or key (`k`) among `all_rows`."""
        if f"cu_seqlens_{side}" in self.parameters:
            return (self.first_query if side == "q" else self.first_key).to(i64)
        return self.batch.to(i64) * self.parameters.fact(f"seqlen_{side}").to(i64)

    def rows(self, tensor: str, features: str = "d") -> TensorView:
        """Its part of q or of out, over its queries, all the heads and the features."""
        view = self.parameters.view(tensor, features).select(b=self.batch)
        return view.at(q=self.first_query).limit(q=self.queries)

    def cache(self, tensor: str, features: str = "d", *, is_shared: bool = False) -> TensorView:
        """Its keys or its values, over k and the features. Nothing beyond them is ever read.

        `is_shared` promises that the whole workgroup has this sequence.
        """
        whole = self.whole_entry(tensor, features, is_shared=is_shared)
        return whole.at(k=self.first_key).limit(k=self.keys)

    def whole_entry(
        self, tensor: str, features: str = "d", *, is_shared: bool = False
    ) -> TensorView:
        """Its entry of a cache, or its pages one after another, whether they are in use or not."""
        parameters, entry = self.parameters, self.entry
        view = parameters.view(tensor, features).select(g=self.kv_head)
        if "block_table" in parameters:
            table = parameters.address("block_table", {"b": entry, "k": 0})
            view = view.indirect("b", table, parameters.size("block_table", "k"), near=is_shared)
            return view.merge("b", "k", into="k")
        return view.select(b=entry)

    @staticmethod
    def held(cache: TensorView) -> Value:
        """How many of its keys are there. A length may reach past the end of the cache."""
        extent = cache.extents["k"]
        assert isinstance(extent, Value)
        return extent.to(i32)

    def span(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The keys that any of the queries from `first` to `last` sees, as a half-open range."""
        start = maximum(first + self._offset - self._left, 0)
        return start, maximum(minimum(last + self._offset + self._right + 1, self.keys), start)

    def audience(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The queries that see any of the keys from `first` to `last`, as a half-open range."""
        start = maximum(first - self._offset - self._right, 0)
        return start, maximum(minimum(last - self._offset + self._left + 1, self.queries), start)

    def saturation(self, product: Value) -> Value:
        """A capped score, as a share of the cap."""
        return _tanh(product * self.scale * (1 / self.parameters.fact("softcap", f32)))

    def slope(self, head: Value) -> Value:
        if "alibi_slopes" not in self.parameters:
            return const(0, f32)
        return self.parameters.read("alibi_slopes", b=self.batch, h=head)

    def _open_tables(self) -> dict[str, TensorView]:
        """Those of its tensors that have an entry for each score, over q, all the heads and k."""
        parameters, tables = self.parameters, {}

        def view(name: str, rows: Value, run: int = 0, **start: Value) -> TensorView:
            base = parameters.address(name, {"h": 0, "q": 0, "k": 0, **start})
            extents = {"q": rows, "h": None, "k": parameters.size(name, "k")}
            strides = {
                x: parameters.stride(name, x) if x in TENSORS[name].axes else 0 for x in "qh"
            }
            strides["k"] = 1 if run else parameters.stride(name, "k")
            dtype = stored_type(parameters.dtypes[name])
            return TensorView(base, dtype, extents, strides, "k", max(run, 1), near=run > 0)

        if "qq_bias" in parameters:
            of_own_keys = view("qq_bias", parameters.size("qq_bias", "q"))
            tables["qq_bias"] = of_own_keys.pad("k", before=self.context)
        if "mask" in parameters:
            tables["mask"] = view("mask", self.queries, parameters.spec.mask_run, b=self.batch)
        return tables

    def entries(self, i: Value, j: Value, head: Value) -> list[Value]:
        """One score's, of the `tables`."""

        def entry(table: TensorView) -> Value:
            address, exists = table.locate({"q": i, "h": head, "k": j})
            return branch(exists, lambda: load(address, table.dtype), lambda: const(0, table.dtype))

        return list(map(entry, self.tables.values()))

    def score(self, product: Value, i: Value, j: Value, slope: Value, *entries: Value) -> Value:
        """Scaled, then capped, then biased and masked; all but the band."""
        parameters, score = self.parameters, product * self.scale
        if parameters.spec.capped:
            score = parameters.fact("softcap", f32) * self.saturation(product)
        if "alibi_slopes" in parameters:
            score -= slope * abs(i + self.context - j).to(f32)
        for name, entry in zip(self.tables, entries, strict=True):
            if (dtype := parameters.dtypes[name]) == "bool":
                # With a constant, LLVM would compare in the load's own branch, and so wait there.
                score = where(entry.to(i32) != parameters.fact("false"), score, -math.inf)
            else:
                score += decode(entry, dtype)
        return score

    def sink(self, head: Value) -> Value:
        """The logit that has no value."""
        has_sink = "sinks" in self.parameters
        return self.parameters.read("sinks", h=head) if has_sink else const(-math.inf, f32)

    def lse(self) -> TensorView:
        """Over its queries and all the heads."""
        parameters = self.parameters
        base = parameters.address("lse", {"b": self.batch, "h": 0, "q": self.first_query})
        strides = {axis: parameters.stride("lse", axis) for axis in "qh"}
        return TensorView(base, f32, {"q": self.queries, "h": None}, strides)


def _tanh(x: Value) -> Value:
    """It is `1 / mean - 1` in size. Near 0 that loses its digits, and the series has them.

    A division would take most of a kernel's time. The mean lies between 1/2 and 1, where a parabola
    is within 1/99 of its reciprocal, and two of Newton's steps make that fp32's precision.
    """
    mean = fma(exp2(abs(x) * (-2 * LOG2_E)), 0.5, 0.5)
    inverse = fma(fma(mean, 256 / 99, -64 / 11), mean, 140 / 33)
    for _ in range(2):
        inverse = fma(fma(-mean, inverse, 1), inverse, inverse)
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return where(abs(x) < 0.1, series, where(x < 0, 1 - inverse, inverse - 1))
