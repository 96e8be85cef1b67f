"""Compiled rules against the interpreter, on seeded random rules."""

import contextlib
import random
from collections import Counter
from unittest import mock

import attrs
import pytest

import rocke
from rocke._dispatch import _selector, _verdicts
from rocke._registry import registry
from rocke._specialize import FAIL, Function, Graph
from rocke.expr import Condition, Expr, evaluate, field, where
from rocke.plugin import Candidate, Fact, Heuristic, Input, Problem
from rocke.plugin._table import all_of
from rocke.testing import use_plugins

OPERATORS = ("+", "-", "*", "//", "%", "==", "!=", "<", "<=", "min", "max", "gcd", "where")
INTEGERS = (-3, -1, 0, 0, 1, 1, 2, 2, 3, 4, 8, 16, 100)
ODDITIES = (True, False, 0.0, -0.0, 1.0, 2.5, "a", "b", "", field("absent"))


def random_terms(draw, names, count, oddness=0.1):
    """Later ones are made of earlier ones, so they share subexpressions."""
    terms = [*map(field, names)]

    def operand():
        if draw.random() < 0.65:
            return draw.choice(terms)
        return draw.choice(ODDITIES if draw.random() < oddness else INTEGERS)

    for _ in range(count):
        if draw.random() < oddness / 3:
            terms.append(Expr("**", (operand(), draw.choice((-1, 0.5, 2)))))
        else:
            name = draw.choice(OPERATORS)
            terms.append(Expr(name, tuple(operand() for _ in range(2 + (name == "where")))))
    return terms[len(names) :]


def outcome(function, *arguments):
    """As text, which tells 1 from True and from 1.0."""
    try:
        return repr(function(*arguments))
    except rocke.RockeError as error:
        return f"error: {error}"


@pytest.mark.parametrize("seed", range(4))
def test_a_compiled_rule_gives_the_interpreters_value_or_raises_as_it_does(seed):
    draw, kinds = random.Random(seed), Counter()
    for _ in range(300):
        graph, term = Graph(), random_terms(draw, "wxyz", 12, oddness=0.2)[-1]
        bounds = {name: sorted(draw.choices(INTEGERS, k=2)) for name in "xy"}
        nodes = {name: graph.variable(int, *bounds[name]) for name in "xy"}
        nodes |= {"w": graph.variable(int), "z": graph.variable(float)}
        function = Function([nodes[name] for name in "wxyz"])
        function.add("return {}", graph.lowering(lambda x, nodes=nodes: nodes.get(x, FAIL))(term))
        compiled = function.compile("rule")
        for _ in range(8):
            values = draw.choice(INTEGERS), *(draw.randint(*bounds[x]) for x in "xy"), draw.random()
            expected = outcome(evaluate, term, dict(zip("wxyz", values, strict=True)))
            kinds[is_error := expected.startswith("error")] += 1
            if is_error:
                with pytest.raises((rocke.ArgumentError, ArithmeticError, ValueError)):
                    compiled(*values)
            else:
                assert repr(compiled(*values)) == expected, term.to_data()
    assert min(kinds[True], kinds[False]) > 400


@pytest.mark.parametrize("method", ["facts", "checked_facts", "check"])
def test_a_problem_says_the_same_once_it_is_compiled(method):
    draw, refusals = random.Random(0), Counter()
    for _ in range(60):
        steps = [Input("x", least=-1, most=16), Input("word", str, "a", words=("a", "b"))]
        steps += [Input("y", default=field("x") * 2, least=0), Input("z", default=1)]
        for name in "pxqy":  # two are replaced
            steps.append(Fact(name, random_terms(draw, [x.name for x in steps], 4)[-1]))
        steps.insert(6, Condition(random_terms(draw, "xp", 2)[-1] != 0, "x is {x}"))
        problem = Problem(steps)
        for _ in range(30):
            fields = {"x": draw.choice(INTEGERS), "y": draw.choice((*INTEGERS, None))}
            fields["word"] = draw.choice((None,) * 8 + ("b", "c"))
            expected = outcome(getattr(Problem(steps), method), fields)  # a new one interprets
            assert outcome(getattr(problem, method), fields) == expected
            refusals[expected.startswith("error")] += 1
    assert min(refusals.values()) > 100


def test_a_problem_checks_limits_and_conditions_and_then_stops_interpreting():
    problem = Problem([Input("n", least=1, most=9), Condition(field("n") != 5, "n is {n}")])
    for n in (1, 2, 3, 4):
        problem.check({"n": n})
    with mock.patch.object(Problem, "_interpret", side_effect=AssertionError):
        problem.check({"n": 9})
    for n, message in (10, "n is 10; it must be 1 to 9"), (5, "n is 5"), (None, "n is missing"):
        with pytest.raises(rocke.ArgumentError, match=message):
            problem.check({"n": n})


