"""What the cache write leaves is what paged attention reads."""

import ml_dtypes
import numpy as np
import pytest

from rocke_family_attention import unified_attention
from rocke_family_elementwise import reshape_and_cache_flash


@pytest.mark.parametrize(
    ("arch", "kind", "stored", "read_as"),
    [
        ("gfx942", "fp8", np.uint8, ml_dtypes.float8_e4m3fnuz),
        ("sm90", "fp8", np.uint8, ml_dtypes.float8_e4m3fn),
        pytest.param("gfx950", "auto", np.float16, np.float16, marks=pytest.mark.slow),
    ],
)
def test_attention_reads_the_keys_that_were_written(emulation, arch, kind, stored, read_as):
    random, table, length = np.random.default_rng(0), np.int32([[3, 0, 2]]), 40
    q = random.standard_normal((1, 4, 64)).astype(np.float16)
    scales = np.float32([[0.25], [0.5]])
    # Over their scales, these are whole numbers that every format holds.
    k, v = (random.integers(-4, 5, (2, length, 2, 64)) * scales[..., None, None]).astype(np.float16)
    caches = np.zeros((4, 2, 2, 16, 64), stored).transpose(1, 0, 3, 2, 4)
    slots = (table.T * 16 + np.arange(16)).ravel()[:length]
    reshape_and_cache_flash(k, v, *caches, slots, kind, *scales, arch=arch)
    out = unified_attention(
        q, *caches.view(read_as), np.empty_like(q), np.int32([0, 1]), 1, np.int32([length]), length,
        1 / 8, True, (-1, -1), table, 0, None, *scales, arch=arch,
    )  # fmt: skip
    weights = np.exp(np.einsum("hd,thd->ht", q[0], k.repeat(2, 1), dtype=float) / 8)
    exact = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v.repeat(2, 1))
    np.testing.assert_allclose(out[0], exact, atol=2e-3)
