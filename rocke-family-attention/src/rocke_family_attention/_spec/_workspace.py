"""What lies where in the workspace."""

STATISTICS = "statistics"

PARTS = ("level", "delta", "peak")

RUN = 4
"""A sequence starts at a multiple of this, and is padded to one. Packed ones may lie in any order,
and have one row each, so each of their rows has room for a run."""
