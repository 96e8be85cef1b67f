"""gfx1250: its facts and its instructions."""

from __future__ import annotations

from rocke.plugin import hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import (
    async_load_to_lds,
    float8_conversions,
    transposing_load,
    wmma,
    wmma_target,
)

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8, 16), 16: (1, 2, 4, 8)}

_TARGET = wmma_target(
    "gfx1250",
    generation="gfx12.5",
    description="AMD Instinct MI450 series",
    lds_bytes=327680,
    compute_units=256,
    dies=8,
    banks=BankRule(banks=64, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx12.5", terms) for terms in ("f16", "bf16", "iu8", "fp8", "bf8")),
        *float8_conversions("ocp"),
        *map(async_load_to_lds, (4, 8, 16)),
        transposing_load(),
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]
