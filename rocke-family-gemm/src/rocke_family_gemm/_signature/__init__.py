"""What a call takes: the requests of GEMM and grouped GEMM, and how arrays bind to them."""
