"""Compiling ahead: into the cache, or into a bundle of kernels and rules that needs no Python."""

from rocke._bundle._reader import Bundle, open_bundle
from rocke._bundle._warm import warm_up
from rocke._bundle._writer import build_bundle

__all__ = ["Bundle", "build_bundle", "open_bundle", "warm_up"]
