"""gfx950 (CDNA 4): its facts and its instructions."""

from __future__ import annotations

from rocke.ir import bf16, f16, i8
from rocke.plugin import hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    cdna_target,
    f8f6f4_mfmas,
    float8_conversions,
    float8_mfmas,
    load_to_lds,
    mfma,
    permlane_swaps,
    transposing_read,
)

_FLOAT8_SUM_ERROR = 32.5
"""What AMD's rocRoller allows for this chip's fp8 sums. Its usual 5 fails on the card."""

_TARGET = cdna_target(
    "gfx950",
    description="AMD Instinct MI350 series (CDNA 4)",
    is_default=True,
    lds_bytes=163840,
    compute_units=256,
    dies=8,
    banks=BankRule(
        banks=64,
        # Transposing reads are assumed to have the phases of other reads of 8 bytes.
        read={4: (1, 2, 4, 8, 16, 32), 8: (1, 2, 4, 8, 16), 16: (1, 2, 12, 20)},
        # Not documented. Assumed: as many consecutive lanes as fill the banks once, and that
        # writes wider than 4 bytes have 32 banks.
        write={4: (1, 2, 4, 8, 16, 32), 8: (1, 2, 4, 8), 16: (1, 2, 4)},
    ),
    instructions=(
        mfma(16, 16, f16, "f32.16x16x16f16"),
        mfma(32, 8, f16, "f32.32x32x8f16"),
        mfma(16, 32, f16, "f32.16x16x32.f16"),
        mfma(32, 16, f16, "f32.32x32x16.f16"),
        mfma(16, 16, bf16, "f32.16x16x16bf16.1k"),
        mfma(32, 8, bf16, "f32.32x32x8bf16.1k"),
        mfma(16, 32, bf16, "f32.16x16x32.bf16"),
        mfma(32, 16, bf16, "f32.32x32x16.bf16"),
        mfma(16, 32, i8, "i32.16x16x32.i8"),
        mfma(32, 16, i8, "i32.32x32x16.i8"),
        mfma(16, 64, i8, "i32.16x16x64.i8"),
        mfma(32, 32, i8, "i32.32x32x32.i8"),
        *float8_mfmas("ocp", _FLOAT8_SUM_ERROR),
        *f8f6f4_mfmas(_FLOAT8_SUM_ERROR),
        *permlane_swaps(),
        *float8_conversions("ocp", to_halves=True),
        load_to_lds(4),
        load_to_lds(16),
        transposing_read(16),
        transposing_read(8),
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]
