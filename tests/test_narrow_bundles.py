"""Low-precision GEMM from a bundle, with no Python to place the scales."""

import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke_engine._engine import native
from rocke_family_gemm import GemmRequest
from test_c_runtime import fields_of, in_python, launch
from test_narrow_gemm import E4M3, PAIRS, operand, scaled


def test_a_bundle_serves_scaled_products_to_c(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    random, (m, n, k) = np.random.default_rng(0), (40, 136, 416)
    kinds = {
        "scale_a:fp32_1x128,scale_b:fp32_128x128": (E4M3, "1x128", "128x128"),
        "scale_a:e8m0_1x32,scale_b:e8m0_32x1": (PAIRS, "mx", "mx"),
    }
    requests = [
        GemmRequest(m, n, k, dtype, out_dtype="fp32", inputs=inputs, arch="gfx950")
        for inputs, (dtype, *_) in kinds.items()
    ]
    rocke.build_bundle(tmp_path, requests)
    bundle = native().Bundle(str(tmp_path), "gfx950", 0)
    for request, (dtype, of_a, of_b) in zip(requests, kinds.values(), strict=True):
        (a, x), (b, y) = (operand(random, (rows, k), dtype, small=True) for rows in (m, n))
        scale_a, x = scaled(random, x, of_a, exact=True)
        scale_b, y = scaled(random, y, of_b, exact=True)
        selection, c = bundle.select("gemm", fields_of(request)), np.zeros((m, n), np.float32)
        assert selection.describe() == {**in_python(request), "is_exact": True}
        arrays = {"a": a, "b": b, "c": c, "scale_a": scale_a, "scale_b": scale_b}
        launch(selection, arrays, rocke.get_target("gfx950"))
        np.testing.assert_array_equal(c, x @ y.T)
    with pytest.raises(RuntimeError, match="only 8-bit floats can be mixed"):
        bundle.select("gemm", fields_of(requests[0]) | {"dtype_b": "int8"})
