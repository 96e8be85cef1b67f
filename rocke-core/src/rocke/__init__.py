"""rocKE: write GPU kernels in Python and ship them."""

from rocke._errors import ArgumentError, LaunchError, RockeError

__all__ = ["ArgumentError", "LaunchError", "RockeError"]
