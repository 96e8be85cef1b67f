"""Dispatch, compile and launch in one call."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from rocke._dispatch._choice import RECORD_SHAPES, dispatch
from rocke._dispatch._placeholders import placeholder_results
from rocke._dispatch._selector import Selector
from rocke._fork import no_fork
from rocke._registry import registry
from rocke._runtime._devices import compute_units_of, get_target
from rocke._runtime._launch import require_device
from rocke._runtime._plan import Arguments
from rocke._runtime._replay import Outcome, Replayer
from rocke._runtime._serving import serving_now
from rocke._specialize import Function, Graph, Node
from rocke.plugin import Placeholder

_replayer = Replayer()


def run(
    family: str,
    /,
    *arrays: Any,
    arch: str | None = None,
    spec: object = None,
    stream: object = None,
    workspace: Any = None,
    **options: Any,
) -> Any:
    """Dispatch for the problem that these arrays pose, compile, and run: what `matmul` does.

    The arch is by default that of the arrays' device.
    """
    plugins = registry()
    if Placeholder in map(type, arrays[:1] or options.values()):
        return placeholder_results(plugins.get("families", family, "family"), arch, arrays, options)

    def run_anew() -> Outcome:
        chosen = plugins.get("families", family, "family")
        arguments = Arguments.of(chosen, arrays, options, workspace, stream)
        device = arguments.place.device
        target = get_target(device.arch if arch is None and device else arch)
        require_device(arguments.place, target)
        with no_fork():  # A family may import its modules here.
            call = next(iter(chosen.bind(None, target.name, **arguments.named)))
        choice = dispatch(call.request, spec=spec, compute_units=compute_units_of(target, device))
        outcome = (plan := choice.compile())._execute(call, arguments, None)
        if not (recipe := outcome.recipe):
            return outcome
        # A bundle's program may have other conditions than the one that selection checks.
        conditions = () if plan._program is choice._program else recipe.conditions
        add_choice = functools.partial(_add_choice, choice._selector, spec)
        return evolve(outcome, recipe=evolve(recipe, add_choice=add_choice, conditions=conditions))

    context = (plugins, serving_now(), family, arch, spec, *options)
    return _replayer(context, (*arrays, *options.values(), workspace), stream, run_anew)


def _add_choice(
    selector: Selector, spec: object, graph: Graph, function: Function, facts: Mapping[str, Node]
) -> None:
    """While shapes are recorded, each new one must go through `dispatch`."""
    function.add("if {}({}): return None", os.environ.get, RECORD_SHAPES)
    selector.add_to(graph, function, facts, spec)
