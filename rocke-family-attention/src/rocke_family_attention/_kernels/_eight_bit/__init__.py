"""The kernels that prepare operands for int8 and fp8 products."""
