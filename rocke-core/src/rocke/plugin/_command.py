"""What a plugin adds to the `rocke` command. It is loaded only when the command line needs it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

from attrs import frozen

if TYPE_CHECKING:
    import click


@frozen(kw_only=True)
class Command:
    """A subcommand, `rocke NAME`. `rocke.cli` has the parts that rocKE's own are made of.

    Attributes:
        load: Imports and returns the click command. A `RockeError` from it is shown as a message.
    """

    name: str
    load: Callable[[], click.Command]


@frozen(kw_only=True)
class Runner:
    """Another place for the work of `rocke selftest`, such as a cluster.

    Attributes:
        options: Returns the options that it adds to the command. Giving any of these chooses it.
        run: From a list of tasks, and its options' values by keyword, a generator of the tasks'
            items. A task is a picklable generator function. Closing the generator cancels them.
    """

    name: str
    options: Callable[[], Sequence[click.Option]]
    run: Callable[..., Generator[Any]]
