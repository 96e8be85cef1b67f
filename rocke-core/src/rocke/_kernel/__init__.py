"""`@rocke.kernel`: a family of one function, whose signature comes from its annotations."""

from rocke._kernel._kernel import Kernel, kernel

__all__ = ["Kernel", "kernel"]
