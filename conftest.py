"""Settings that only save time, in every distribution's tests."""

import gc
import os


def pytest_configure():
    """The variables reach the processes that start later, such as xdist's workers."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on others' cores
    os.environ.setdefault("MALLOC_TOP_PAD_", str(64 << 20))  # or each compile faults its heap in
    gc.set_threshold(50_000)  # a kernel's IR is many objects, which all survive
