"""What is right: the float64 reference, and the cases that every target must pass."""
