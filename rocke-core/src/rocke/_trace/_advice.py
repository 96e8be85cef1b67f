"""What an author is told on using something that has no value, or a method of another library."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from rocke._errors import IRError, choices
from rocke.lang._lifting import Liftable
from rocke.lang._tracer import fail, here


class Missing:
    """Stands for a variable that has no value here. Any use of it is an error that says why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self, *_: object, **__: object) -> NoReturn:
        fail(self._reason)

    __getattr__ = __getitem__ = __setitem__ = __call__ = __iter__ = __len__ = refuse
    __bool__ = __index__ = __float__ = __neg__ = __abs__ = __invert__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rand__ = __ror__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = refuse
    __hash__ = object.__hash__


class NoSuchAttribute(IRError, AttributeError):
    """A mistake in a kernel, which `hasattr` still takes for no."""


class Advising:
    """Answers an attribute that it lacks with a remedy."""

    __slots__ = ()

    def _remedy(self, name: str) -> str:
        own = (x for x in dir(type(self)) if not x.startswith("_") and not hasattr(Liftable, x))
        return choices(name, own)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            lack = f"{type(self).__name__} has no attribute {name!r}"
            raise NoSuchAttribute(f"{here()}: {lack}; {self._remedy(name)}")


TILE_HABITS = {
    name: remedy
    for names, remedy in {
        "T t trans transpose permute": "its axes match by name and have no order, so leave it out",
        "unsqueeze expand_dims expand broadcast_to": "it broadcasts by name, so leave it out",
        "astype cast type float half bfloat16 int long bool": "use .to(), as in x.to(f32)",
        "reshape view flatten ravel chunk": "use split(), merge() or rename()",
        "gather": "use take(axis, index)",
        "masked_fill": "use where(condition, a, b)",
        "start stop name before": "only a Range has that, and what is computed from one is none",
        "size numel": "its extents are in .shape, and size(axis) is an axis's length",
    }.items()
    for name in names.split()
}
"""The remedies for what other libraries' arrays have."""
