"""Changes a choice of the GEMM family. It does not import that, and is inert without it."""

from rocke.expr import field
from rocke.plugin import Heuristic, hookimpl

ROCKE_API = 1


@hookimpl
def rocke_heuristics() -> list[Heuristic]:
    deep = Heuristic(
        name="deep-ring",
        family="gemm",
        candidate="medium",
        targets=("gfx950",),
        when=(field("K") >= 8192) & (field("spec.vector_a") == 8) & (field("spec.vector_b") == 8),
        spec={"pipeline": "compv4", "direct_to_lds": True, "stages": 4},
        priority=1,
    )
    return [deep]
