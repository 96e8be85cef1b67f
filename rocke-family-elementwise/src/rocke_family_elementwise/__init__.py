"""Activations, rotary embedding, cache writes, gathers and permutations."""
