"""What the body of a signature declares, gathered into fields, options, tensors and a problem."""

from __future__ import annotations

import copy
import functools
import keyword
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rocke._errors import ArgumentError, PluginError, choices
from rocke.expr import Condition, Expr, Term, field
from rocke.family._scalars import Field, Option, Step, Text
from rocke.family._tensors import ALIGNMENT, Declaration, In, Scratch
from rocke.plugin import Extent, Fact, Input, Problem

Entry = tuple[str, Declaration | In | Option]
"""A declaration, and the name to which it or its group was assigned."""

RESERVED = (
    *("arch", "spec", "stream", "workspace", "inputs", "self"),
    *("declared", "facts", "stated", "stating", "replace", "sample", "normalise", "arrange"),
)


class _FactOnClass(Expr):
    """A fact as a signature's attribute. A request does not have it, as it is no field."""

    def __get__(self, request: object, owner: type) -> Expr:
        if request is not None:
            name = self.operands[0]
            raise AttributeError(f"{owner.__name__} has no field {name!r}; read it in facts()")
        return self


class Body(dict[str, Any]):
    """The namespace of a signature's class statement, which notes declarations in their order."""

    def __init__(self, inherited: Sequence[Entry]) -> None:
        super().__init__()
        self.entries, self.has_declared = list(inherited), False
        self._replaceable = {name for name, item in inherited if isinstance(item, Field | In)}

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            pass
        elif isinstance(value, In):
            self.update_in_order(value.named(name, dict(self.entries)))
            self._add(name, value)
        elif isinstance(value, Field) and value.name in ("", name):
            self._add(name, value.named(name))
        elif isinstance(value, Option | Condition):
            self._add(name, value)
        elif isinstance(value, Term):
            self._add(name, Fact(name, value))
            value = _FactOnClass("field", (name,))
        elif isinstance(value, tuple | list) and all(isinstance(x, Field | Step) for x in value):
            for step in value:
                self._add(step.name if isinstance(step, Field) else name, step)
        super().__setitem__(name, value)

    def update_in_order(self, items: Iterable[tuple[str, Any]]) -> None:
        for name, value in items:
            self[name] = value

    def _add(self, name: str, item: Declaration | In | Option) -> None:
        """An inherited field or tensor is replaced in its place, so that later steps see it."""
        if name in RESERVED or keyword.iskeyword(name):
            raise PluginError(f"a signature cannot declare {name!r}; use another name")
        self.has_declared = True
        if name in self._replaceable:
            self._replaceable.remove(name)
            self.entries[[taken for taken, _ in self.entries].index(name)] = name, item
        elif isinstance(dict(self.entries).get(name), Field | In) and isinstance(item, Field | In):
            raise PluginError(
                f"{name!r} is declared twice; a tensor declares its axes and its type, so give it "
                "a name of its own, and declare a field before the first tensor that needs it"
            )
        else:
            self.entries.append((name, item))


class Inputs(Text):
    """The field `inputs`: the optional tensors that a problem has, as in `"bias,mask:fp16"`."""

    is_option = False

    def __init__(self, tensors: Iterable[In]) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        super().__init__("", help="The optional tensors that it has, as in NAME,NAME:TYPE")
        self.named("inputs")
        self.parse = functools.lru_cache(maxsize=1024)(self._parse)
        """From such a list to the kind of each tensor in it, in the order of their names."""

    @property
    def unset(self) -> str:
        return ""

    def _parse(self, text: str) -> Mapping[str, str]:
        kinds: dict[str, str] = {}
        spellings = {name.lower(): tensor for name, tensor in self.tensors.items()}
        for item in filter(str.strip, text.lower().split(",")):
            name, _, word = map(str.strip, item.partition(":"))
            if not (tensor := spellings.get(name)):
                raise ArgumentError(
                    f"there is no input {name!r:.40}; {choices(name, self.tensors)}"
                )
            word = next((kind for kind in tensor.kinds if kind.lower() == word), word)
            kind = tensor.read_kind(word) if word else tensor.kinds[0]
            if kinds.setdefault(tensor.name, kind) != kind:
                raise ArgumentError(f"inputs has two kinds of {name}; keep one")
        return dict(sorted(kinds.items()))

    def _checked(self, value: Any) -> str:
        """The list in its one spelling, which is also the C runtime's."""
        if not isinstance(value, str | None):
            raise ArgumentError(f"inputs is {value!r:.60}; pass text, as in NAME:TYPE,NAME:TYPE")
        return ",".join(map(":".join, self.parse(value or "").items()))

    def steps(self) -> Iterator[Step]:
        items = {name: tuple(tensor.kinds) for name, tensor in self.tensors.items()}
        yield Input("inputs", str, "", items=items)


