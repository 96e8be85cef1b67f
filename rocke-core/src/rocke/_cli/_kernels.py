"""The commands that take a request: explain, compile, run and check."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections import Counter
from pathlib import Path

import attrs
import click

from rocke._cli._families import FamilyGroup, for_each_family
from rocke._cli._output import describe, finite, json_option, table, to_json, write_file
from rocke._compile._compiler import compile_stages
from rocke._compile._lowering import prepare
from rocke._dispatch._choice import Choice, dispatch
from rocke._errors import ArgumentError, choices
from rocke._registry import registry
from rocke._runtime._devices import device_for, emulate, get_target
from rocke.ir import serialize
from rocke.plugin import Case
from rocke.testing import run_case

compiler_option = click.option("--compiler", help="One that `rocke plugins` lists.")
_seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Of the inputs.")
_profile_option = click.option(
    "--profile", is_flag=True, help="Emulate, and count instructions, bytes and bank conflicts."
)

_FORMS = ("resources", "ir", "llvm", "asm", "binary", "stages")


def _choose(case: Case) -> Choice:
    return dispatch(case.request, candidate=case.candidate, spec=case.spec)


@for_each_family("explain")
@json_option
def explain(case: Case, as_json: bool) -> None:
    """Say which kernel serves a request, and why."""
    choice = _choose(case)
    facts = describe(choice)
    if as_json:
        verdicts = [attrs.asdict(v, filter=lambda f, _: f.name != "spec") for v in choice.verdicts]
        click.echo(to_json({**facts, "verdicts": verdicts, "explanation": choice.explanation}))
    else:
        click.echo(f"{choice.explanation}\n\nspec:")
        table((f"  {name}", value) for name, value in facts["spec"].items())


@for_each_family("compile")
@click.option("--emit", default=_FORMS[0], help=f"{', '.join(_FORMS)}, or a plugin's lowering.")
@click.option("--kernel", type=click.IntRange(0), default=0, help="Which, in launch order.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A file.")
@compiler_option
@json_option
def compile_command(
    case: Case, emit: str, kernel: int, output: Path | None, compiler: str | None, as_json: bool
) -> None:
    """Show a kernel's registers and LDS, or its IR, LLVM IR, assembly or code object."""
    choice = _choose(case)
    if emit == "binary" and output is None:
        raise ArgumentError("--emit binary needs a file; add -o PATH")
    if emit != "resources":
        if as_json:
            raise ArgumentError(f"--emit {emit} prints no JSON; leave --json out")
        data = _artifact(choice, emit, kernel, compiler)
    else:
        kernels = choice.compile(compiler=compiler).kernels
        rows = [
            {"name": k.name, "threads": k.threads, **attrs.asdict(k.resources)} for k in kernels
        ]
        blocks = ("".join(f"{key:<18}{value}\n" for key, value in row.items()) for row in rows)
        report = {**describe(choice), "kernels": rows}
        data = (to_json(report) + "\n" if as_json else "\n".join(blocks)).encode()
    if output:
        write_file(output, data)
    else:
        click.echo(data, nl=False)


def _artifact(choice: Choice, form: str, index: int, compiler: str | None) -> bytes:
    lowerings = {lowering.name: lowering for lowering in registry().all("lowerings")}
    if form not in (*_FORMS, *lowerings):
        raise ArgumentError(f"cannot emit {form!r}; {choices(form, (*_FORMS, *lowerings))}")
    kernels = choice.build()
    if index >= len(kernels):
        raise ArgumentError(f"--kernel is {index}, but the last kernel is {len(kernels) - 1}")
    if form == "ir":
        return serialize(prepare(kernels[index], choice.target)).encode()
    if form == "stages":
        stages = compile_stages(kernels[index], choice.target, compiler=compiler)
        return "\n".join(f"===== {name} =====\n{text}" for name, text in stages.items()).encode()
    if form not in _FORMS:
        source: str = lowerings[form].lower(prepare(kernels[index], choice.target), choice.target)
        return source.encode()
    compiled = choice.compile(compiler=compiler).kernels[index]
    if form == "binary":
        return compiled.binary
    return (compiled.llvm_ir if form == "llvm" else compiled.assembly()).encode()


@for_each_family("run")
@compiler_option
@_seed_option
@_profile_option
@json_option
def run(case: Case, compiler: str | None, seed: int, profile: bool, as_json: bool) -> None:
    """Run a request on random inputs, and compare the result with float64."""
    _run(case, compiler, seed, check=profile, profile=profile, as_json=as_json)


@click.command("check")
@compiler_option
@_seed_option
@_profile_option
@json_option
def _check(case: Case, compiler: str | None, seed: int, profile: bool, as_json: bool) -> None:
    """Emulate a request, or a script's launches, and look for races and missing waits.

    Give a family and its options, or SCRIPT.py and its arguments.
    """
    _run(case, compiler, seed, check=True, profile=profile, as_json=as_json)


def _run(
    case: Case, compiler: str | None, seed: int, *, check: bool, profile: bool, as_json: bool
) -> None:
    with emulate(check=True) if check else contextlib.nullcontext() as emulation:
        outcome = run_case(case, seed=seed, compiler=compiler)
        with device_for(get_target(case.request.arch)) as (device, _):
            counters = emulation.counters if emulation and profile else Counter()
    if as_json:
        errors = {"error": finite(outcome.error), "share_of_tolerance": finite(outcome.worst)}
        verdict = {"checked": check, "passed": not outcome.failure, "failure": outcome.failure}
        report = {**describe(outcome.choice), "device": device.name, **errors, **verdict}
        click.echo(to_json(report | ({"counters": counters} if profile else {})))
    else:
        error = f"at most {outcome.error:.3g} against float64, in values up to {outcome.scale:.3g}"
        rows = [("kernel", outcome.choice.kernel_id), ("device", device.name), ("error", error)]
        rows += [("checker", "found nothing")] * check
        rows += [(name, f"{count:,}") for name, count in counters.items()]
        table([*rows, ("result", f"FAILED: {outcome.failure}" if outcome.failure else "PASSED")])
    if outcome.failure:
        sys.exit(1)


class _CheckGroup(FamilyGroup):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if not cmd_name.endswith(".py"):
            return super().get_command(ctx, cmd_name)

        @click.command(cmd_name, add_help_option=False)
        @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
        def script(arguments: tuple[str, ...]) -> None:
            _check_script(Path(cmd_name), arguments)

        script.ignore_unknown_options = True
        return script


def _check_script(path: Path, arguments: tuple[str, ...]) -> None:
    if not path.is_file():
        raise ArgumentError(f"there is no script {path}")
    sys.argv, sys.path = [str(path), *arguments], [str(path.resolve().parent), *sys.path]
    with emulate(check=True) as emulation:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise
    if not (workgroups := emulation.counters["workgroups"]):
        raise ArgumentError(f"{path} launched no kernel from its main thread; nothing was checked")
    click.echo(f"The checker found nothing in {workgroups:,} workgroups.")


check = _CheckGroup(_check)
