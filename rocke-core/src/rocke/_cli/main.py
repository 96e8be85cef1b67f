"""The entry point."""

from __future__ import annotations

from typing import Any

import click

import rocke
from rocke._cli._bundle import bundle, warm
from rocke._cli._kernels import check, compile_command, explain, run
from rocke._cli._layout import layout
from rocke._cli._new import new
from rocke._cli._selftest import selftest
from rocke._cli._status import doctor, plugins
from rocke._registry import registry, warn_once


class _Main(click.Group):
    """The core's commands, and those that plugins declare."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *(command.name for command in registry().all("commands"))})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        plugins = registry()
        if not plugins.is_taken("commands", cmd_name):
            return self.commands.get(cmd_name)
        owner = plugins.owner("commands", cmd_name)
        if cmd_name in self.commands:
            warn_once(f"{owner}'s command {cmd_name} is not in use: the core has one of that name")
            return self.commands[cmd_name]
        try:
            command: click.Command = plugins.get("commands", cmd_name, "command").load()
        except Exception as error:  # Whatever it raises, `rocke --help` must list the others.
            return _broken(cmd_name, f"{owner}'s command {cmd_name} does not load: {error}")
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError as error:
            remedy = "Plugins add commands, and `rocke plugins` lists those that are installed."
            ctx.fail("\n".join([error.format_message(), remedy, *registry().problems]))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except rocke.RockeError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}; use smaller sizes") from None


def _broken(name: str, why: str) -> click.Command:
    """A command that only says why the real one is missing, whatever its arguments."""

    def fail() -> None:
        raise click.ClickException(why)

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, fail, help=why)


@click.group(
    cls=_Main,
    commands=[
        run,
        explain,
        compile_command,
        check,
        bundle,
        warm,
        new,
        layout,
        selftest,
        plugins,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(rocke.__version__, prog_name="rocke")
def main() -> None:
    """Choose, compile, run and check GPU kernels."""
