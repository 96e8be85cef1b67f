"""The options of `rocke bundle` and `rocke warm`, and the requests that they stand for."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from rocke._cli._families import request_options, require_families
from rocke._dispatch._choice import family_of
from rocke._dispatch._ranges import RequestRange
from rocke._dispatch._shapes import hidden_inputs, make_request, shape_fields, shape_of
from rocke._errors import ArgumentError, choices
from rocke._registry import registry
from rocke._runtime._devices import get_target
from rocke._shape_files import read_shapes
from rocke.plugin import Family, Request

_MAX_REQUESTS = 100_000
_RANGE = re.compile(r"(-?\d{1,19})\s*\.\.\s*(-?\d{1,19})(?:\s*:\s*(\d{1,19}))?")

_Options = Mapping[str, Sequence[Any]]
"""The values of some fields. A `range` is one value."""
_Base = tuple[Any, _Options]

_PARAMETERS = (
    click.argument("shapes", nargs=-1, type=click.Path(path_type=Path)),
    click.option("--family", "families", multiple=True, help="By default all that are installed."),
    click.option(
        "--arch",
        "archs",
        multiple=True,
        help="By default each shape's own, or the local GPU's, or the default.",
    ),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="[FAMILY.]FIELD=VALUE,...",
        help="A field's values, or a JSON list of them. FIRST..LAST[:STEP] is a range.",
    ),
    click.option(
        "--compute-units",
        "counts",
        multiple=True,
        metavar="COUNT,...",
        help="Of the cards or partitions to choose kernels for.",
    ),
    click.option(
        "-j",
        "--jobs",
        type=click.IntRange(min=1),
        help="The processes that compile. By default one for each core.",
    ),
)


def takes_requests(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options. It is passed `requests`, `compute_units` and `jobs`."""

    @functools.wraps(command)
    def run(
        shapes: Sequence[Path],
        families: Sequence[str],
        archs: Sequence[str],
        settings: Sequence[str],
        counts: Sequence[str],
        **others: Any,
    ) -> None:
        require_families()
        chosen = [registry().get("families", name, "family") for name in _listed(families)]
        options = _options(settings, chosen or registry().all("families"))
        names = [get_target(arch).name for arch in _listed(archs)]
        requests = list(_from_files(shapes, names, options) if shapes else _usual(names, options))
        units = [click.INT(text) for text in _listed(counts)]
        command(requests=requests, compute_units=units, **others)

    return functools.reduce(lambda inner, add: add(inner), reversed(_PARAMETERS), run)


