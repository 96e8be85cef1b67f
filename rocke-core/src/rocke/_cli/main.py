"""The entry point."""

from __future__ import annotations

from typing import Any

import click

import rocke
from rocke._cli._bench import bench
from rocke._cli._bundle import bundle
from rocke._cli._kernels import check, compile_command, explain, run
from rocke._cli._layout import layout
from rocke._cli._new import new
from rocke._cli._selftest import selftest
from rocke._cli._status import doctor, plugins
from rocke._cli._tune import tune


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except rocke.RockeError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}; use smaller sizes") from None


@click.group(
    cls=_Main,
    commands=[
        run,
        explain,
        compile_command,
        check,
        bench,
        tune,
        bundle,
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
