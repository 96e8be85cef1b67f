"""Attention's backward pass: the family `attention_backward`. `_terms` has the equations."""
