"""Operators that only move elements, of any type: embedding and permutation."""
