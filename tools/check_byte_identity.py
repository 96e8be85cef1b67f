"""The gate: the Python and the C++ engine give the same bytes, and refuse with the same words.

It compares them on every installed family's conformance cases, for every target and flavor, and on
seeded random IR, whole and damaged. Golden hashes show any change of what they both give.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import rocke
from engine_build import ROOT, build_module
from engine_outputs import REFUSED, flavors_of, from_engine, from_python
from random_ir import damaged, random_kernel
from rocke._lowering import first_difference
from rocke.ir import serialize
from rocke.plugin import choices
from rocke.target import Target
from rocke.testing import cases
from rocke_engine import source_id
from rocke_engine._engine import encoded, native

GOLDEN = ROOT / "tests" / "golden.json"
RANDOM = "random"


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


def compare(
    family: str, target: Target, engine: Any, *, seeds: int, with_ir: bool
) -> tuple[list[str], dict[str, str]]:
    """The differences, and a hash of each kernel's LLVM IR."""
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
        refused += is_refused
        lowered = "".join(ours.get(flavor, "") for flavor in flavors_of(target))
        hashes[name] = hashlib.sha256(encoded(lowered)).hexdigest()[:16]
    verdict = f"{len(faults)} DIFFER" if faults else "identical"
    print(f"{family:20}{target.name:10}{len(hashes):5} kernels, {refused:4} refused: {verdict}")
    return faults, hashes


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
    add("--golden", type=Path, default=GOLDEN, help="The file of golden hashes")
    add("--bless", action="store_true", help="Make the present outputs the golden ones")
    options = parser.parse_args(arguments)
    options.only = [name.strip() for names in options.only for name in names.split(",")]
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
    for family in selected(options.only, [*rocke.families(), RANDOM]):
        for arch in selected(options.only, list(rocke.targets())):
            differences, hashes = compare(
                family, rocke.get_target(arch), engine, seeds=options.seeds, with_ir=options.ir
            )
            faults, is_identical = faults + differences, is_identical and not differences
            key = f"{family} on {arch}"
            if family != RANDOM and options.bless:
                golden[key] = hashes
            elif key in golden:
                faults += changes(key, golden[key], hashes)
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
