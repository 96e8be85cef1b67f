"""From a user's arrays to the request that they pose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from rocke import ArgumentError
from rocke.plugin import Call, Tensor, choices
from rocke_family_attention._request import AttentionRequest, Geometry, count, number, seed_bits
from rocke_family_attention._tensors import (
    FORMS,
    FP8,
    MAIN,
    OPTIONAL,
    known_dtype,
    primal,
    require_partners,
    result_dtype,
)

_SETTINGS = (
    *("layout", "causal", "window_left", "window_right", "scale", "softcap"),
    *("dropout_p", "products", "block_q", "block_k"),
)
_OPTIONS = (
    "max_seqlen_q",
    "max_seqlen_k",
    "return_lse",
    "rotary_interleaved",
    "num_splits",
    "enable_gqa",
)
_GIVEN = [name for name in OPTIONAL if name not in ("lse", "q_unrotated")]


def bind(
    planned: AttentionRequest | None,
    arch: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    **options: Any,
) -> Iterator[Call]:
    """The options are `_SETTINGS` (by default the plan's), `_OPTIONS` and the optional tensors."""
    for name in options:
        if name not in (known := (*_SETTINGS, *_OPTIONS, *_GIVEN)):
            raise ArgumentError(f"attention has no option {name!r}; {choices(name, known)}")
    given = {name: value for name, value in options.items() if value is not None}
    settings = {name: getattr(planned, name) for name in _SETTINGS} if planned else {}
    settings |= {name: options[name] for name in _SETTINGS if name in options}
    binding = Binding(settings, given | {"q": q, "k": k, "v": v})
    results = binding.add_results(out, planned)
    yield Call(
        request=binding.request(arch),
        tensors=binding.tensors,
        outputs=frozenset(binding.written),
        result=results if len(results) > 1 else results[0],
        before=binding.before,
    )


class Binding:
    """Gives each tensor the axes of its `Form`, and checks it against the others."""

    def __init__(self, settings: dict[str, Any], given: dict[str, Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.before: list[tuple[Tensor, Tensor]] = []
        self.written = {"out"}
        self._settings, self._given = settings, given
        self._details: dict[str, int | float] = {
            "splits": count("num_splits", given.get("num_splits", 0))
        }
        self._is_bhsd = str(settings.get("layout", "BHSD")).strip().upper() == "BHSD"
        require_partners(given)
        self._add_main()
        self._add_lengths()
        self._add_biases()
        self._add_blocks()
        self._add_seed()
        if "k_new" in given:
            self._add_new()
            self._protect_caches()

    def _tensor(self, name: str) -> Tensor:
        if not isinstance(tensor := self._given[name], Tensor):
            kind = type(tensor).__name__
            raise ArgumentError(f"{name} is a {kind}; pass a NumPy array or a device tensor")
        known_dtype(f"{name}'s dtype", tensor.dtype, FORMS[primal(name)].dtypes)
        if any(offset % tensor.itemsize for offset in (tensor.address, *tensor.strides)):
            raise ArgumentError(f"{name} does not lie on whole elements; pass a copy of it")
        return tensor

    def _exactly(self, name: str, *shape: int | None) -> Tensor:
        """Adds a tensor of that shape. None is any size."""
        tensor = self.tensors[name] = self._tensor(name)
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(want not in (None, has) for want, has in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ArgumentError(f"{name} has the shape {tensor.shape}, but needs ({wanted})")
        return tensor

    def _spread(self, name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Broadcast, by NumPy's rules."""
        pairs = list(zip(tensor.shape[::-1], shape[::-1], strict=False))
        if len(tensor.shape) > len(shape) or any(has not in (1, want) for has, want in pairs):
            raise ArgumentError(
                f"{name} of shape {tensor.shape} does not broadcast to {tuple(shape)}"
            )
        own = [
            stride * (size > 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True)
        ]
        return tensor.view(shape, [0] * (len(shape) - len(own)) + own)

    def _copy(self, tensor: Tensor) -> Tensor:
        self.before.append((copy := tensor.empty(tensor.shape, tensor.dtype), tensor))
        return copy

    def _one_batch_axis(self, tensor: Tensor) -> Tensor:
        """Of one with three more axes. It is copied if its batch axes cannot be merged."""
        batch = [
            axis for axis in zip(tensor.shape[:-3], tensor.strides, strict=False) if axis[0] > 1
        ]
        if tensor.size and any(a[1] != n * step for a, (n, step) in itertools.pairwise(batch)):
            return self._one_batch_axis(self._copy(tensor))
        shape = (math.prod(tensor.shape[:-3]), *tensor.shape[-3:])
        return tensor.view(shape, (batch[-1][1] if batch else 0, *tensor.strides[-3:]))

    def _as_bshd(self, name: str, tensor: Tensor, is_packed: bool) -> Tensor:
        if is_packed:
            if len(tensor.shape) != 3:
                raise ArgumentError(
                    f"{name} has the shape {tensor.shape}, but needs (total, heads, features)"
                )
            return tensor.view((1, *tensor.shape), (0, *tensor.strides))
        if not self._is_bhsd:
            if len(tensor.shape) != 4:
                raise ArgumentError(f"{name} has the shape {tensor.shape}, but needs 4 axes")
            return tensor
        missing = max(0, 3 - len(tensor.shape))
        tensor = self._one_batch_axis(
            tensor.view((1,) * missing + tensor.shape, (0,) * missing + tensor.strides)
        )
        return tensor.view(
            *([axes[n] for n in (0, 2, 1, 3)] for axes in (tensor.shape, tensor.strides))
        )

    def _add_main(self) -> None:
        given, tensors = self._given, {name: self._tensor(name) for name in "qkv"}
        shapes = "q, k and v have the shapes {}, {} and {}".format(
            *(t.shape for t in tensors.values())
        )
        self._is_packed, is_paged = "cu_seqlens_q" in given, "block_table" in given
        self._is_bhsd &= not (self._is_packed or is_paged)
        if min(len(tensor.shape) for tensor in tensors.values()) < 2:
            raise ArgumentError(f"{shapes}; each needs positions and features")
        if self._is_bhsd and "cache_batch_idx" not in given:
            tensors = self._broadcast(tensors, shapes)
        self._q_shape = tensors["q"].shape
        are_packed = {"q": self._is_packed} | dict.fromkeys(
            "kv", "cu_seqlens_k" in given and not is_paged
        )
        q, k, v = (self._as_bshd(name, tensors[name], are_packed[name]) for name in "qkv")
        self.tensors |= {"q": q, "k": k, "v": v}
        if q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
            raise ArgumentError(
                f"{shapes}; q and k must agree in features, and k and v in the rest"
            )
        if k.dtype != v.dtype:
            raise ArgumentError(f"k is {k.dtype} and v is {v.dtype}; use one type")

        self._batch = q.shape[0]
        if self._is_packed:
            self._batch = self._exactly("cu_seqlens_q", None).shape[0] - 1
            count("the length of cu_seqlens_q, less 1,", self._batch)
        if (
            not (is_paged or are_packed["k"] or "cache_batch_idx" in given)
            and k.shape[0] != self._batch
        ):
            raise ArgumentError(f"{shapes}; k must have q's {self._batch} sequences")

    def _broadcast(self, tensors: dict[str, Tensor], shapes: str) -> dict[str, Tensor]:
        """All the axes before the positions; but with grouped heads, k and v keep theirs."""
        kept = 3 if self._given.get("enable_gqa", True) else 2
        try:
            lead = np.broadcast_shapes(*(tensor.shape[:-kept] for tensor in tensors.values()))
        except ValueError:
            hint = "" if kept == 3 else ", or pass enable_gqa=True"
            raise ArgumentError(f"{shapes}; make their leading axes equal{hint}") from None
        return {
            name: self._spread(
                name, t, (*lead, *(1,) * (kept - len(t.shape)) * bool(lead), *t.shape[-kept:])
            )
            for name, t in tensors.items()
        }

    def _add_lengths(self) -> None:
        given, batch, (q, k) = self._given, self._batch, (self.tensors[name] for name in "qk")
        if "cu_seqlens_k" in given:
            self._exactly("cu_seqlens_k", batch + 1)
        for name in ("cache_batch_idx", "cache_leftpad"):
            if name in given:
                self._exactly(name, batch)
        self._page_size, self._capacity = 0, k.shape[1]
        if "block_table" in given:
            table = self._exactly(
                "block_table", None if "cache_batch_idx" in given else batch, None
            )
            if table.shape[1] > 1 and table.strides[1] != table.itemsize:
                self.tensors["block_table"] = self._copy(table)
            self._page_size = count("the page size", k.shape[1], 1)
            self._capacity *= table.shape[1]

        self._appended = (
            self._exactly("k_new", batch, None, *k.shape[2:]).shape[1] if "k_new" in given else 0
        )
        self._details["appended"] = self._appended
        self._seqlen_k, self._seqlen_q = self._capacity, q.shape[1]
        if "max_seqlen_k" in given:
            if not ("cu_seqlens_k" in given or isinstance(given.get("seqused_k"), Tensor)):
                raise ArgumentError("max_seqlen_k bounds lengths on the device, but there are none")
            self._seqlen_k = min(self._capacity, count("max_seqlen_k", given["max_seqlen_k"]))
        if "max_seqlen_q" in given:
            if not self._is_packed:
                raise ArgumentError("max_seqlen_q bounds packed queries, but these are not packed")
            self._seqlen_q = min(q.shape[1], count("max_seqlen_q", given["max_seqlen_q"]))
        if isinstance(used := given.get("seqused_k"), Tensor):
            self._exactly("seqused_k", batch)
        elif used is not None:
            self._seqlen_k = count("the cache's length", used) + self._appended
            if self._seqlen_k > self._capacity:
                raise ArgumentError(
                    f"{self._seqlen_k} keys do not fit in a cache of {self._capacity}"
                )
        elif self._appended:
            raise ArgumentError("new keys need the cache's lengths, to know where they go")

    def _add_biases(self) -> None:
        given, batch, (q, k) = self._given, self._batch, (self.tensors[name] for name in "qk")
        shapes = {"alibi_slopes": (batch, q.shape[2]), "output_scale": ()}
        shapes |= {f"{x}_descale": (batch, k.shape[2]) for x in "qkv"}
        factors = dict.fromkeys(shapes, 1.0)
        for name, shape in shapes.items():
            if name != "alibi_slopes" and not isinstance(given.get(name), Tensor):
                factors[name] = number(name, given.get(name, 1.0))
            elif name in given:
                tensor = self._tensor(name)
                tensor = tensor.view((), ()) if tensor.size == 1 else tensor
                self.tensors[name] = self._spread(name, tensor, shape)
        if not factors["output_scale"]:
            raise ArgumentError("output_scale is 0; the result is divided by it")
        self._details["gain"] = factors["v_descale"] / factors["output_scale"]
        self._score_factor = factors["q_descale"] * factors["k_descale"]

        if "sinks" in given:
            self._exactly("sinks", q.shape[2])
        if "qq_bias" in given:
            self._exactly("qq_bias", None, None)
        if "mask" in given:
            if self._is_packed or self._seqlen_k != self._capacity:
                raise ArgumentError("a mask needs unpacked queries, and a column for every key")
            self._add_by_head("mask", q.shape[1], self._capacity)

    def _add_by_head(self, name: str, *shape: int) -> None:
        """It broadcasts to the batch's axes, the heads and then `shape`, of one or two axes."""
        lead = self._q_shape[:-3] if self._is_bhsd else (self._batch,)
        whole = self._spread(name, self._tensor(name), (*lead, self.tensors["q"].shape[2], *shape))
        more = 2 - len(shape)
        whole = self._one_batch_axis(
            whole.view(whole.shape + (1,) * more, whole.strides + (0,) * more)
        )
        self.tensors[name] = whole.view(whole.shape[: 4 - more], whole.strides[: 4 - more])

    def _add_blocks(self) -> None:
        sizes = {x: count(f"block_{x}", self._settings.get(f"block_{x}", 0)) for x in "qk"}
        if not all(sizes.values()):
            if self._given.keys() & {"block_mask", "block_indices"}:
                raise ArgumentError("sparse attention needs a block size; set block_q and block_k")
            return

        def blocks(table: str, side: str, axis: int) -> int:
            return self._count_blocks(side, sizes[side], (1, 1, *self._tensor(table).shape)[axis])

        if (name := "block_mask") in self._given:
            self._add_by_head(name, blocks(name, "q", -2), blocks(name, "k", -1))
        if (name := "block_indices") in self._given:
            self._add_by_head(name, blocks(name, "q", -2), *self._tensor(name).shape[-1:] or [1])
        if (name := "block_counts") in self._given:
            self._add_by_head(name, blocks(name, "q", -1))

    def _count_blocks(self, side: str, size: int, own: int) -> int:
        """Along one axis of a table, which has `own` of them or is broadcast.

        It spans `max_seqlen` as given, however few positions a packed batch happens to have. As
        that bound may be too small, a table may go on as far as a sequence could. Only a mask's
        one column, beside a bound of one block, does not broadcast: the lists would grow with the
        square of the batch's rows.
        """
        usual = self._seqlen_q if side == "q" else self._seqlen_k
        if (bound := self._given.get(f"max_seqlen_{side}")) is None:
            return -(-usual // size)
        least, most = -(-int(bound) // size), -(-self.tensors[side].shape[1] // size)
        is_broadcast = own == 1 and (side == "q" or least != 1)
        return max(least, most if is_broadcast else min(own, most))

    def _add_seed(self) -> None:
        if isinstance(seed := self._given.get("seed"), Tensor):
            if seed.size != 1:
                raise ArgumentError(f"seed has the shape {seed.shape}, but needs one element")
            self.tensors["seed"] = self._tensor("seed").view((), ())
        elif seed is not None:
            self._details["host_seed"] = seed_bits(seed)
        elif self._settings.get("dropout_p"):
            raise ArgumentError("dropout needs a seed; pass an integer, or an int64 array of one")

    def _add_new(self) -> None:
        q, k, v = (self.tensors[name] for name in "qkv")
        if self._is_bhsd or self._is_packed or "cu_seqlens_k" in self._given:
            raise ArgumentError("new keys need unpacked tensors in the layout BSHD")
        new = (
            self.tensors["k_new"],
            self._exactly("v_new", self._batch, self._appended, *v.shape[2:]),
        )
        if any(tensor.dtype not in (q.dtype, k.dtype) for tensor in new):
            raise ArgumentError(f"new keys and values must be {k.dtype}, or of q's type")
        if not (k.writable and v.writable) or self._given.keys() & {"k_descale", "v_descale"}:
            raise ArgumentError("new keys and values need a writable cache that has no descales")
        self.written |= {"k", "v"}
        if "rotary_cos" in self._given:
            table = self._exactly("rotary_cos", None, None).shape
            self._exactly("rotary_sin", *table)
            if 2 * table[1] > q.shape[3] or table[0] < self._seqlen_k:
                raise ArgumentError(
                    f"rotary_cos has the shape {table}, but needs at least {self._seqlen_k} "
                    f"positions and at most {q.shape[3] // 2} pairs"
                )
            self.tensors |= {"q_unrotated": q, "q": q.empty(q.shape, q.dtype)}
            self.written.add("q")
            self._details["is_interleaved"] = bool(self._given.get("rotary_interleaved", True))

    def _protect_caches(self) -> None:
        """What is read of their memory is read as it was before the new keys came."""
        k, v = (self.tensors[name] for name in "kv")
        if k.may_overlap(v):
            raise ArgumentError("k overlaps v, and both take new rows; give each memory of its own")
        for name, cache in ("k", k), ("v", v):
            if cache.may_overlap_itself():
                raise ArgumentError(f"{name} takes new rows, but its strides repeat its elements")
        for name, tensor in self.tensors.items():
            if name not in self.written and (tensor.may_overlap(k) or tensor.may_overlap(v)):
                self.tensors[name] = self._copy(tensor)

    def add_results(
        self, out: Tensor | None, planned: AttentionRequest | None
    ) -> tuple[Tensor, ...]:
        q, v = self.tensors["q"], self.tensors["v"]
        shape = (*self._q_shape[:-1], v.shape[3])
        dtype = planned.out_dtype if planned and planned.out_dtype else result_dtype(q.dtype)
        if out is None and dtype in FP8:
            raise ArgumentError(f"a result of {dtype} is not allocated; pass it as out")
        if self._is_packed and (out is None or self._given.get("return_lse")):
            self._details |= {"total_q": q.shape[1], "keeps_out": out is not None}
        out = self._add_written("out", q.empty(shape, dtype) if out is None else out, shape)
        if not self._given.get("return_lse"):
            return (out,)
        heads, queries = q.shape[2], q.shape[1]
        own = (heads, queries) if self._is_packed else (self._batch, heads, queries)
        lse = q.empty(shape[:-1] if self._is_bhsd else own, "fp32")
        strides = (heads * queries * (not self._is_packed), queries, 1)
        batch = max(self._batch, self._is_packed)  # packed rows are there with no sequence too
        self.tensors["lse"] = lse.view((batch, heads, queries), [x * lse.itemsize for x in strides])
        self.written.add("lse")
        return out, lse

    def _add_written(self, name: str, given: Tensor, shape: Sequence[int]) -> Tensor:
        self._given[name] = given
        tensor, copies = self._exactly(name, *shape), len(self.before)
        self.tensors[name] = self._as_bshd(name, tensor, self._is_packed)
        if not tensor.writable or tensor.may_overlap_itself() or len(self.before) > copies:
            raise ArgumentError(
                f"{name} is read-only, or its strides repeat or interleave its batches"
            )
        for other, theirs in self.tensors.items():
            if other != name and tensor.may_overlap(theirs):
                raise ArgumentError(f"{name} overlaps {other}; give it memory of its own")
        return tensor

    def request(self, arch: str) -> AttentionRequest:
        q, k, v, out = (self.tensors[name] for name in MAIN)

        def strides(tensor: Tensor) -> tuple[int, ...]:
            axes = zip(tensor.shape, tensor.strides, strict=True)
            return tuple(
                stride // tensor.itemsize * (size > 1 < tensor.size) for size, stride in axes
            )

        def alignment(*names: str) -> int:
            held = (t for name, t in self.tensors.items() if primal(name) in names and t.size)
            return math.gcd(16, *(tensor.address for tensor in held))

        request = AttentionRequest(
            batch=self._batch,
            nhead_q=q.shape[2],
            nhead_k=k.shape[2],
            seqlen_q=self._seqlen_q,
            seqlen_k=self._seqlen_k,
            page_size=self._page_size,
            **{"hdim_q": q.shape[3], "hdim_v": v.shape[3], "arch": arch, **self._settings},
            dtype=q.dtype,
            kv_dtype=k.dtype,
            out_dtype=out.dtype,
            inputs=",".join(f"{n}:{t.dtype}" for n, t in self.tensors.items() if n in OPTIONAL),
            geometry=Geometry(
                shapes=tuple((name, tensor.shape) for name, tensor in self.tensors.items()),
                strides=tuple((name, strides(tensor)) for name, tensor in self.tensors.items()),
                alignment=alignment(*MAIN),
                mask_alignment=alignment("mask"),
            ),
        )
        scale = float(request.facts()["scale"]) * self._score_factor
        if max(abs(scale), abs(self._details["gain"])) >= 2.0**127:
            raise ArgumentError("a product of the scales and descales overflows fp32; lower them")
        return attrs.evolve(request, details=(*self._details.items(), ("scale", scale)))
