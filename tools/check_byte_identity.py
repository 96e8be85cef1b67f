"""The gate: the Python and the C++ engine give the same bytes, and refuse with the same words.

It compares them on every installed family's conformance cases, for every target and flavor, and on
seeded random IR, whole and damaged. Golden hashes show any change of what they both give.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import rocke
from engine_build import ROOT, build_module
from engine_outputs import REFUSED, flavors_of, from_engine, from_python
from random_ir import damaged, random_kernel
from rocke._compile._lowering import first_difference
from rocke.ir import serialize
from rocke.plugin import choices
from rocke.target import Target
from rocke.testing import cases
from rocke_engine import source_id
from rocke_engine._engine import encoded, native

GOLDEN = ROOT / "tests" / "golden.json"
RANDOM = "random"


class Comparison(NamedTuple):
    """`hashes` are of each kernel's LLVM IR."""

    differences: list[str]
    hashes: dict[str, str]
    summary: str


def kernels(family: str, target: Target, seeds: int) -> Iterator[tuple[str, str]]:
    """Names and serialised IR."""
    if family == RANDOM:
        for seed in range(seeds):
            yield f"seed {seed}", serialize(random_kernel(seed, target))
            small = serialize(random_kernel(seed, target, 20))
            for turn in range(10):
                yield f"seed {seed}, damage {turn}", damaged(small, seed * 10 + turn)
        return
    seen = set()
    for case in cases(family, target.name):
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        if choice.spec not in seen:
            seen.add(choice.spec)
            for index, kernel in enumerate(choice.build()):
                yield f"{case.name}/{index}", rocke.serialize_for_engine(kernel, target)


def compare(family: str, target: Target, engine: Any, *, seeds: int, with_ir: bool) -> Comparison:
    faults, hashes, refused = [], {}, 0
    pack = engine.Target(encoded(target.pack()))
    for name, text in kernels(family, target, seeds):
        ours, theirs = from_python(text, target), from_engine(text, target, engine, pack)
        for form in dict.fromkeys([*ours, *theirs]):
            pair = ours.get(form, "nothing"), theirs.get(form, "nothing")
            if pair[0] != pair[1] and (with_ir or not form.endswith("ir")):
                faults.append(
                    f"{family} on {target.name}, {name}, {form}: {first_difference(*pair)}"
                )
                break
        is_refused = ours.get(target.dialect.default_flavor, REFUSED).startswith(REFUSED)
        if is_refused and family != RANDOM:
            faults.append(f"{family} on {target.name}, {name}: it does not lower")
        if ours.get("ir") != text and family != RANDOM:
            faults.append(f"{family} on {target.name}, {name}: its text does not read back")
        refused += is_refused
        lowered = "".join(ours.get(flavor, "") for flavor in flavors_of(target))
        hashes[name] = hashlib.sha256(encoded(lowered)).hexdigest()[:16]
    verdict = f"{len(faults)} DIFFER" if faults else "identical"
    counts = f"{len(hashes):5} kernels, {refused:4} refused"
    return Comparison(faults, hashes, f"{family:20}{target.name:10}{counts}: {verdict}")


def compare_all(
    pairs: Sequence[tuple[str, str]], engine: Any, options: argparse.Namespace
) -> Iterator[Comparison]:
    """For each family and arch. Workers are forked, as an engine cannot be sent to them."""

    def one(family: str, arch: str) -> Comparison:
        target = rocke.get_target(arch)
        return compare(family, target, engine, seeds=options.seeds, with_ir=options.ir)

    if options.jobs == 1:
        yield from itertools.starmap(one, pairs)
        return
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.jobs, fork, _inherited.append, (one,)) as pool:
        yield from pool.map(_compare_in_worker, pairs)


_inherited: list[Callable[[str, str], Comparison]] = []


def _compare_in_worker(pair: tuple[str, str]) -> Comparison:
    return _inherited[0](*pair)


def changes(key: str, golden: dict[str, str], found: dict[str, str]) -> list[str]:
    names = [name for name in sorted({*golden, *found}) if golden.get(name) != found.get(name)]
    remedy = "if that is meant, run again with --bless"
    return [f"{key}: the output changed for {', '.join(names)}; {remedy}"] * bool(names)


def selected(only: Sequence[str], known: Sequence[str]) -> list[str]:
    return [name for name in known if name in only] or list(known)


def read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", action="append", default=[], help=f"Families, targets or `{RANDOM}`, by commas")
    add("--build-root", type=Path, help="Build here, and keep it; by default a temporary folder")
    add("--installed", action="store_true", help="Build nothing, and check the installed engine")
    add("--ir", action="store_true", help="Compare the IR too, as read and as optimised")
    add("--seeds", type=int, default=100, help="Of random IR, for each target")
    add("--jobs", type=int, default=1, help="Processes that compare at once")
    add("--golden", type=Path, default=GOLDEN, help="The file of golden hashes")
    add("--bless", action="store_true", help="Make the present outputs the golden ones")
    options = parser.parse_args(arguments)
    options.only = [name.strip() for names in options.only for name in names.split(",")]
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; it must be at least 1")
    known = [*rocke.families(), RANDOM, *rocke.targets()]
    for name in set(options.only) - set(known):
        parser.error(f"--only {name!r} is not installed; {choices(name, known)}")
    return options


def check(options: argparse.Namespace, engine: Any) -> list[str]:
    print(f"build id {engine.build_id()}")
    faults, sources = [], source_id(ROOT / "cpp")
    for each, which in {engine: "checked", native(): "installed"}.items():
        if each.build_id() != sources:
            faults.append(f"the {which} engine is stale: the sources are {sources}; build it again")

    golden = json.loads(options.golden.read_text()) if options.golden.exists() else {}
    is_identical = True
    families = selected(options.only, [*rocke.families(), RANDOM])
    pairs = list(itertools.product(families, selected(options.only, list(rocke.targets()))))
    for (family, arch), found in zip(pairs, compare_all(pairs, engine, options), strict=True):
        print(found.summary)
        faults, is_identical = faults + found.differences, is_identical and not found.differences
        key = f"{family} on {arch}"
        if family != RANDOM and options.bless:
            golden[key] = found.hashes
        elif key in golden:
            faults += changes(key, golden[key], found.hashes)
        elif family != RANDOM:
            print(f"{key} has no golden hashes")
    if options.bless and is_identical:
        options.golden.write_text(json.dumps(golden, indent=1, sort_keys=True) + "\n")
    return faults


def main(arguments: Sequence[str] | None = None) -> int:
    options = read_options(arguments)
    with contextlib.ExitStack() as stack:
        root = options.build_root or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        faults = check(options, native() if options.installed else build_module(root))
    print(*faults[:20], f"RED: {len(faults)} faults" if faults else "GREEN", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
