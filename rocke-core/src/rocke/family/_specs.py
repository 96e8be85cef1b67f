"""A family's one kernel as dispatch sees it: the fields of its specs, and what each spec runs."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from rocke._errors import PluginError, RockeError, SpecError, choices
from rocke._expand import Plan
from rocke._registry import registry
from rocke._trace._axes import UnknownBlock
from rocke._trace._graph import Graph
from rocke.expr import Condition, Term, field
from rocke.family._config import Config
from rocke.family._placement import Rule, tensor_rules, whole_rules
from rocke.family._program import program_of
from rocke.family._scalars import Flag, Word
from rocke.family._signature import Signature
from rocke.family._tracing import require_known_names, sizes_of, storages, trace
from rocke.plugin import Program
from rocke.target import Target

WAVES = "waves"
"""The field for the waves that do the math. 0 leaves them to be inferred."""


class Specs(Mapping[str, Term]):
    """The specs of one function. As a mapping, it has the rules that infer their fields.

    Those take a trace to find, so that is put off until they are first read.
    """

    def __init__(
        self,
        name: str,
        signature: type[Signature],
        config: type[Config],
        function: Callable[..., Any],
    ) -> None:
        self._name, self._declared, self._config = name, signature.declared, config
        declared, self._function = signature.declared, function
        self._exact = {name: x for name, x in declared.fields.items() if x.kind in (str, bool)}
        self._choices = config.choices()
        groups = (axis for x in declared.tensors.values() for axis, _ in x.groups.values())
        known = [*declared.tensors, *declared.fields, *declared.axes, *groups, *self._choices]
        require_known_names(function, list(dict.fromkeys(known)))
        for clash in self._choices.keys() & {*declared.fields, *declared.facts, *declared.tensors}:
            raise PluginError(f"{name}'s config and its signature both have {clash!r}")
        self.program = functools.lru_cache(maxsize=256)(self._program)

    def __getitem__(self, name: str) -> Term:
        return self._rules[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    @functools.cached_property
    def _plain_rules(self) -> dict[str, Rule]:
        rules: dict[str, Rule] = {}
        for name, each in self._exact.items():
            words = each.words if isinstance(each, Word) else (False, True) * isinstance(each, Flag)
            rules[name] = field(name), words
        tensors = self._declared.tensors.values()
        return rules | dict(rule for tensor in tensors for rule in tensor_rules(tensor))

    @functools.cached_property
    def _rules(self) -> dict[str, Rule]:
        return self._plain_rules | self._survey[0]

    @property
    def outline(self) -> list[Graph]:
        """The function's graphs for no target, with its default constants and each variant."""
        return self._survey[1]

    @functools.cached_property
    def _survey(self) -> tuple[dict[str, Rule], list[Graph]]:
        """Finds the axes that it takes whole. What fails here fails again for a real spec."""
        rules, graphs, optional = dict[str, Rule](), list[Graph](), self._declared.inputs.tensors
        variants: list[dict[str, Any]] = [
            {},
            *([{"inputs": ",".join(optional)}] if optional else []),
        ]
        for name, each in self._exact.items():
            is_tried = type(each) in (Word, Flag) and not each.is_hidden
            variants += [
                {**variants[bool(optional)], name: x}
                for x in self._plain_rules[name][1][1:]
                if is_tried
            ]
        variants += [
            {name: x}
            for name, each in self._choices.items()
            for x in each.values[1:]
            if not isinstance(x, int) or isinstance(x, bool)
        ]
        while variants:
            fields = self._defaults(self._plain_rules | rules) | variants[-1]
            tensors = storages(self._declared, fields)
            graphs.append(graph := Graph(None, sizes_of(self._declared, fields, tensors)))
            try:
                trace(self._function, graph, self._declared, fields, tensors)
            except UnknownBlock as unknown:
                rules.update(whole_rules(unknown.axis))
                graphs.pop()
                continue
            except RockeError:
                pass
            variants.pop()
        return rules, graphs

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
        return attrs.make_class(
            self._config.__name__, fields, class_body=body, frozen=True, kw_only=True
        )

    def fields_of(self, spec: Any) -> dict[str, Any]:
        if isinstance(spec, self._class):
            return attrs.asdict(spec)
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
        declared, fields = self._declared, attrs.asdict(spec)
        tensors = storages(declared, fields)
        graph = Graph(target, sizes_of(declared, fields, tensors))
        trace(self._function, graph, declared, fields, tensors)
        plan = Plan(graph, fields[WAVES])
        program = program_of(self._kernel_name(fields), plan, declared, fields, tensors)
        exact = (
            Condition(field(x) == fields[x], f"{x} is {{{x}}}, not the spec's") for x in self._exact
        )
        return attrs.evolve(program, conditions=(*exact, *program.conditions), notes=plan.notes)

    def _kernel_name(self, fields: Mapping[str, Any]) -> str:
        """Its words and choices are for people to read, and the digest tells all specs apart."""
        words = (fields[name] for name, x in self._exact.items() if isinstance(x, Word))
        chosen = (f"{name}{fields[name]}" for name in self._choices)
        readable = re.sub(
            r"\W+|^(?=\d)", "_", "_".join([self._name, *words, *chosen]), flags=re.ASCII
        )
        return f"{readable[:160]}_{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}"


def _unpickled(family: str, fields: Mapping[str, Any]) -> Any:
    """A spec's class is in no module, so a process that compiles finds it by its family."""
    return registry().get("families", family, "family").validate(fields, None)
