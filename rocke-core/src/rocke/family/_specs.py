"""A family's kernels as dispatch sees them: the fields of its specs, and what each spec runs."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from rocke._errors import IRError, PluginError, SpecError, choices
from rocke._registry import registry
from rocke._trace._axes import UnknownBlock
from rocke._trace._graph import Graph
from rocke._trace._nodes import Storage
from rocke.expr import Condition, Term, field
from rocke.family._config import Config
from rocke.family._placement import Rule, tensor_rules, whole_rules
from rocke.family._scalars import Constant, Field, Flag, Word
from rocke.family._signature import Signature
from rocke.family._tracing import (
    definition_of,
    place_of,
    require_known_names,
    sizes_of,
    storages,
    trace,
)
from rocke.lang._tracer import at_location
from rocke.plugin import Program
from rocke.target import Target

WAVES = "waves"
"""The field for the waves that do the math. 0 leaves them to be inferred."""

CONFIG = "config"
"""The parameter by which a kernel takes all its choices together."""

_Fields = Mapping[str, Any]
_Function = Callable[..., Any]


class _Spec:
    """The base of each family's class of specs."""


class Specs(Mapping[str, Term]):
    """The specs of some functions that run in turn.

    As a mapping, it has the rules that infer their fields. Those take a trace to find, so that is
    put off until they are first read.
    """

    def __init__(
        self,
        name: str,
        signature: type[Signature],
        config: type[Config],
        functions: Sequence[_Function],
    ) -> None:
        self._name, self._declared, self._config = name, signature.declared, config
        declared, self._functions = signature.declared, functions
        self._exact = {name: x for name, x in declared.fields.items() if _is_compiled_for(x)}
        self._choices = config.choices()
        groups = (axis for x in declared.tensors.values() for axis, _ in x.groups.values())
        known = [*declared.keywords, *declared.stored, *declared.fields, *declared.axes, *groups]
        self._takes_config = CONFIG not in (*known, *self._choices)
        for function in functions:
            require_known_names(function, list(dict.fromkeys([*known, *self._choices, CONFIG])))
        for clash in self._choices.keys() & {*declared.fields, *declared.facts, *declared.tensors}:
            raise PluginError(
                f"{place_of(functions[0])} has {clash!r} both as a constant and in its signature; "
                "rename the constant"
            )
        self.program = functools.lru_cache(maxsize=256)(self._program)

    def __getitem__(self, name: str) -> Term:
        return self._rules[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    @functools.cached_property
    def _plain_rules(self) -> dict[str, Rule]:
        rules: dict[str, Rule] = {x: (field(x), _values_of(y)) for x, y in self._exact.items()}
        tensors = self._declared.stored.values()
        return rules | dict(rule for tensor in tensors for rule in tensor_rules(tensor))

    @functools.cached_property
    def _rules(self) -> dict[str, Rule]:
        """With those for each axis that a function takes whole, in any variant."""
        rules = dict(self._plain_rules)
        for variant in self.variants():
            for function in self._functions:
                self._outline(function, variant, rules)
        return rules

    def variants(self) -> Iterator[_Fields]:
        """Changes to the default fields, in which each word, flag and optional tensor comes."""
        optional = self._declared.inputs.tensors
        every = {"inputs": ",".join(optional)} if optional else {}
        yield from ({}, every) if optional else [{}]
        for name, each in self._exact.items():
            if type(each) in (Word, Flag) and not each.is_hidden:
                yield from ({**every, name: x} for x in self._plain_rules[name][1][1:])
        for name, choice in self._choices.items():
            yield from ({**every, name: x} for x in choice.values[1:] if type(x) is not int)

    def outline(self, fields: _Fields) -> Graph:
        """The last function's graph for no shape in particular, with any of a spec's fields."""
        rules = dict(self._plain_rules)
        given = {name: x for name, x in fields.items() if name in self._defaults(rules)}
        return self._outline(self._functions[-1], given, rules)

    def _outline(self, function: _Function, given: _Fields, rules: dict[str, Rule]) -> Graph:
        """Adds to `rules`. What fails here fails again for a real spec, and is reported then.

        It is traced for no target, unless it needs one, and with the first legal constants.
        """
        space, targets = self._config.space(), _targets()
        constants, target = next(space), None
        while True:
            fields = self._defaults(rules) | constants | dict(given)
            tensors = storages(self._declared, fields)
            graph = Graph(target, sizes_of(self._declared, fields, tensors))
            try:
                return self._traced(function, graph, fields, tensors)
            except UnknownBlock as unknown:
                rules.update(whole_rules(unknown.axis))
            except SpecError:
                if not (constants := next(space, {})):
                    return graph
            except IRError:
                if not (target := next(targets, None)):
                    return graph
            except Exception:  # The author's own, perhaps in a variant that no call asks for.
                return graph

    def _traced(
        self, function: _Function, graph: Graph, fields: _Fields, tensors: Mapping[str, Storage]
    ) -> Graph:
        meanings = {name: self._config.meaning(fields[name]) for name in self._choices}
        if self._takes_config:
            meanings[CONFIG] = self._config(**{name: fields[name] for name in self._choices})
        trace(function, graph, self._declared, {**fields, **meanings}, tensors)
        return graph

    def _defaults(self, rules: Mapping[str, Rule]) -> dict[str, Any]:
        chosen = {name: each.values[0] for name, each in self._choices.items()}
        for name in chosen.keys() & rules.keys():
            raise PluginError(f"{self._name}'s specs have their own {name!r}; use another name")
        inferred = {name: legal[0] if legal else "" for name, (_, legal) in rules.items()}
        return chosen | {WAVES: chosen.get(WAVES, 0)} | inferred

    @functools.cached_property
    def _class(self) -> Any:
        body = {"__reduce__": lambda spec: (_unpickled, (self._name, attrs.asdict(spec)))}
        # 1, 1.0 and True are equal, but make different kernels.
        fields: dict[str, Any] = {
            name: attrs.field(eq=repr, alias=name) for name in self._defaults(self._rules)
        }
        name = self._config.__name__
        return attrs.make_class(name, fields, (_Spec,), body, frozen=True, kw_only=True)

    def fields_of(self, spec: Any) -> dict[str, Any]:
        if isinstance(spec, _Spec):
            return dict(vars(spec))
        if not isinstance(spec, Mapping | self._config):
            raise SpecError(f"a spec of {self._name} is a mapping of its fields, not {spec!r:.60}")
        return dict(spec if isinstance(spec, Mapping) else vars(spec))

    def validate(self, fields: Mapping[str, Any], target: Target | None) -> Any:
        legal = {name: values for name, (_, values) in self._rules.items() if values}
        legal |= {name: each.values for name, each in self._choices.items() if not each.is_open}
        whole = self._defaults(self._rules)
        for name, value in fields.items():
            if name not in whole:
                raise SpecError(f"the spec has no field {name!r}; {choices(name, whole)}")
            if not isinstance(value, int | float | str | None):
                raise SpecError(f"{name} is {value!r:.40}; a constant is a number, a flag or text")
            if name in legal and value not in legal[name]:
                known = legal[name][:32]
                raise SpecError(f"{name} {value!r} is not legal; {choices(value, known)}")
            whole[name] = type(whole[name])(value) if name in legal else value
        if type(whole[WAVES]) is not int:
            raise SpecError(f"waves is {whole[WAVES]!r}; it must be a power of two")
        spec = self._class(**whole)
        if target:
            self.program(spec, target)
        return spec

    def _program(self, spec: Any, target: Target) -> Program:
        from rocke._expand import Plan  # An installed family that is not used need not load these.
        from rocke.family._program import Stage, program_of

        declared, fields = self._declared, self.fields_of(spec)
        tensors = storages(declared, fields)
        sizes, stages = sizes_of(declared, fields, tensors), []
        for function in self._functions:
            graph = self._traced(function, Graph(target, sizes), fields, tensors)
            if graph.effects or len(self._functions) == 1:
                with at_location(location := definition_of(function)):
                    stages.append(Stage(function.__name__, location, Plan(graph, fields[WAVES])))
        # What no line of a function asked for would be laid at the caller's, and so vary with it.
        with at_location(definition_of(self._functions[-1])):
            program = program_of(self._kernel_name(fields), stages, declared, fields, tensors)
        exact = (
            Condition(field(x) == fields[x], f"{x} is {{{x}}}, not the spec's") for x in self._exact
        )
        own = self._config(**{name: fields[name] for name in self._choices}).conditions()
        return attrs.evolve(program, conditions=(*exact, *own, *program.conditions))

    def _kernel_name(self, fields: Mapping[str, Any]) -> str:
        """Its words and choices are for people to read, and the digest tells all specs apart."""
        words = (fields[name] for name, x in self._exact.items() if isinstance(x, Word))
        chosen = (f"{name}{fields[name]}" for name in self._choices)
        readable = re.sub(
            r"\W+|^(?=\d)", "_", "_".join([self._name, *words, *chosen]), flags=re.ASCII
        )
        return f"{readable[:160]}_{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}"


def _is_compiled_for(each: Field[Any]) -> bool:
    return each.kind in (str, bool) or isinstance(each, Constant)


def _values_of(each: Field[Any]) -> Sequence[Any]:
    """Those that a spec may have for it. Of a text, any is legal."""
    if isinstance(each, Constant):
        return each.values or range(each.least, each.most + 1)
    return each.words if isinstance(each, Word) else (False, True) * isinstance(each, Flag)


def _targets() -> Iterator[Target]:
    yield from (registry().target(each.name) for each in registry().all("targets"))


def _unpickled(family: str, fields: Mapping[str, Any]) -> Any:
    """A spec's class is in no module, so a process that compiles finds it by its family."""
    return registry().get("families", family, "family").validate(fields, None)
