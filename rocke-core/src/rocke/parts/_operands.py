"""The parts compute in fp32, on numbers, values and tiles alike."""

from __future__ import annotations

import numbers
from typing import Any

from rocke.ir import f32


def as_f32(operand: Any) -> Any:
    """A value or a tile as fp32. A Python number stays one."""
    return float(operand) if isinstance(operand, numbers.Real) else operand.to(f32)
