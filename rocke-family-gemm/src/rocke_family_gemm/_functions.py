"""The functions that users call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rocke
from rocke.plugin import no_fork
from rocke_family_gemm._inputs import FORMULA_INPUTS
from rocke_family_gemm._spec._fields import UniversalGemmSpec, spec_fields
from rocke_family_gemm._spec._legality import resolve

_Spec = UniversalGemmSpec | Mapping[str, object]
_NONE = ()


def matmul(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    scale_b_blocks: str | None = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    output_scale: Any = None,
    epilogue: Callable[..., Any] | str | None = None,
    epilogue_inputs: Sequence[Any] = _NONE,
    out: Any = None,
    out_dtype: object = None,
    fast_accum: bool = False,
    arch: str | None = None,
    spec: _Spec | None = None,
    stream: object = None,
    workspace: Any = None,
) -> Any:
    """`a @ b`, for arrays of any strides: fp16, bf16, 8-bit floats, int8 or packed fp4.

    The result is `epilogue((activation((scale_a * a) @ (scale_b * b) + bias) + residual) *
    output_scale)`, in fp32 and rounded once.

    Args:
        scale_a, scale_b: Each a number, or an array whose shape tells what a value is for: the
            whole operand; a row of `a`, or a column of `b`; or a block of 128 along K in one of
            those, or in 128 of them. With the type `float8_e8m0fnu`, a block is 32 along K in one.
        scale_b_blocks: With `gated_silu`, whether blocks of 128 columns run through the `whole` of
            `b`, or begin anew in its two `halves`. It is needed where the shape fits both.
        bias, residual, output_scale: Each a number, or an array of fp16, bf16 or fp32 that
            broadcasts. `residual` may be `out` itself.
        activation: `relu`, `gelu`, `gelu_tanh`, `silu`, or `gated_silu`: `silu(gate) * up`, where
            the columns of `b` and of `bias` are `[gate | up]`. The result then has half of them.
        epilogue: A function of a traced value, which `rocke_family_gemm.elementwise` works on.
        epilogue_inputs: Up to four more numbers or arrays that broadcast: its further arguments.
        out: Receives the result, and is returned.
        out_dtype: fp16, bf16, fp32, an 8-bit float, or int32 for a plain product of int8. By
            default that of `out`; or that of 16-bit operands, int32 where it can be, or else bf16.
        fast_accum: Where the matrix unit accumulates 8-bit floats in fewer bits than fp32, leave
            all of K to it. That is faster.
        arch: By default that of the tensors' GPU. For NumPy arrays, the local GPU's, or else the
            default target, which is then emulated.
        spec: Build this kernel, and not the one that dispatch would choose.
    """
    is_plain = (
        bias is activation is residual is output_scale is epilogue is scale_a is scale_b is None
    )
    if is_plain and scale_b_blocks is None and epilogue_inputs is _NONE and fast_accum is False:
        # Each option costs every call some of the host's time.
        return rocke.run(
            "gemm", a, b, out, out_dtype=out_dtype, arch=arch, spec=spec, stream=stream,
            workspace=workspace,
        )  # fmt: skip
    return rocke.run(
        "gemm", a, b, out, out_dtype=out_dtype, arch=arch, spec=spec, stream=stream,
        workspace=workspace, scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum, bias=bias,
        activation=activation, residual=residual, output_scale=output_scale,
        scale_b_blocks=scale_b_blocks, **_traced(epilogue, epilogue_inputs),
    )  # fmt: skip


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
    spec: _Spec | None = None,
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
        **_traced(epilogue, epilogue_inputs),
    )


def _traced(epilogue: object, inputs: Sequence[Any]) -> dict[str, Any]:
    """A user's epilogue as a plan's options. It becomes text, so that the call can be replayed."""
    if not isinstance(inputs, tuple | list) or len(inputs) > len(FORMULA_INPUTS):
        raise rocke.ArgumentError(
            f"epilogue_inputs must be a tuple of up to {len(FORMULA_INPUTS)} arrays or numbers"
        )
    if epilogue is not None:
        with no_fork():
            from rocke_family_gemm._formula import formula_of  # Few calls have one.

        epilogue = formula_of(epilogue, len(inputs))
    return {"epilogue": epilogue, **dict(zip(FORMULA_INPUTS, inputs, strict=False))}


def validate_spec(spec: _Spec, arch: str | None = None) -> UniversalGemmSpec:
    """The spec with every field filled in. Raises `rocke.SpecError` if it is not legal."""
    return resolve(spec_fields(spec), rocke.get_target(arch)).spec


def build_universal_gemm(spec: _Spec, arch: str | None = None) -> rocke.KernelDef:
    """The IR of a spec's main kernel. Raises `rocke.SpecError` if the spec is not legal."""
    from rocke_family_gemm._kernels._gemm import (
        build_gemm,  # Dispatch does not need the kernels.
    )

    return build_gemm(resolve(spec_fields(spec), rocke.get_target(arch)))
