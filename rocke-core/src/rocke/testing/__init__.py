"""For the tests of plugins. The pytest suites are in `rocke.testing.suites`."""

from rocke._runtime._comparison import run_plan
from rocke.testing._cases import Outcome, cases, run_case, seed_hypothesis, use_plugins

__all__ = ["Outcome", "cases", "run_case", "run_plan", "seed_hypothesis", "use_plugins"]
