"""What users call, a module for each topic."""
