"""A signature: the class that declares an operator, and whose instances are its requests."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs
import numpy as np

from rocke._errors import ArgumentError
from rocke.expr import Expr, Facts, evaluate
from rocke.family._declarations import Body, Declarations, Entry
from rocke.family._scalars import Field
from rocke.plugin import Array

if TYPE_CHECKING:
    from rocke.family._binding import Binding


class _SignatureType(type):
    @classmethod
    def __prepare__(cls, name: str, bases: tuple[type, ...], /, **options: Any) -> Body:
        entries: list[Entry] = []
        for parent in (base.declared for base in bases if hasattr(base, "declared")):
            taken = dict(entries)
            entries += (entry for entry in parent.entries if entry[0] not in taken)
        return Body(entries)

    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        body: dict[str, Any],
        *,
        positional: str = "",
        arguments: str = "",
        hidden: str = "",
    ) -> _SignatureType:
        made: Any = super().__new__(cls, name, bases, dict(body))
        if bases and isinstance(body, Body) and (body.has_declared or hidden):
            made.declared = Declarations(body.entries, arguments, hidden.split())
            _make_request(made, positional.split())
        return made  # type: ignore[no-any-return]

    def __instancecheck__(cls, instance: Any) -> bool:
        """A subclass that declares more is another operator, with requests of its own."""
        own = getattr(cls, "declared", None)
        return super().__instancecheck__(instance) and (own is None or own is instance.declared)

    if TYPE_CHECKING:  # tensors declare fields too

        def __getattr__(cls, name: str) -> Expr: ...


def _make_request(cls: Any, positional: list[str]) -> None:
    """Makes it a frozen attrs class of the fields that are not hidden."""
    fields: dict[str, Field[Any]] = cls.declared.fields
    own = {name: fields[name] for name in (*positional, *fields) if not fields[name].is_hidden}
    these = {
        name: attrs.field(
            default=each.unset, kw_only=name not in positional, metadata={"help": each.help}
        )
        for name, each in own.items()
    }
    these["arch"] = attrs.field(default=None, kw_only=True)
    these["_placement"] = attrs.field(
        default=(), kw_only=True, repr=False, metadata={"option": False}
    )
    cls.__annotations__ = {
        **{name: x.kind | None if x.unset is None else x.kind for name, x in own.items()},
        "arch": str | None,
    }
    cls._readers = {name: (each.unset, each.read) for name, each in own.items()}
    for name, each in fields.items():
        setattr(cls, name, each)

    def own_only(_: type, found: list[Any]) -> list[Any]:
        return [each for each in found if not each.inherited]

    attrs.frozen(cls, these=these, slots=False, field_transformer=own_only)


class Signature(metaclass=_SignatureType):
    """Subclass it to declare an operator. An instance of the subclass is a request.

    The class body is read in order. It may assign:

    - tensors (`In`, `Out`, `InOut`, `Scratch`), fields (`Size`, `Int`, `Constant`, `Float`, `Flag`,
      `Word`, `DType`, `Text`) and a call's other keywords (`Option`);
    - an expression or a constant, which becomes a fact of that name;
    - a `Condition`, or a tuple of the steps of a `Problem`.

    Names with a leading underscore are plain Python. A subclass of a signature starts with all of
    its declarations, and may replace its fields and tensors. With several bases it has those of
    each in turn, and where two have one name, the first's.

    Class keywords, each a text of names:
        positional: The fields that a request takes by position.
        arguments: The tensors that a call takes by position. By default all, as they are declared.
        hidden: Inherited fields and tensors that this operator's requests and calls do not take.
    """

    __attrs_attrs__: ClassVar[Any]
    declared: ClassVar[Declarations]
    _readers: ClassVar[Mapping[str, tuple[Any, Any]]]

    if TYPE_CHECKING:
        arch: str | None
        inputs: str
        _placement: tuple[tuple[str, Any], ...]
        """The hidden inputs of the problem that a call's arrays stated."""

        def __init__(self, *fields: Any, **named: Any) -> None: ...

    def __attrs_post_init__(self) -> None:
        values = vars(self)
        for name, (unset, read) in self._readers.items():
            if (value := values[name]) is not unset:
                values[name] = read(value)
        self.normalise(values)
        self.declared.own_checks.check(values)

    @classmethod
    def stating(cls, fields: Mapping[str, Any], arch: str) -> Self:
        """The request with these inputs of the problem. `facts` checks its conditions."""
        request, fields = object.__new__(cls), dict(fields)
        values = vars(request)
        for name, (unset, read) in cls._readers.items():
            value = fields.pop(name, unset)
            if value is attrs.NOTHING:
                raise ArgumentError(f"{name} is missing, and no array gives it")
            values[name] = value if value is unset else read(value)
        cls.normalise(values)
        values.update(arch=arch, _placement=tuple(fields.items()))
        return request

    @property
    def stated(self) -> dict[str, Any]:
        """The inputs of the problem that it gives. None stands for a default."""
        fields = vars(self).copy()
        fields.update(fields.pop("_placement"))
        del fields["arch"]
        return fields

    def replace(self, **changes: Any) -> Self:
        """A request with those fields changed, and nothing of where a call's arrays lay."""
        return type(self)(**{name: vars(self)[name] for name in (*self._readers, "arch")} | changes)

    def facts(self) -> Facts:
        """What selection rules may read, with every default filled in."""
        return _facts(self)

    def sample(self, random: np.random.Generator) -> dict[str, Array]:
        """Random arrays for the tensors that a call must pass, by the names that it gives them."""
        facts, tensors = self.facts(), self.declared.keywords.items()
        given = ((name, each) for name, each in tensors if evaluate(each.is_given, facts))
        return {
            name: each.sample(facts, random)
            for name, each in given
            if each.is_optional or each.is_partial or not each.is_output
        }

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> None:
        """A hook: rewrites fields that depend on others, so that equal problems are equal."""

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """A hook: binds what axes cannot describe. What it leaves is bound by its declaration."""


@functools.lru_cache(maxsize=1024)
def _facts(request: Signature) -> Facts:
    return types.MappingProxyType(request.declared.problem.checked_facts(request.stated))
