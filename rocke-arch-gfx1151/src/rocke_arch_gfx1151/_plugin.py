"""gfx1151 (RDNA 3.5): its facts and its instructions."""

from __future__ import annotations

from rocke.plugin import hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import bf16_by_addition, wmma, wmma_target

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}

_TARGET = wmma_target(
    "gfx1151",
    generation="gfx11",
    description="AMD Ryzen AI Max (RDNA 3.5)",
    lds_bytes=65536,
    compute_units=40,
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx11", terms) for terms in ("f16", "bf16", "iu8")),
        bf16_by_addition(),
    ),
)


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]
