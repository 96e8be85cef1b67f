"""`rocke tune`: from a file of shapes, through a sweep of each one's specs, to a table."""
