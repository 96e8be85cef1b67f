"""Selection rules."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocke import ArgumentError
from rocke.expr import ceil_div, field, from_data, gcd, maximum, minimum, where

M, N = field("M"), field("N")


@given(st.integers(-99, 2**40), st.integers(1, 999), st.sampled_from(["a", "b"]))
def test_a_rule_agrees_with_python_after_a_trip_through_json(m, n, kind):
    pairs = [
        (3 - M * N + 7 // N - M % N, 3 - m * n + 7 // n - m % n),
        (ceil_div(M, N), -(-m // n)),
        (
            minimum(M, N, 5) + maximum(M, 0) * gcd(M, N, 8),
            min(m, n, 5) + max(m, 0) * math.gcd(m, n, 8),
        ),
        ((M > N) & ~(N >= 9) | (field("kind") != "a"), (m > n and n < 9) or kind != "a"),
        (where((M <= 0) | (N == 1), "few", "many"), "few" if m <= 0 or n == 1 else "many"),
    ]
    for rule, expected in pairs:
        restored = from_data(json.loads(json.dumps(rule.to_data())))
        assert restored.evaluate({"M": m, "N": n, "kind": kind}) == expected


def test_only_the_chosen_arm_is_evaluated():
    assert where(N == 0, 0, M // N).evaluate({"M": 1, "N": 0}) == 0


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: M.evaluate({"N": 1}), "reads the field 'M'"),
        (lambda: (M // 0).evaluate({"M": 1}), "1 // 0"),
        (lambda: (M * 9).evaluate({"M": "x"}), "on text"),
        (lambda: M > 0 and N > 0, "no truth in Python"),
        (lambda: from_data(["+", 1]), "a rule is"),
        (lambda: from_data(["eval", 1, 2]), "a rule is"),
        (lambda: from_data(json.loads('["+", 1, ' * 200 + "1" + "]" * 200)), "more than 100 deep"),
    ],
)
def test_a_bad_rule_is_an_error(action, message):
    with pytest.raises(ArgumentError, match=message):
        action()
