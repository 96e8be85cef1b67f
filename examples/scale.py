"""A kernel with no plugin: build it, compile it, and run it on NumPy arrays."""

import numpy as np

import rocke
from rocke.ir import f32, global_ptr, i32
from rocke.lang import KernelBuilder, block_id, load, store, thread_id, when

with KernelBuilder("scale", threads=64) as builder:
    x = builder.parameter("x", global_ptr)
    n = builder.parameter("n", i32)
    factor = builder.parameter("factor", f32)
    index = block_id() * 64 + thread_id()
    address = x + index * f32.bytes
    when(index < n, lambda: store(address, load(address, f32) * factor))

values = np.arange(100, dtype=np.float32)
rocke.compile_kernel(builder.kernel).launch(2, values, len(values), 0.5)
assert (values == np.arange(100) / 2).all()
