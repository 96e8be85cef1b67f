"""From a product of a query and a key to its score. Every kernel, of both passes, goes by this."""

from __future__ import annotations

import math

from rocke.ir import f32, i32
from rocke.lang import Value, branch, const, decode, exp2, fma, load, where
from rocke.plugin import scalar_type
from rocke.tile import TensorView
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._kernels._softmax import LOG2_E
from rocke_family_attention._signature._forward import TENSORS


class ScoreMod:
    """The scale, the cap, the biases and the masks of one sequence, but for its band.

    Its queries follow `context` keys. Kernels load `score`'s operands for it, as suits their tiles.

    Attributes:
        per_head: The given tensors that the signature declares over the axes "b h".
        tables: Those that have an entry for each score, as views over q, all the heads and k.
    """

    def __init__(
        self, parameters: Parameters, batch: Value, queries: Value, context: Value, scale: Value
    ) -> None:
        self._parameters, self._batch = parameters, batch
        self._context, self._scale = context, scale
        self.per_head = [x for x in TENSORS if x in parameters and TENSORS[x].axes == ("b", "h")]
        self.tables: dict[str, TensorView] = {}
        if "qq_bias" in parameters:
            of_own_keys = self._table("qq_bias", parameters.size("qq_bias", "q"))
            self.tables["qq_bias"] = of_own_keys.pad("k", before=context)
        if "mask" in parameters:
            self.tables["mask"] = self._table("mask", queries, parameters.spec.mask_run, b=batch)

    def score(self, product: Value, i: Value, j: Value, *operands: Value) -> Value:
        """The score of query i and key j. The operands are of `per_head`, and then of `tables`."""
        parameters = self._parameters
        given = dict(zip((*self.per_head, *self.tables), operands, strict=True))
        score = product * self._scale
        if parameters.spec.capped:
            score = parameters.fact("softcap", f32) * self.saturation(product)
        if "alibi_slopes" in given:
            score -= given["alibi_slopes"] * abs(i + self._context - j).to(f32)
        for name in self.tables:
            if (dtype := parameters.dtypes[name]) == "bool":
                # With a constant, LLVM would compare in the load's own branch, and so wait there.
                score = where(given[name].to(i32) != parameters.fact("false"), score, -math.inf)
            else:
                score += decode(given[name], dtype)
        return score

    def saturation(self, product: Value) -> Value:
        """A capped score, as a share of the cap."""
        return _tanh(product * self._scale * (1 / self._parameters.fact("softcap", f32)))

    def read(self, name: str, head: Value) -> Value:
        """One head's element of a tensor in `per_head`."""
        return self._parameters.read(name, b=self._batch, h=head)

    def of_head(self, head: Value) -> list[Value]:
        """One head's elements of all of them."""
        return [self.read(name, head) for name in self.per_head]

    def entries(self, i: Value, j: Value, head: Value) -> list[Value]:
        """One score's entries in the `tables`."""

        def entry(table: TensorView) -> Value:
            address, exists = table.locate({"q": i, "h": head, "k": j})
            return branch(exists, lambda: load(address, table.dtype), lambda: const(0, table.dtype))

        return list(map(entry, self.tables.values()))

    def _table(self, name: str, rows: Value, run: int = 0, **start: Value) -> TensorView:
        parameters = self._parameters
        base = parameters.address(name, {"h": 0, "q": 0, "k": 0, **start})
        extents = {"q": rows, "h": None, "k": parameters.size(name, "k")}
        strides = {x: parameters.stride(name, x) if x in TENSORS[name].axes else 0 for x in "qh"}
        strides["k"] = 1 if run else parameters.stride(name, "k")
        dtype = scalar_type(parameters.dtypes[name])
        return TensorView(base, dtype, extents, strides, "k", max(run, 1), near=run > 0)


def _tanh(x: Value) -> Value:
    """tanh is `1 / mean - 1` in size. Near 0 that loses its digits, and the series has them.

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
