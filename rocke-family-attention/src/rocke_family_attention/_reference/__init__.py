"""The float64 references, and the cases that every target must pass."""
