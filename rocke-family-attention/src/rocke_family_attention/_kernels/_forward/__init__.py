"""The forward pass's kernels. `_tiled` is the one on the matrix units."""
