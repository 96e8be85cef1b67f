"""The scalars of a signature: the fields of its requests, and the options of its calls."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

import attrs
import numpy as np

from rocke._dtypes import FLOAT4_PAIRS, dtype_name
from rocke._errors import ArgumentError, choices
from rocke.expr import Condition, Expr, Term, maximum
from rocke.plugin import Fact, Input

T = TypeVar("T")
Step = Input | Fact | Condition

_LEAST_FP32, _BEYOND_FP32 = 2.0**-126, 2.0**127


def read_integer(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    """Checks that `value` is an integer in that range. A symbolic one stays symbolic."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ArgumentError(f"{name} is {value!r:.40}; pass an integer")
        value = int(value) if isinstance(value, int | np.integer) else value
    if not least <= value <= most:
        allowed = f"{least} to {most}"
        if most >= 2**61:  # Such a limit is of no interest until it is passed.
            allowed = f"at least {least}" if value < least else f"under 2**{most.bit_length()}"
        raise ArgumentError(f"{name} is {value}; it must be {allowed}")
    return value  # type: ignore[no-any-return]


def read_float(name: str, value: Any) -> float:
    """Checks that `value` is a number that a kernel can hold as a normal fp32, or 0."""
    if isinstance(value, numbers.Real) and (
        value == 0 or _LEAST_FP32 <= abs(float(value)) < _BEYOND_FP32
    ):
        return float(value)
    raise ArgumentError(f"{name} is {value!r:.40}; pass a finite number in fp32's range")


def read_dtype(what: str, value: object, known: Sequence[str]) -> str:
    """rocKE's name for a type, or for any spelling of one, which must be among `known`."""
    if type(value) is str and value in known:
        return value
    name = getattr(value, "__name__", str(value)).strip().lower().removeprefix("torch.")
    near = name
    with contextlib.suppress(ArgumentError):
        name, near = dtype_name(value), ""  # A real type is no misspelling of another.
    if name == "float4_e2m1fn" and FLOAT4_PAIRS in known:  # A view of it would be taken for pairs.
        raise ArgumentError(
            f"{what} {name!r} has one number in a byte; pack each two neighbours along K into a "
            "byte, the first in its low half, and view those as rocke.plugin.numpy_dtype('fp4')"
        )
    if name not in known:
        raise ArgumentError(f"{what} {name!r} is not supported; {choices(near, known)}")
    return name


