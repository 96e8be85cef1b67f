"""A range of requests, and the choices that it can reach."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from rocke._dispatch._choice import Choice, _family_for, dispatch
from rocke._dispatch._reach import Found, Search
from rocke._dispatch._selector import Selector, selector_for
from rocke._dispatch._shapes import hidden_inputs, make_request, shape_fields
from rocke._errors import ArgumentError, UnsupportedError, choices
from rocke._fork import no_fork
from rocke._registry import registry
from rocke._runtime._devices import get_target, usual_target, with_compute_units
from rocke.plugin import Family, Request

MAX_COMBINATIONS = 1000
MAX_PROGRAMS = 1000


class RequestRange:
    """All the requests of one class whose fields take these values, for a warm-up or a bundle.

        RequestRange(GemmRequest, M=range(1, 8193), N=[4096, 6144], K=4096, dtype="bf16")

    A field is given one value, a `range` of integers, or a list of those. The sizes of a range that
    make no request, or that no candidate serves, are left out. The fields that a call reads off its
    arrays, such as attention's `alignment` and strides, may be given too.

    Raises:
        ArgumentError: A field is unknown, missing or has no values.
        UnsupportedError: The lists have over 1,000 combinations.
    """

    def __init__(self, request: type, /, *, arch: str | None = None, **fields: Any) -> None:
        if not isinstance(request, type):
            raise ArgumentError(f"{request!r:.60} is no class of requests; pass type(request)")
        self.request, self.arch = request, arch
        self.fields = {k: [*v] if isinstance(v, list | tuple) else [v] for k, v in fields.items()}
        self.family = _family_for(registry(), request)
        own = {each.alias: each.default for each in shape_fields(request)}
        known = [*own, *hidden_inputs(self.family)]
        for name, values in self.fields.items():
            if name not in known:
                raise ArgumentError(f"{request.__name__} has no {name!r}; {choices(name, known)}")
            if not values or not all(x for x in values if isinstance(x, range)):
                raise ArgumentError(f"{name} is {fields[name]}, which is empty; give it values")
        if missing := [k for k, v in own.items() if v is attrs.NOTHING and k not in fields]:
            raise ArgumentError(f"a range of {request.__name__} needs {', '.join(missing)}")
        if (count := math.prod(map(len, self.fields.values()))) > MAX_COMBINATIONS:
            raise UnsupportedError(
                f"these lists have {count} combinations, and the limit is {MAX_COMBINATIONS}; "
                "give sizes as ranges"
            )

    def __repr__(self) -> str:
        fields = (f"{k}={v[0] if len(v) == 1 else v!r}" for k, v in self.fields.items())
        return f"RequestRange({', '.join([self.request.__name__, *fields])}, arch={self.arch!r})"

    @no_fork()
    def choices(self, *, compute_units: int | None = None) -> list[Choice]:
        """One choice for each set of kernels that some request of the range is dispatched to.

        That includes the requests that calls on such arrays pose. It compiles nothing.

        Raises:
            ArgumentError: Some listed values make no request at any size.
            UnsupportedError: They make none that is served, or the search is beyond its limits.
        """
        if compute_units is None:
            target = usual_target(registry(), self.arch)
        else:
            target = with_compute_units(get_target(self.arch), compute_units)
        selector, found = selector_for(registry(), self.family, target), Found()
        for values in itertools.product(*self.fields.values()):
            fields = dict(zip(self.fields, map(_ascending, values), strict=True))
            if not (own := _search(selector, fields)):  # Dispatch raises the reason.
                first = make_request(self.family, {**_end(fields, 0), "arch": target.name})
                dispatch(first, compute_units=compute_units)
            found = own | found
            for variant in self.family.call_variants(fields):
                found = _search(selector, variant) | found
            if len(found) > MAX_PROGRAMS:
                raise UnsupportedError(f"{self} reaches over {MAX_PROGRAMS} programs; narrow it")
        return sorted(found.values(), key=lambda choice: choice.kernel_id)


def _ascending(value: Any) -> Any:
    if isinstance(value, range) and max(abs(value[0]), abs(value[-1])) >= 2**62:
        raise ArgumentError(f"{value} goes beyond 2**62; narrow it")
    return value[::-1] if isinstance(value, range) and value.step < 0 else value


def _end(fields: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {name: x[index] if isinstance(x, range) else x for name, x in fields.items()}


def _search(selector: Selector, fields: Mapping[str, Any]) -> Found:
    family, arch = selector.family, selector.target.name
    ranges = {name: x for name, x in fields.items() if isinstance(x, range)}

    def request_at(point: Mapping[str, int]) -> Request:
        return make_request(family, {**fields, **point, "arch": arch})

    return Search(selector, ranges, request_at, _stated(family, fields, ranges, arch)).run()


def _stated(
    family: Family, fields: Mapping[str, Any], varying: Collection[str], arch: str
) -> Mapping[str, Any] | None:
    """The inputs of the family's problem, if they are just these fields in their one spelling."""
    request: Any = family.request
    if not (varying and family.problem and hasattr(request, "stating")):
        return None
    ends = [_end(fields, index) for index in (0, -1)]
    first, last = (request.stating(end, arch).stated for end in ends)
    expected = ({**first, **{name: end[name] for name in varying}} for end in ends)
    is_plain = [first, last] == list(expected) and all(type(first[x]) is int for x in varying)
    return first if is_plain else None
