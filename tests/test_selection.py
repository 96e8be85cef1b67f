"""The families' compiled selection against the interpreter, on seeded random requests."""

import random

import attrs
import pytest

import rocke
from rocke._dispatch._selector import Selector
from rocke._registry import registry

SIZES = ("M", "N", "K", "batch", "groups", "total", "seqlen_q", "seqlen_k")


def random_size(draw):
    size = draw.randrange(2 ** draw.choice((1, 4, 7, 10, 13, 15)))
    return max(1, size // 8) * 8 if draw.random() < 0.8 else size


@pytest.mark.no_device
@pytest.mark.parametrize("arch", rocke.targets())
@pytest.mark.parametrize("name", rocke.families())
def test_a_compiled_choice_is_the_interpreters(name, arch):
    family, target, draw = rocke.families()[name], rocke.get_target(arch), random.Random(0)
    selector, compiled = Selector(registry(), family, target), 0
    cases = [case.request for case in family.conformance.cases(target)]
    for like in (family.conformance.example, *draw.choices(cases, k=2)):
        for _ in range(20):
            sizes = {
                size: random_size(draw) for size in SIZES if size in attrs.fields_dict(type(like))
            }
            try:
                best = selector.verdicts(request := attrs.evolve(like, **sizes))[0]
            except rocke.ArgumentError:
                continue
            if winner := selector.winner(request):
                compiled += 1
                assert winner == (best.rank, best.candidate, best.spec), request
    assert compiled >= 12
