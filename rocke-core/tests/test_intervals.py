"""Interval arithmetic on rules, against evaluating them at every point."""

import itertools
import random

import rocke
from rocke._specialize import Graph
from rocke._specialize._intervals import Interval, Intervals, UnboundedError
from rocke.expr import Expr, evaluate, field, gcd, where

OPERATORS = ["+", "-", "*", "//", "%", "**", "==", "!=", "<", "<=", "min", "max", "gcd"]


def random_rule(choose, depth):
    if not depth or choose.random() < 0.15:
        return choose.choice([field("x"), field("y")] * 5 + [-3, 0, 1, 2, 6, 8, 16, 0.5, True])
    if choose.random() < 0.2:
        return where(*(random_rule(choose, depth - 1) for _ in range(3)))
    return Expr(choose.choice(OPERATORS), tuple(random_rule(choose, depth - 1) for _ in range(2)))


def bounds(rule, **ranges):
    graph = Graph()
    nodes = {name: graph.variable(int) for name in ranges}
    return Intervals({nodes[x]: ranges[x] for x in ranges}).of(graph.lowering(nodes.get)(rule))


def test_an_interval_holds_every_value_and_a_rule_that_may_fail_has_none():
    choose, bounded = random.Random(0), 0
    for _ in range(6000):
        rule = random_rule(choose, 3)
        starts, steps = choose.choices(range(-6, 13), k=2), choose.choices([1, 1, 2, 3, 4, 8], k=2)
        x, y = (range(a, 99, n)[: choose.randint(1, 5)] for a, n in zip(starts, steps, strict=True))
        try:
            found = bounds(rule, x=x, y=y)
        except UnboundedError:
            continue
        bounded += type(found) is Interval
        for point in itertools.product(x, y):
            try:
                value = evaluate(rule, dict(zip("xy", point, strict=True)))
            except rocke.ArgumentError as error:
                raise AssertionError((rule.to_data(), x, y)) from error
            if type(found) is Interval:
                assert found.low <= value <= found.high, (rule.to_data(), x, y)
                assert not found.step or (value - found.low) % found.step == 0, rule.to_data()
            else:
                assert value == found, (rule.to_data(), x, y)
    assert bounded > 1000


def test_an_alignment_is_known_from_a_remainder_however_long_the_range():
    vector = gcd(8, field("x") * 3)
    assert [bounds(vector, x=range(n, 2**40, 2 * n)) for n in (1, 2, 4, 8)] == [1, 2, 4, 8]
    assert bounds(vector, x=range(1, 2**40))[:2] == (1, 8)
