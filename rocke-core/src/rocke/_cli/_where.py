"""The options that send a command's work to a Slurm cluster."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click

Item = TypeVar("Item")
Command = TypeVar("Command", bound=Callable[..., Any])


def slurm_options(command: Command) -> Command:
    slurm = click.option("--slurm", is_flag=True, help="Run on a GPU node of this Slurm cluster.")
    sbatch = click.option(
        "--sbatch",
        multiple=True,
        metavar="NAME=VALUE",
        help="An option of sbatch, such as partition=gpu. It implies --slurm.",
    )
    return slurm(sbatch(command))


@contextlib.contextmanager
def running(
    tasks: Sequence[Callable[[], Iterable[Item]]], slurm: bool, sbatch: Sequence[str]
) -> Iterator[Iterator[Item]]:
    """The items that the tasks yield, here or on the cluster. Each task must be picklable."""
    items: Any = (item for task in tasks for item in task())
    if slurm or sbatch:
        from rocke._slurm import on_slurm, sbatch_options

        items = on_slurm(tasks, sbatch_options(sbatch), functools.partial(click.echo, err=True))
    with contextlib.closing(items):
        yield items
