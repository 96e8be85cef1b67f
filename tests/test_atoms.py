"""The targets' lane maps, against sources that they were not written from."""

import itertools
import json
from collections import defaultdict
from pathlib import Path

import pytest

import rocke

# The output of AMD's matrix instruction calculator, where it has been put beside the checkout.
CALCULATED = Path(__file__).parents[2] / "shared" / "data" / "matrix_layouts.json"


@pytest.mark.skipif(not CALCULATED.exists(), reason="needs the calculator's output")
@pytest.mark.parametrize(
    ("arch", "generation", "count"),
    [
        ("gfx942", "cdna3", 14),
        ("gfx950", "cdna3", 14),
        ("gfx1151", "rdna3", 3),
        ("gfx1201", "rdna4", 5),
    ],
)
def test_atoms_agree_with_amds_calculator(arch, generation, count):
    target, entries = rocke.get_target(arch), json.loads(CALCULATED.read_text())["instructions"]
    entries = {
        entry["name"]: entry
        for entry in entries
        if (entry["arch"], entry["wave"]) == (generation, target.wave_size)
    }
    atoms = {atom.op.replace("amdgpu.", "v_"): atom for atom in target.mma_atoms}
    assert len(atoms.keys() & entries.keys()) == count
    for name in atoms.keys() & entries.keys():
        layouts = {
            "A": (atoms[name].a, "mk"),
            "B": (atoms[name].b, "kn"),
            "D": (atoms[name].acc, "mn"),
        }
        for matrix, (layout, (row, column)) in layouts.items():
            operand, places = entries[name][matrix], defaultdict(list)
            held = itertools.product(range(target.wave_size), range(len(layout.elements)))
            for lane, register in held:
                element = layout.element(register, lane)
                place = [lane, *divmod(register, 32 // operand["bits"])]
                places[element[row], element[column]].append(place)
            assert all(operand["loc"][i][j] == found for (i, j), found in places.items())
