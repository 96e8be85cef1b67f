"""Grouped GEMM: a batched GEMM whose products share A and C, and take their rows in turn."""
