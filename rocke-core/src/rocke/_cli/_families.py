"""Gives a command one subcommand for each family, with options read off its request class."""

from __future__ import annotations

import json
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import click

from rocke._dispatch._shapes import kind_of
from rocke._registry import registry
from rocke.plugin import Case, Family

NO_FAMILY = (
    "No kernel family is installed. Add one with pip: in a clone of rocKE, `pip install .` "
    "installs rocke-family-gemm and all that it needs. Any distribution with an entry point in "
    "the group `rocke` is a plugin."
)


def require_families() -> None:
    """Ends a command that needs a family, with the remedy, if none is installed."""
    if not (registry().so_far("families") or registry().all("families")):
        raise click.ClickException("\n".join([NO_FAMILY, *registry().problems]))


class FamilyGroup(click.Group):
    """`rocke COMMAND FAMILY ...`: calls `command`'s function with a `Case` and its own options."""

    def __init__(self, command: click.Command) -> None:
        super().__init__(command.name, help=command.help, subcommand_metavar="FAMILY [OPTIONS]")
        self._command = command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [family.name for family in registry().all("families")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        require_families()
        family: Family = registry().get("families", cmd_name, "family")
        own = [*_SELECTION, *self._command.params]
        fields = list(request_options(family, {"--help", *(x for each in own for x in each.opts)}))

        def run(candidate: str | None, spec: Sequence[str], **values: Any) -> None:
            request = family.request(**{name: values.pop(f"request_{name}") for name, _ in fields})
            case = Case(name=family.name, request=request, candidate=candidate, spec=_spec(spec))
            assert self._command.callback
            self._command.callback(case, **values)

        return click.Command(
            family.name,
            callback=run,
            help=family.description,
            params=[*(option for _, option in fields), *own],
        )


def for_each_family(name: str, **settings: Any) -> Callable[[Callable[..., None]], FamilyGroup]:
    """Like `click.command`, for `rocke NAME FAMILY ...`. The function first takes a `Case`."""
    return lambda function: FamilyGroup(click.command(name, **settings)(function))


_SELECTION = (
    click.Option(["--candidate"], help="Consider this candidate alone."),
    click.Option(
        ["--spec"],
        multiple=True,
        metavar="FIELD=VALUE,...",
        help="Spec fields, or a JSON object: all of the spec, or changes to --candidate's.",
    ),
)


def request_options(
    family: Family, taken: Collection[str] = ()
) -> Iterator[tuple[str, click.Option]]:
    """A field whose flag the command has `taken`, such as `seed`, gets `--request-seed`."""
    hints = typing.get_type_hints(family.request)
    for field in attrs.fields(family.request):
        if not field.metadata.get("option", True):
            continue
        kind = kind_of(hints[field.name])
        flag = "--" + field.alias.replace("_", "-")
        flag = f"--request-{flag[2:]}" if flag.lower() in taken else flag
        flags = [f"{flag}/--no-{flag[2:]}"] if kind is bool else dict.fromkeys([flag, flag.lower()])
        note = "By default the local GPU's, or else the default target" * (field.name == "arch")
        option = click.Option(
            [*flags, f"request_{field.alias}"],
            type=kind,
            default=getattr(family.conformance.example, field.name),
            show_default=True,
            help=field.metadata.get("help", note),
        )
        yield field.alias, option


def _spec(texts: Sequence[str]) -> Mapping[str, object] | None:
    fields: dict[str, Any] = {}
    for text in map(str.strip, texts):
        if text.startswith("{"):
            try:
                given = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise click.BadParameter(f"bad JSON: {error}", param_hint="--spec") from None
            for name, value in given.items():
                earlier = fields.get(name)
                are_groups = isinstance(earlier, dict) and isinstance(value, dict)
                fields[name] = earlier | value if are_groups else value
            continue
        for pair in filter(str.strip, text.split(",")):
            name, equals, value = map(str.strip, pair.partition("="))
            if not equals:
                raise click.BadParameter(f"{pair!r} is not FIELD=VALUE", param_hint="--spec")
            fields[name] = _literal(value)
    return fields if texts else None


def _literal(text: str) -> object:
    try:
        return int(text)
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text)
