import re

import numpy as np
import pytest

import rocke
from rocke.ir import global_ptr
from rocke.lang import KernelBuilder, store, thread_id, when


@pytest.mark.parametrize(("name", "streams"), [("count", False), ("count_streaming", True)])
def test_only_the_kernels_that_ask_get_nontemporal_stores(rocke_cache, name, streams):
    with KernelBuilder(name, threads=64) as builder:
        out = builder.parameter("out", global_ptr)
        when(thread_id() < 10, lambda: store(out + thread_id() * 4, thread_id()))
    kernel, numbers = rocke.compile_kernel(builder.kernel, "gfx950"), np.zeros(10, np.int32)
    assert bool(re.search(r"global_store_dword .* nt\b", kernel.assembly())) == streams
    kernel.launch(1, numbers)
    assert numbers.tolist() == list(range(10))
