"""Each operator of the norm and elementwise distributions, served from a bundle by C."""

import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke._registry import registry
from rocke._runtime._comparison import run_plan
from rocke.expr import evaluate
from rocke.plugin import numpy_dtype
from rocke.testing import cases
from test_c_runtime import launch, native

ARCH = "gfx950"
OURS = "rocke-family-norm", "rocke-family-elementwise"
NAMES = [name for name in rocke.families() if registry().owner("families", name) in OURS]


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", NAMES)
def test_c_gives_the_references_results(name, tmp_path, monkeypatch):
    family, requests = rocke.families()[name], [case.request for case in cases(name, ARCH)]
    rocke.build_bundle(tmp_path, requests)
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    bundle, tensors = native().Bundle(str(tmp_path), ARCH, 0), family.signature.declared.tensors

    def serve(request, given):
        facts, arrays = request.facts(), {}
        for own, tensor in tensors.items():
            if tensor.keyword in given:
                arrays[own] = given[tensor.keyword]
            elif evaluate(tensor.is_given, facts):
                shape = [evaluate(tensor.size(axis), facts) for axis in tensor.axes]
                arrays[own] = np.empty(shape, numpy_dtype(evaluate(tensor.dtype, facts)))
        fields = {x: y for x, y in request.stated.items() if y is not None}
        launch(bundle.select(name, fields), arrays, rocke.get_target(ARCH))
        return tuple(array for own, array in arrays.items() if tensors[own].is_output)

    for request in requests:
        inputs = family.conformance.inputs(request, np.random.default_rng(0))
        expected = family.conformance.expect(request, inputs)
        assert run_plan(lambda r=request, **x: serve(r, x), inputs, expected)[2] is None, request
