"""The hooks. Every process that uses rocKE imports this module, so it imports no other."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from pkgutil import resolve_name

from rocke.plugin import Command, Runner, hookimpl


@hookimpl
def rocke_commands() -> list[Command]:
    return [
        Command(name="bench", load=partial(resolve_name, "rocke_tune._bench:bench")),
        Command(name="tune", load=partial(resolve_name, "rocke_tune._tune:tune")),
    ]


@hookimpl
def rocke_runners() -> list[Runner]:
    slurm = partial(import_module, "rocke_tune._slurm")
    return [
        Runner(
            name="slurm",
            options=lambda: slurm().OPTIONS,
            run=lambda tasks, **values: slurm().running(tasks, **values),
        )
    ]
