"""How a kernel is configured: a spec's fields, its legality on a target, and its traits."""
