"""How GEMM and grouped GEMM get their specs: the candidates, their rules, and the search space."""

from rocke_family_gemm._tuning import _rules, _warpgroups
from rocke_family_gemm._tuning._candidates import CANDIDATES
from rocke_family_gemm._tuning._space import GROUPED_SPACE, SPACE

__all__ = ["CANDIDATES", "GROUPED_SPACE", "HEURISTICS", "SPACE"]

HEURISTICS = (*_rules.RULES, *_warpgroups.RULES)
