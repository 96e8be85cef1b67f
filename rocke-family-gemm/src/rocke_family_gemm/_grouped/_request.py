"""The problem: each group's rows of A[total, K], times its own B[K, N]."""

from __future__ import annotations

import functools
import types
from typing import Any

import attrs
from attrs import field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import choices
from rocke_family_gemm._grouped._problem import LAYOUTS, MAX_GROUPS, MAX_ROWS, PROBLEM, SIZE_DTYPES
from rocke_family_gemm._request import GemmRequest, integer_field, known_dtype, text_field


def _layout(value: object) -> str:
    if (layout := str(value).strip().upper()) not in LAYOUTS:
        raise ArgumentError(f"layout {value!r:.40} is not supported; {choices(layout, LAYOUTS)}")
    return layout


def _sizes_dtype(value: object) -> str:
    return known_dtype("group_sizes' dtype", value, SIZE_DTYPES)


def _as_in_gemm(name: str) -> Any:
    own = attrs.fields_dict(GemmRequest)[name]
    return field(**{x: getattr(own, x) for x in ("default", "converter", "kw_only", "metadata")})


@frozen
class GroupedGemmRequest:
    """Products of dense matrices. How many rows each group has is known only on the device."""

    total: int = integer_field(0, "Rows of A and C, in all the groups")
    N: int = integer_field(0, "Columns of B and C")
    K: int = integer_field(0, "Columns of A, and rows of B")
    groups: int = integer_field(0, "How many B there are")
    dtype: str = _as_in_gemm("dtype")
    out_dtype: str | None = _as_in_gemm("out_dtype")
    sizes_dtype: str = text_field(_sizes_dtype, "Of group_sizes", "int32")
    layout: str = text_field(_layout, "RCR, or RRR for a row-major B", "RCR")
    inputs: str = _as_in_gemm("inputs")
    activation: str | None = _as_in_gemm("activation")
    epilogue: str | None = _as_in_gemm("epilogue")
    dtype_b: str | None = _as_in_gemm("dtype_b")
    fast_accum: bool = _as_in_gemm("fast_accum")
    arch: str | None = field(default=None, kw_only=True)
    _placed: tuple[tuple[str, float | None], ...] = field(
        default=(), kw_only=True, repr=False, metadata={"option": False}
    )

    def __attrs_post_init__(self) -> None:
        for name, most in ("total", MAX_ROWS), ("groups", MAX_GROUPS):
            if (count := getattr(self, name)) > most:
                raise ArgumentError(f"{name} is {count} > {most} cap; split the problem")
        self.as_batch(self.total, 1)

    def as_batch(self, rows: int, batch: int) -> GemmRequest:
        """So many products of so many rows, with everything else the same."""
        own = attrs.asdict(self, recurse=False)
        shared = {name: own[name] for name in own.keys() & attrs.fields_dict(GemmRequest).keys()}
        return GemmRequest(M=rows, batch=batch, **shared)

    def facts(self) -> Facts:
        return _facts(self)


@functools.lru_cache(maxsize=1024)
def _facts(request: GroupedGemmRequest) -> Facts:
    fields = attrs.asdict(request, recurse=False) | dict(request._placed)
    return types.MappingProxyType(PROBLEM.facts(fields))