def _listed(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def _spelt(name: str) -> str:
    return name.lower().replace("-", "_")


def _options(settings: Sequence[str], families: Sequence[Family]) -> dict[Family, _Options]:
    types = {(f, name): option.type for f in families for name, option in request_options(f)}
    shown = [f"{family.name}.{name}" for family, name in types if name != "arch"]
    for family in families:
        for name, each in hidden_inputs(family).items():
            types[family, name] = click.types.convert_type(each.kind)
    options: dict[Family, Any] = {family: {} for family in families}
    for setting in settings:
        key, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise click.BadParameter(f"{setting!r} is not FIELD=VALUE,...", param_hint="--set")
        wanted = _spelt(key)
        found = [
            (family, name)
            for family, name in types
            if name != "arch" and wanted in map(_spelt, (name, f"{family.name}.{name}"))
        ]
        if not found:
            raise ArgumentError(f"no request has the field {key!r}; {choices(key, shown)}")
        try:
            values = json.loads(text) if text.startswith("[") else _listed([text])
        except (ValueError, RecursionError) as error:
            raise click.BadParameter(f"bad JSON: {error}", param_hint="--set") from None
        if not values:
            raise ArgumentError(f"{key} has no values; list at least one")
        for family, name in found:
            own = (_value(key, types[family, name], str(value)) for value in values)
            options[family].setdefault(name, []).extend(own)
    return options


def _value(key: str, kind: Callable[[str], Any], text: str) -> Any:
    if kind is click.INT and (match := _RANGE.fullmatch(text)):
        first, last, step = map(int, match.groups("1"))
        if first > last or not step:
            raise ArgumentError(f"{key}={text} is empty; write FIRST..LAST or FIRST..LAST:STEP")
        return range(first, last + 1, step)
    return None if text.lower() == "none" else kind(text)


def _usual(archs: Sequence[str], options: Mapping[Family, _Options]) -> Iterator[Any]:
    """Each family's own grids, or else its conformance cases."""
    for target in map(get_target, archs or [get_target().name]):
        for family, own in options.items():
            example = family.conformance.example
            bases: list[_Base] = [(example, grid) for grid in family.served]
            if not bases:
                cases = family.conformance.cases(target)
                bases = [(request, {}) for request in (example, *(x.request for x in cases))]
            yield from _requests(family, target.name, bases, own)


def _from_files(
    paths: Sequence[Path], archs: Sequence[str], options: Mapping[Family, _Options]
) -> Iterator[Any]:
    """A file may lack a column that is required, if the options give its values."""
    defaults = {
        field.alias: str(_end(own[field.alias][0], 0))
        for family, own in options.items()
        for field in shape_fields(family.request)
        if field.default is attrs.NOTHING and field.alias in own
    }
    for family, own in options.items():  # It would be given to the rows of this family too.
        for field in shape_fields(family.request):
            if field.alias not in own:
                defaults.pop(field.alias, None)
    read = functools.partial(
        read_shapes,
        family=next(iter(options)).name if len(options) == 1 else None,
        defaults=defaults,
        note=functools.cache(functools.partial(click.echo, err=True)),
        keeps_hidden=True,
    )
    bases: dict[tuple[Family, str], list[_Base]] = {}
    for path, arch in itertools.product(paths, archs or [""]):
        for request in read(path, arch=arch or None):
            if (family := family_of(request)) in options:
                bases.setdefault((family, get_target(request.arch).name), []).append((request, {}))
    if not bases:
        raise ArgumentError(f"the files have no shapes of {', '.join(x.name for x in options)}")
    used = {name for family, _ in bases for name in options[family]}
    for name in (name for own in options.values() for name in own if name not in used):
        raise ArgumentError(f"no shape in the files has the field {name}; leave that --set out")
    for (family, arch), own_bases in bases.items():
        yield from _requests(family, arch, own_bases, options[family])


def _end(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, range) else value


def _requests(
    family: Family, arch: str, bases: Sequence[_Base], options: _Options
) -> Iterator[Request | RequestRange]:
    """Values that do not go together are left out, if each that was asked for has some use."""
    grids = [(base, {**grid, **options}) for base, grid in bases]
    if sum(math.prod(map(len, grid.values())) for _, grid in grids) > _MAX_REQUESTS:
        raise ArgumentError(f"these values make over {_MAX_REQUESTS} requests; list fewer")
    rows: dict[frozenset[Any], dict[str, Any]] = {}
    for base, grid in grids:
        if not grid:
            yield base if base.arch == arch else attrs.evolve(base, arch=arch)
            continue
        stated = getattr(base, "stated", {})
        kept = shape_of(base) | {x: stated[x] for x in hidden_inputs(family) if x in stated}
        for values in itertools.product(*grid.values()):
            fields = {**kept, **dict(zip(grid, values, strict=True)), "arch": arch}
            rows[frozenset(fields.items())] = fields

    refusals: dict[tuple[str, Any], ArgumentError] = {}
    used = set()
    for fields in rows.values():
        asked = [(name, fields[name]) for name in options]
        try:
            yield _request(family, fields)
            used.update(asked)
        except ArgumentError as error:
            if not asked:
                raise
            refusals |= dict.fromkeys(asked, error)
    for value, refusal in refusals.items():
        if value not in used:
            raise refusal


def _request(family: Family, fields: Mapping[str, Any]) -> Request | RequestRange:
    """Raises `ArgumentError` for ranges that make a request at neither of their ends."""
    if not any(isinstance(value, range) for value in fields.values()):
        return make_request(family, fields)
    first, last = ({name: _end(x, index) for name, x in fields.items()} for index in (0, -1))
    try:
        make_request(family, first)
    except ArgumentError:
        make_request(family, last)
    return RequestRange(family.request, **fields)
