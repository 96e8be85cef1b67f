"""The last stage: finds devices, reads users' arrays, and launches compiled kernels on them."""
