"""Bundles: kernels and the rules that choose among them, as files that need no Python."""

from rocke._bundle._reader import Bundle, open_bundle
from rocke._bundle._writer import build_bundle

__all__ = ["Bundle", "build_bundle", "open_bundle"]