def test_text_in_names_and_values_stays_text():
    text = "'\"\n{0} + 1 / 0 #\\"
    problem = Problem([Input(text), Fact(f"{text}2", where(field(text) > 3, text, "{}"))])
    for n in range(8):
        assert problem.facts({text: n}) == {text: n, f"{text}2": text if n > 3 else "{}"}
    with mock.patch.object(Problem, "_interpret", side_effect=AssertionError):
        assert problem.facts({text: 9})[f"{text}2"] == text


def random_advice(draw):
    """Candidates and heuristics for the toy family, whose specs here have up to four fields."""

    def rule(*fields):
        terms = random_terms(draw, ["n", "n", "fast", *(f"spec.{x}" for x in fields)], 3, 0.01)
        may_fail = any(term.operator in ("//", "%") for term in terms)
        return rule(*fields) if may_fail and draw.random() < 0.9 else terms[-1]

    def small(*fields):
        return where(rule(*fields), draw.choice(INTEGERS), rule(*fields) % 4)

    candidates = [
        Candidate(
            name=name,
            family="fill",
            description="",
            spec={"a": small(), "b": small("a")},
            rank=small("b"),
            conditions=(Condition(rule("a") != 0, "no"),),
        )
        for name in ("x", "y", "z")
    ]
    heuristics = [
        Heuristic(
            name=f"h{number}",
            family="fill",
            candidate=draw.choice("xyz"),
            when=rule(draw.choice("ab" * 6 + "c")),
            spec={name: small(draw.choice("a" * 20 + "c")) for name in draw.sample("bcd", 2)},
            rank=draw.choice((None, small("a"))),
        )
        for number in range(5)
    ]
    return candidates, heuristics


def test_compiled_selection_chooses_what_the_interpreter_does(toy, hooks):
    def validate(fields, target):
        if fields["a"] == 3:
            raise rocke.SpecError("a is 3")
        return tuple(sorted({**fields, "b": min(fields["b"], 2)}.items()))  # it may change a field

    fill, draw, compiled = rocke.families()["fill"], random.Random(0), Counter()
    program = fill.program(32, rocke.get_target())
    family = attrs.evolve(
        fill,
        spec_fields=dict,
        validate=validate,
        program=lambda spec, _: attrs.evolve(
            program, conditions=(Condition(field("n") % 5 != dict(spec)["b"], "no"),)
        ),
    )
    for _ in range(60):
        candidates, heuristics = random_advice(draw)
        plugin = hooks(families=[family], candidates=candidates, heuristics=heuristics)
        with use_plugins({**toy.plugins, "toy-family": plugin}, installed=False):
            selector = _selector.Selector(registry(), family, rocke.get_target())
            for n in range(-4, 20):
                verdicts = selector.verdicts(request := toy.request(n, fast=n % 3 == 0))
                best, winner = verdicts[0], selector.winner(request)
                if winner:
                    assert repr(winner) == repr((best.rank, best.candidate, best.spec))
                if n > 2 and not (best.reason or any(each.is_faulty for each in verdicts)):
                    compiled[bool(winner)] += 1
    assert compiled[True] > max(200, 10 * compiled[False])


@contextlib.contextmanager
def counting_evaluations():
    with mock.patch.object(_verdicts, "evaluate", side_effect=evaluate) as counted:
        yield counted


def test_a_new_size_is_not_interpreted_until_its_reasons_are_read(toy):
    for n in range(8):
        rocke.dispatch(toy.request(n))
    with counting_evaluations() as counted:
        choice = rocke.dispatch(toy.request(4097))
        assert (choice.candidate, choice.spec, counted.call_count) == ("narrow", 32, 0)
    assert "wide: declined: n=4097 is odd" in choice.explanation


def test_a_large_table_is_looked_up_and_not_searched(toy, hooks):
    entries = [
        Heuristic(
            name=f"table#{n}",
            family="fill",
            candidate="narrow",
            when=all_of([field("n") == n, field("fast") == 0]),
            spec={"threads": 512 if n == 70 else 64},
            rank=-1,
            tuned_for={"n": n},
        )
        for n in range(0, 30000, 10)
    ]
    with use_plugins({**toy.plugins, "table": hooks(heuristics=entries)}, installed=False):
        with counting_evaluations() as counted:
            specs = [rocke.dispatch(toy.request(n)).spec for n in range(1, 81)]
        assert "table#70 is skipped: 512 threads" in rocke.dispatch(toy.request(70)).explanation
    assert specs == [64 if n % 10 == 0 and n != 70 else 32 for n in range(1, 81)]
    assert counted.call_count < 200
