"""The families' compiled selection against the interpreter, on seeded random requests."""

import random

import attrs
import pytest

import rocke
from rocke._dispatch._selector import Selector
from rocke._registry import registry

SIZES = ("M", "N", "K", "batch", "groups", "seqlen_q", "seqlen_k")
ARCHS = [
    pytest.param(name, marks=() if name in ("gfx950", "sm90") else pytest.mark.slow)
    for name in rocke.targets()
]


def random_size(draw):
    size = draw.randrange(2 ** draw.choice((1, 4, 7, 10, 13, 15)))
    return max(1, size // 8) * 8 if draw.random() < 0.8 else size


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", rocke.families())
def test_a_compiled_choice_is_the_interpreters(name, arch):
    family, target, draw = rocke.families()[name], rocke.get_target(arch), random.Random(0)
    selector, compiled = Selector(registry(), family, target), 0
    cases = draw.sample([case.request for case in family.conformance.cases(target)], 2)
    for like in (family.conformance.example, *cases):
        for _ in range(20):
            sizes = {size: random_size(draw) for size in SIZES if hasattr(like, size)}
            try:
                best = selector.verdicts(request := attrs.evolve(like, **sizes))[0]
            except rocke.ArgumentError:
                continue
            if winner := selector.winner(request):
                compiled += 1
                assert winner == (best.rank, best.candidate, best.spec), request
    assert compiled >= 12
