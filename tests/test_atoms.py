"""The targets' lane maps, against sources that they were not written from."""

import itertools
import json
from pathlib import Path

import pytest

import rocke

# The output of AMD's matrix instruction calculator, where it has been put beside the checkout.
CALCULATED = Path(__file__).parents[2] / "shared" / "data" / "matrix_layouts.json"


@pytest.mark.skipif(not CALCULATED.exists(), reason="needs the calculator's output")
def test_atoms_agree_with_amds_calculator(amd):
    entries = json.loads(CALCULATED.read_text())["instructions"]
    entries = {entry["name"]: entry for entry in entries if entry["arch"] == "cdna3"}
    atoms = {atom.op.replace("amdgpu.", "v_"): atom for atom in rocke.get_target(amd).mma_atoms}
    assert len(atoms.keys() & entries.keys()) == 4
    for name in atoms.keys() & entries.keys():
        layouts = {
            "A": (atoms[name].a, "mk"),
            "B": (atoms[name].b, "kn"),
            "D": (atoms[name].acc, "mn"),
        }
        for matrix, (layout, (row, column)) in layouts.items():
            operand = entries[name][matrix]
            for register, lane in itertools.product(range(len(layout.elements)), range(64)):
                element = layout.element(register, lane)
                place = [lane, *divmod(register, 32 // operand["bits"])]
                assert operand["loc"][element[row]][element[column]] == [place]
