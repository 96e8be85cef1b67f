"""Looks for spills, bank conflicts and full waits in the kernels that random requests are given.

    python benchmarks/amd_survey.py [--count 20] [--seed 0] [--family NAME...] [--arch NAME...]

It prints each request with a finding, and then a table. These are counts from the final code
objects, and from emulating them. Each emulated result is also checked.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import attrs

import rocke
from machine_code import instructions, main_loop, vm_waits
from random_requests import FAMILIES, requests
from rocke.plugin import Case, Request
from rocke.testing import run_case

_ARCHS = ("gfx950", "gfx942", "gfx1151", "gfx1201", "gfx1250")


class Findings(NamedTuple):
    spills: int
    """Registers, in all its kernels. Some go to other registers, and not to memory."""
    scratch_bytes: int
    conflicts: int
    """Extra LDS cycles in some more steps of its main loops."""
    full_waits: int
    """In one lap of each main loop. Only gfx950's are counted."""


def _differences(request: Any) -> Iterator[tuple[int, Request]]:
    """Small requests, with signs. What they execute sums to some steps of the main loops alone."""
    if not hasattr(request, "seqlen_q"):
        rows = {"M": 32, "batch": 1} if hasattr(request, "M") else {"total": 32, "groups": 1}
        rows = {name: size + getattr(request, name) % size for name, size in rows.items()}
        for sign, depth in (-1, 1024), (1, 2048):
            sizes = {"N": 64 + request.N % 64, "K": depth + request.K % 64}
            yield sign, attrs.evolve(request, **rows, **sizes)
        return
    heads = {"batch": 1, "nhead_q": request.nhead_q // request.nhead_k, "nhead_k": 1}
    for (x, queries), (y, keys) in itertools.product(((-1, 16), (1, 272)), ((-1, 256), (1, 512))):
        sizes = {"seqlen_q": queries, "seqlen_k": keys, "causal": None}
        yield x * y, attrs.evolve(request, **heads, **sizes)


def conflicts(choice: rocke.Choice) -> int:
    total = 0
    for sign, request in _differences(choice.request):
        with rocke.emulate(check=True) as emulation:
            outcome = run_case(Case(name="same kernel", request=request, spec=choice.spec))
        if outcome.failure:
            raise RuntimeError(f"{request}: {outcome.failure}")
        total += sign * emulation.counters["lds_bank_conflicts"]
    return total


def examine(request: Request) -> Findings:
    choice = rocke.dispatch(request)
    kernels = choice.compile().kernels
    loops = [main_loop(k.binary) for k in kernels if any(i.flops for i in instructions(k.binary))]
    waits = [count for loop in loops for count in vm_waits(loop)]
    return Findings(
        spills=sum(kernel.resources.spills or 0 for kernel in kernels),
        scratch_bytes=sum(kernel.resources.scratch_bytes or 0 for kernel in kernels),
        conflicts=conflicts(choice) if loops else 0,
        full_waits=waits.count(0) if choice.target.name == "gfx950" else 0,
    )


def _described(request: Any) -> str:
    fields = (field for field in attrs.fields(type(request)) if field.repr)
    values = ((field, getattr(request, field.name)) for field in fields)
    return ", ".join(f"{field.name}={x!r}" for field, x in values if x != field.default)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=20, help="for each family and target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--arch", nargs="+", choices=_ARCHS, default=_ARCHS)
    options, rows = parser.parse_args(), []
    with ProcessPoolExecutor() as pool:
        for family, arch in itertools.product(options.family, options.arch):
            some = list(itertools.islice(requests(family, arch, options.seed), options.count))
            found = list(pool.map(examine, some))
            for request, findings in zip(some, found, strict=True):
                if any(findings):
                    print(f"{family}: {_described(request)}\n    {findings}", flush=True)
            counts = (sum(map(bool, column)) for column in zip(*found, strict=True))
            rows.append(f"{family:20}{arch:10}" + "".join(f"{n:15}" for n in counts))
    print(f"\n{f'Of {options.count} requests, with':30}", end="")
    print("".join(f"{name:>15}" for name in Findings._fields), *rows, sep="\n")


if __name__ == "__main__":
    main()
