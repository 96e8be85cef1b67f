"""The second stage: from a spec's kernels to binaries, by lowering, a compiler and a cache."""

import time

IMPORTED_NS = time.time_ns()
"""When rocKE was imported. The cache does not trust a source file that has changed since."""
