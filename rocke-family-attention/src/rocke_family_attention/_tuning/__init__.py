"""How attention's two passes get their specs: the candidates, their rules, and the search space."""

from rocke_family_attention._tuning import _backward, _candidates, _rules, _warpgroups
from rocke_family_attention._tuning._space import BACKWARD_SPACE, SPACE

__all__ = ["BACKWARD_SPACE", "CANDIDATES", "HEURISTICS", "SPACE"]

CANDIDATES = (*_candidates.CANDIDATES, *_backward.CANDIDATES)
HEURISTICS = (*_rules.RULES, *_warpgroups.RULES, *_backward.RULES)
