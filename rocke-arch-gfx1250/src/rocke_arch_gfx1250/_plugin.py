"""gfx1250: its facts, its instructions, and what suits it."""

from __future__ import annotations

from rocke.expr import Term, field
from rocke.plugin import Heuristic, hookimpl
from rocke.target import BankRule, Target
from rocke_backend_amdgpu import async_load_to_lds, transposing_load, wmma, wmma_target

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
        *map(async_load_to_lds, (4, 8, 16)),
        transposing_load(),
    ),
)


def _advice(name: str, when: Term = True, **spec: Term) -> Heuristic:
    family, candidate, *_ = name.split(".")
    return Heuristic(
        name=f"gfx1250.{name}",
        family=family,
        candidate=candidate,
        targets=("gfx1250",),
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
