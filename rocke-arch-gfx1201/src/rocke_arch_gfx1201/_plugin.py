"""gfx1201 (RDNA 4): its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import bf16_by_addition, wmma, wmma_target

# Not documented. Assumed: as many consecutive lanes as fill the banks once.
_PHASES = {4: (1, 2, 4, 8, 16), 8: (1, 2, 4, 8), 16: (1, 2, 4)}

_TARGET = wmma_target(
    "gfx1201",
    generation="gfx12",
    description="AMD Radeon RX 9070 series (RDNA 4)",
    lds_bytes=65536,
    compute_units=64,
    banks=BankRule(banks=32, read=_PHASES, write=_PHASES),
    instructions=(
        *(wmma("gfx12", terms) for terms in ("f16", "bf16", "iu8", "fp8", "bf8")),
        bf16_by_addition(),
    ),
)


def _advice(name: str, when: Term = True, **spec: Term) -> Heuristic:
    family, candidate, *_ = name.split(".")
    return Heuristic(
        name=f"gfx1201.{name}",
        family=family,
        candidate=candidate,
        targets=("gfx1201",),
        when=when,
        spec=spec,
    )


_HEURISTICS = ()


@hookimpl
def rocke_targets() -> list[Target]:
    return [_TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return _HEURISTICS