class Field(Expr, Generic[T]):
    """A named scalar of a problem. On a signature it is an expression, and on a request a value.

    Args:
        default: Without one, the field is required. If it is an expression of earlier fields, or
            empty text, then a request that leaves the field out holds None.
        help: What the commands say of it.
        option: Whether a call takes it as a keyword. By default numbers, flags and words are
            options, while the arrays give sizes and types.
        hidden: It is no field of a request. A call's arguments give it, or a caller in C.
        convert: Is applied to what a user gives, before that is checked.
    """

    kind: ClassVar[type]
    is_option = True
    __setattr__ = object.__setattr__

    def __init__(
        self,
        default: Term | None = None,
        *,
        help: str = "",
        option: bool | None = None,
        hidden: bool = False,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__("field", ("",))
        self.name, self.default, self.help, self.is_hidden = "", default, help, hidden
        self.is_option = self.is_option and not hidden if option is None else option
        self._convert = convert

    def named(self, name: str) -> Self:
        """Gives it its name, as an assignment in a signature's body does."""
        self.name = name
        object.__setattr__(self, "operands", (name,))
        return self

    @overload
    def __get__(self, request: None, owner: type) -> Self: ...
    @overload
    def __get__(self, request: object, owner: type) -> T: ...
    def __get__(self, request: Any, owner: type) -> Any:
        """A request holds its own fields' values, so only a hidden field is read here."""
        return self if request is None else request.facts()[self.name]

    @property
    def unset(self) -> Any:
        """What a request holds where the field is left out."""
        if self.default is None:
            return attrs.NOTHING
        return None if isinstance(self.default, Expr) or self.default == "" else self.default

    def read(self, value: Any) -> T:
        """What a request holds for a user's value. Raises an `ArgumentError` for a wrong one."""
        return self._checked(self._convert(value) if self._convert else value)

    def _checked(self, value: Any) -> T:
        raise NotImplementedError

    def steps(self) -> Iterator[Step]:
        """Its part of the `Problem`."""
        yield Input(self.name, self.kind, self.default)


class Int(Field[int]):
    """An integer, which kernels get at run time."""

    kind = int

    def __init__(
        self,
        default: Term | None = None,
        *,
        at_least: int = -(2**63),
        at_most: int = 2**63 - 1,
        **options: Any,
    ) -> None:
        super().__init__(default, **options)
        self.least, self.most = at_least, at_most

    def _checked(self, value: Any) -> int:
        return read_integer(self.name, value, self.least, self.most)

    def steps(self) -> Iterator[Step]:
        yield Input(self.name, int, self.default, self.least, self.most)


class Size(Int):
    """An integer that a call's arrays give. By default 32 bits hold the sum of two."""

    is_option = False

    def __init__(self, default: Term | None = None, **options: Any) -> None:
        super().__init__(default, **{"at_least": 0, "at_most": 2**30 - 1, **options})


class Constant(Int):
    """An integer for whose value kernels are compiled, such as a head's size. It may be an axis.

    Args:
        values: All that it may be. By default that is any in its limits.
    """

    def __init__(
        self, default: Term | None = None, *, values: Sequence[int] = (), **options: Any
    ) -> None:
        super().__init__(default, **{"at_least": 1, "at_most": 2**30 - 1, **options})
        self.values = tuple(values)

    def steps(self) -> Iterator[Step]:
        yield from super().steps()
        if self.values:
            is_known = functools.reduce(operator.or_, (self == value for value in self.values))
            known = ", ".join(map(str, self.values))
            yield Condition(is_known, f"{self.name} is {{{self.name}}}; choose from {known}")


class Float(Field[float]):
    """A finite number, which kernels get at run time as an fp32."""

    kind = float

    def __init__(
        self,
        default: Term | None = None,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(default, **options)
        self.least, self.most = at_least, at_most

    def _checked(self, value: Any) -> float:
        return read_float(self.name, value)

    def steps(self) -> Iterator[Step]:
        yield from super().steps()
        size, wrong = maximum(self, 0 - self), f"{self.name} is {{{self.name}}}"
        is_fp32 = (self == 0) | ((size >= _LEAST_FP32) & (size < _BEYOND_FP32))
        yield Condition(is_fp32, f"{wrong}; keep it in fp32's range")
        both = self.least is not None and self.most is not None and f"{self.least} to {self.most}"
        if (least := self.least) is not None:
            yield Condition(self >= least, f"{wrong}; it must be {both or f'at least {least}'}")
        if (most := self.most) is not None:
            yield Condition(self <= most, f"{wrong}; it must be {both or f'at most {most}'}")


class Flag(Field[bool]):
    """True or False. Kernels are compiled for one of the two."""

    kind = bool

    def _checked(self, value: Any) -> bool:
        if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
            raise ArgumentError(f"{self.name} is {value!r:.40}; pass True or False")
        return bool(value)

    def steps(self) -> Iterator[Step]:
        yield Input(self.name, int, self.default, 0, 1)


class Text(Field[Any]):
    """Any text, such as a formula. Kernels are compiled for it.

    A user may also give a function, for the signature's `normalise` to turn into text.
    """

    kind = str

    def _checked(self, value: Any) -> Any:
        if not (isinstance(value, str | None) or callable(value)):
            raise ArgumentError(f"{self.name} is {value!r:.60}; pass text")
        return value


class Word(Field[Any]):
    """One of some words, in any case, and by default the first. Kernels are compiled for it."""

    kind = str

    def __init__(self, words: Sequence[str], default: Term | None = None, **options: Any) -> None:
        super().__init__(words[0] if default is None else default, **options)
        self.words = tuple(words)
        self._spellings = {word.lower(): word or None for word in words}

    def _checked(self, value: Any) -> str | None:
        if (spelling := str(value).strip().lower()) in self._spellings:
            return self._spellings[spelling]
        remedy = choices(value, filter(None, self.words))
        raise ArgumentError(f"{self.name} {value!r:.40} is not supported; {remedy}")

    def steps(self) -> Iterator[Step]:
        yield Input(self.name, str, self.default, words=self.words)


class DType(Word):
    """One of some element types, in any spelling that `dtype_name` takes."""

    is_option = False

    def __init__(self, words: Sequence[str], default: Term | None = None, **options: Any) -> None:
        default = dtype_name(default) if isinstance(default, str) else default
        super().__init__([dtype_name(word) for word in words], default, **options)

    def _checked(self, value: Any) -> str:
        return read_dtype(self.name, value, self.words)


class Option(NamedTuple):
    """A keyword of a call that is no field of the problem. The signature's `arrange` reads it."""

    kind: type
