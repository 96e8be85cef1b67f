"""The second stage: from a spec's kernels to binaries, by lowering, a compiler and a cache."""
