"""gfx942 (CDNA 3): its facts and its instructions."""

from __future__ import annotations

from rocke.ir import bf16, f16, i8
from rocke.plugin import hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    bf16_by_addition,
    cdna_target,
    float8_conversions,
    float8_mfmas,
    load_to_lds,
    mfma,
)

_TARGET = cdna_target(
    "gfx942",
    description="AMD Instinct MI300 series (CDNA 3)",
    lds_bytes=65536,
    compute_units=304,
    dies=8,
    banks=BankRule(
        banks=32,
        read={4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 20)},
        # Not documented. Assumed: as many consecutive lanes as fill the banks once.
        write={4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)},
    ),
    instructions=(
        mfma(16, 16, f16, "f32.16x16x16f16"),
        mfma(32, 8, f16, "f32.32x32x8f16"),
        mfma(16, 16, bf16, "f32.16x16x16bf16.1k"),
        mfma(32, 8, bf16, "f32.32x32x8bf16.1k"),
        mfma(16, 32, i8, "i32.16x16x32.i8"),
        mfma(32, 16, i8, "i32.32x32x16.i8"),
        *float8_mfmas("fnuz"),
        *float8_conversions("fnuz"),
        load_to_lds(4),
        bf16_by_addition(),
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]