class Declarations:
    """All that one signature declares.

    Attributes:
        fields: Its scalars by name, the hidden ones too.
        facts: The names of the values that follow from those.
        options: The keywords of a call that are not tensors.
        tensors: By the names that kernels and C give them.
        stored: Those, and the scratch tensors, which only kernels see.
        axes: Those of all the tensors.
        arguments: The tensors that a call may pass by position, in order.
        inputs: The field that lists the optional tensors.
    """

    def __init__(self, entries: Sequence[Entry], arguments: str, hidden: Collection[str]) -> None:
        self.entries = [
            (name, _hidden(item) if name in hidden else item)
            for name, item in entries
            if not (name in hidden and isinstance(item, Option))
        ]
        self.stored = {name: item for name, item in self.entries if isinstance(item, In)}
        self.tensors = {name: x for name, x in self.stored.items() if not isinstance(x, Scratch)}
        self.axes = list(dict.fromkeys(axis for x in self.stored.values() for axis in x.axes))
        self.inputs = Inputs(each for each in self.tensors.values() if each.is_optional)
        self._items = list(self._expanded())
        self.fields = {item.name: item for item in self._items if isinstance(item, Field)}
        self.facts = {item.name for item in self._items if isinstance(item, Fact)}
        for tensor in self.tensors.values():
            for step in tensor.steps():
                if isinstance(step, Input) and self.fields.get(step.name, step) is not step:
                    raise PluginError(
                        f"the tensor {tensor.name} has its own {step.name!r}; use another name"
                    )
        self.options: dict[str, Field[Any] | Option] = {
            **{name: each for name, each in self.fields.items() if each.is_option},
            **{name: item for name, item in self.entries if isinstance(item, Option)},
        }
        self.keywords = {each.keyword: each for each in self.tensors.values() if not each.is_hidden}
        self.arguments = [self.keywords[name] for name in arguments.split() or self.keywords]
        self.steps_to = functools.cache(lambda name: _needed(self.problem.steps, name))
        """From the name of an input or a fact, just the steps that give it."""

    def _expanded(self) -> Iterator[Declaration]:
        if self.inputs.tensors:
            yield self.inputs
        for _, item in self.entries:
            if isinstance(item, In):
                yield from item.steps()
            elif not isinstance(item, Option):
                yield item

    @functools.cached_property
    def problem(self) -> Problem:
        """Inputs with constant defaults come first, so that any step may read them."""
        groups = (item.steps() if isinstance(item, Field) else [item] for item in self._items)
        steps = [step for group in groups for step in group]
        alignments = {name: tensor.alignment for name, tensor in self.tensors.items()}
        if "alignment" not in self.fields and any(x.is_vectorised for x in self.tensors.values()):
            steps.append(Input("alignment", default=ALIGNMENT, least=1))
        steps.sort(key=lambda step: not isinstance(step, Input) or isinstance(step.default, Expr))
        return Problem(steps, alignments)

    @functools.cached_property
    def extents(self) -> dict[str, Extent]:
        return {
            name: Extent(
                itemsize=x.itemsize, axes=x.extent(), is_written=x.is_written, in_place=x.in_place
            )
            for name, x in self.tensors.items()
        }

    @functools.cached_property
    def launch_arguments(self) -> dict[str, Term]:
        """For a `Launch` of a kernel whose `Parameters` are named after facts and tensors."""
        steps = (step for step in self.problem.steps if not isinstance(step, Condition))
        return {step.name: field(step.name) for step in steps} | {x: x for x in self.tensors}

    @functools.cached_property
    def own_checks(self) -> Problem:
        """The conditions that read only a request's own fields, and the steps that they need."""
        own = {name for name, each in self.fields.items() if not each.is_hidden}
        known: set[str] = set()
        steps: list[Step] = []
        for step in self.problem.steps:
            name = "" if isinstance(step, Condition) else step.name
            if (name in own or not isinstance(step, Input)) and known.issuperset(_read_by(step)):
                steps.append(step)
                known.add(name)
            else:
                known.discard(name)
        return _needed(steps, "")


def _needed(steps: Sequence[Step], name: str) -> Problem:
    """Those that lead to that name, or with none to the conditions."""
    kept, needed = [], {name}
    for step in reversed(steps):
        if ("" if isinstance(step, Condition) else step.name) in needed:
            kept.append(step)
            needed.update(_read_by(step))
    return Problem(kept[::-1])


def _hidden(item: Any) -> Any:
    hidden = copy.copy(item)  # Of an expression, that copies only the operator and the operands.
    vars(hidden).update(vars(item), is_hidden=True, is_option=False)
    return hidden


def _read_by(step: Step) -> Iterator[str]:
    """The inputs and facts that it reads. `inputs.bias` counts as `inputs`."""
    seen: set[int] = set()
    if isinstance(step, Condition):
        yield from re.findall(r"{(\w+)", step.reason)
        left: list[Term | None] = [step.holds]
    else:
        left = [step.default if isinstance(step, Input) else step.value]
    while left:
        if isinstance(each := left.pop(), Expr) and id(each) not in seen:
            seen.add(id(each))
            if each.operator == "field":
                yield str(each.operands[0]).partition(".")[0]
            else:
                left += each.operands
