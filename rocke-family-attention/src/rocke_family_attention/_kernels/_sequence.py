"""One sequence of the batch under one KV head: where it lies, and what it sees."""

from __future__ import annotations

import math

from rocke.ir import f32, i1, i32, i64
from rocke.lang import Value, const, maximum, minimum, where
from rocke.tile import TensorView
from rocke_family_attention._kernels._dropout import Dropout
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._score_mod import ScoreMod
from rocke_family_attention._kernels._varlen import packed_rows, saturated
from rocke_family_attention._signature._tensors import MAX_SIZE


class Sequence:
    """Query i of head h sees key j if `i + offset - left <= j <= i + offset + right`.

    The lanes of a wave agree on the sequence, though not always on the KV head.

    Every length, offset and index that is read on the device is made safe here. The queries lie
    within their tensor, as do packed keys, and `cache` ends where the cache does.

    Attributes:
        is_active: Its length is not negative, and its entry is in the cache. Else it has no keys.
        length: The count of its keys before this call's new ones, with the padding on their left.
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
        self.score_mod = ScoreMod(parameters, batch, self.queries, self.context, self.scale)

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

    def key_range(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The keys that any of the queries from `first` to `last` sees, as a half-open range."""
        start = maximum(first + self._offset - self._left, 0)
        return start, maximum(minimum(last + self._offset + self._right + 1, self.keys), start)

    def query_range(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The queries that see any of the keys from `first` to `last`, as a half-open range."""
        start = maximum(first - self._offset - self._right, 0)
        return start, maximum(minimum(last - self._offset + self._left + 1, self.queries), start)

    def sink(self, head: Value) -> Value:
        """The logit that has no value."""
        has_sink = "sinks" in self.parameters
        return self.parameters.read("sinks", h=head) if has_sink else const(-math.inf, f32)

    def lse(self) -> TensorView:
        """Its log-sum-exp, over its queries and all the heads."""
        parameters = self.parameters
        base = parameters.address("lse", {"b": self.batch, "h": 0, "q": self.first_query})
        strides = {axis: parameters.stride("lse", axis) for axis in "qh"}
        return TensorView(base, f32, {"q": self.queries, "h": None}, strides)
