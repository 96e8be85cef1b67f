"""Lets a function of values take tiles as well. Each kind of tile says how it is applied."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast, overload

from rocke.lang._value import Value

_Tile = TypeVar("_Tile", bound="Liftable")


class Liftable:
    """A tile, to which any `elementwise` function applies."""

    __slots__ = ()

    @classmethod
    def lift(cls, function: Callable[..., Any], operands: Sequence[Any], alike: slice) -> Any:
        """`function(*operands)` for each element. The operands in `alike` need one type."""
        raise NotImplementedError

    def encoded(self, name: str, to_bytes: Callable[[Any], Any]) -> Any:
        """`encode(self, name)`. A kind of tile that has a type for `name` gives one of that."""
        return to_bytes(self)

    def as_stored(self) -> Any:
        """What `decode` works on: the bytes, if this kind of tile has a type that hides them."""
        return self


NUMBERS_AS: ContextVar[type[Liftable] | None] = ContextVar("rocke_numbers_as", default=None)
"""The kind of tile that a function of Python numbers alone gives, if any."""


class Elementwise(Protocol):
    """A function of scalars or vectors, which gives a tile if any operand is one."""

    @overload
    def __call__(self, a: _Tile, /, *operands: Any, **options: Any) -> _Tile: ...
    @overload
    def __call__(self, a: Any, b: _Tile, /, *operands: Any, **options: Any) -> _Tile: ...
    @overload
    def __call__(self, a: Any, b: Any, c: _Tile, /, *operands: Any, **options: Any) -> _Tile: ...
    @overload
    def __call__(self, *operands: Any, **options: Any) -> Value: ...


def elementwise(function: Callable[..., Any], alike: slice = slice(0)) -> Elementwise:
    """Makes a function of values work on tiles too, with broadcasting by axis name.

    It must take scalars and vectors alike. It may give a value or a tuple of them.

    Args:
        alike: The operands that must have one type.
    """

    @functools.wraps(function)
    def lifted(*operands: Any, **options: Any) -> Any:
        kind = NUMBERS_AS.get()
        for operand in operands:
            if isinstance(operand, Liftable):
                kind = type(operand)
                break
            if isinstance(operand, Value):
                kind = None
        if kind is None:
            return function(*operands, **options)
        return kind.lift(
            functools.partial(function, **options) if options else function, operands, alike
        )

    return cast(Elementwise, lifted)


def of_one_type(function: Callable[..., Any]) -> Elementwise:
    """`elementwise`, for a function whose operands all have one type."""
    return elementwise(function, slice(None))


class SeveralResults(Protocol):
    """An `Elementwise` function that gives a tuple."""

    @overload
    def __call__(self, a: _Tile, /, *operands: Any) -> tuple[_Tile, ...]: ...
    @overload
    def __call__(self, a: Any, b: _Tile, /, *operands: Any) -> tuple[_Tile, ...]: ...
    @overload
    def __call__(self, *operands: Any) -> tuple[Value, ...]: ...


def with_several_results(function: Callable[..., Any]) -> SeveralResults:
    """`elementwise`, for a function that gives a tuple."""
    return cast(SeveralResults, elementwise(function))
