"""The device code. The modules here are the parts that the kernels in the folders share."""
