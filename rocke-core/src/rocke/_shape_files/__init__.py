"""Reads a file of shapes as requests, for tuning, bundling and warming up."""

from rocke._shape_files._reader import read_shapes

__all__ = ["read_shapes"]
