"""What users call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rocke
from rocke_family_gemm._functions import traced
from rocke_family_gemm._spec import UniversalGemmSpec


def grouped_matmul(
    a: Any,
    b: Any,
    group_sizes: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    scale_b_blocks: str | None = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    output_scale: Any = None,
    epilogue: Callable[..., Any] | str | None = None,
    epilogue_inputs: Sequence[Any] = (),
    out: Any = None,
    out_dtype: object = None,
    fast_accum: bool = False,
    arch: str | None = None,
    spec: UniversalGemmSpec | Mapping[str, object] | None = None,
    stream: object = None,
) -> Any:
    """The first `group_sizes[0]` rows of `a` times `b[0]`, the next ones times `b[1]`, and so on.

    It is one launch, and the host never reads the sizes. The options are `matmul`'s.

    Args:
        a: [total, K].
        b: [groups, K, N].
        group_sizes: [groups], of int32 or int64. A negative size counts as 0, and no group reaches
            past `total`. Rows that are in no group are 0 in a new result, and `out` keeps its own.
        scale_a, scale_b: As for `matmul`, but no block of `scale_a` has several rows, and the first
            of two or three axes of `scale_b` is the group.
        bias: [N], or [groups, N].
        residual, output_scale, epilogue_inputs: They broadcast to the result. One with three axes,
            such as [groups, 1, 1], has its own values for each group.
    """
    return rocke.run(
        "grouped_gemm",
        a,
        b,
        group_sizes,
        out,
        out_dtype=out_dtype,
        arch=arch,
        spec=spec,
        stream=stream,
        fast_accum=fast_accum,
        scale_a=scale_a,
        scale_b=scale_b,
        scale_b_blocks=scale_b_blocks,
        bias=bias,
        activation=activation,
        residual=residual,
        output_scale=output_scale,
        **traced(epilogue, epilogue_inputs),
    )
