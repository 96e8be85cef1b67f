"""The kernels of the family `attention_backward`. `_equations` says what they compute."""
