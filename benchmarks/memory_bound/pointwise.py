"""Pointwise functions and gated activations."""

from __future__ import annotations

from typing import Any

import rocke_family_elementwise as ew
from memory_bound import Arrays, Work


def _work(function: Any, operands: Any, written: int, expected: Any, read: int = 0) -> Work:
    """Unless `read` is given, the operands are arrays that are all read once."""
    read = read or sum(x.nbytes for x in operands)
    return Work(lambda **more: function(*operands, **more), read, written, expected)


def add(new: Arrays, rows: int, width: int) -> Work:
    x, y = new.normal(rows, width), new.normal(rows, width)
    return _work(ew.add, (x, y), x.nbytes, lambda torch: x.float() + y)


def add_row(new: Arrays, rows: int, width: int) -> Work:
    x, y = new.normal(rows, width), new.normal(width)
    return _work(ew.add, (x, y), x.nbytes, lambda torch: x.float() + y, x.nbytes)


def mul_column(new: Arrays, rows: int, width: int) -> Work:
    x, y = new.normal(rows, width), new.normal(rows, 1)
    return _work(ew.mul, (x, y), x.nbytes, lambda torch: x.float() * y)


def mul_number(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return _work(ew.mul, (x, 0.3), x.nbytes, lambda torch: x.float() * 0.3, x.nbytes)


def gelu(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return _work(ew.gelu, (x,), x.nbytes, lambda torch: torch.nn.functional.gelu(x.float()))


def cast_to_fp32(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, width)
    return _work(ew.cast, (x, "fp32"), 2 * x.nbytes, lambda torch: x.float(), x.nbytes)


def users_function(new: Arrays, rows: int, width: int) -> Work:
    def capped(x: Any, y: Any, z: Any) -> Any:
        return 30 * (x * y / 32).tanh() + z

    operands = [new.normal(rows, width) for _ in range(3)]
    size, function = operands[0].nbytes, ew.pointwise(capped)
    return _work(function, operands, size, lambda torch: capped(*(x.float() for x in operands)))


def _swiglu(torch: Any, x: Any) -> Any:
    gate, up = x.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def silu_and_mul(new: Arrays, rows: int, width: int) -> Work:
    x = new.normal(rows, 2 * width)
    return _work(ew.gated_activation, (x,), x.nbytes // 2, lambda torch: _swiglu(torch, x))


def swigluoai_and_mul(new: Arrays, rows: int, width: int) -> Work:
    x, out = new.normal(rows, 2 * width), new.normal(rows, width)

    def call(**more: Any) -> Any:
        ew.swigluoai_and_mul(out, x, **more)
        return out

    def expected(torch: Any) -> Any:
        gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    return Work(call, x.nbytes, out.nbytes, expected)


def _quantised(new: Arrays, rows: int, width: int, group: int) -> Work:
    x = new.normal(rows, 2 * width)

    def call(**more: Any) -> Any:
        return ew.gated_activation(x, out_dtype="fp8", group_size=group, **more)[0]

    def expected(torch: Any) -> Any:
        groups = _swiglu(torch, x).view(-1, group or width)
        return (groups * 448 / groups.abs().amax(1, keepdim=True)).view(rows, width)

    return Work(call, x.nbytes, rows * width + 4 * rows * (width // (group or width)), expected)


def silu_and_mul_fp8_rows(new: Arrays, rows: int, width: int) -> Work:
    return _quantised(new, rows, width, 0)


def silu_and_mul_fp8_groups(new: Arrays, rows: int, width: int) -> Work | None:
    return None if width % 128 else _quantised(new, rows, width, 128)


def silu_and_mul_backward(new: Arrays, rows: int, width: int) -> Work:
    grad, x = new.normal(rows, width), new.normal(rows, 2 * width)

    def expected(torch: Any) -> Any:
        return torch.func.vjp(lambda x: _swiglu(torch, x), x.float())[1](grad.float())[0]

    return _work(ew.gated_activation_backward, (grad, x), x.nbytes, expected)


CASES = [
    add, add_row, mul_column, mul_number, gelu, cast_to_fp32, users_function, silu_and_mul,
    swigluoai_and_mul, silu_and_mul_fp8_rows, silu_and_mul_fp8_groups, silu_and_mul_backward,
]  # fmt: skip
