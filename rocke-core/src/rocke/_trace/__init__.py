"""Traces a kernel's function into a graph of tiles over named axes, which have no layouts yet.

`rocke.dsl` exports the vocabulary, and `rocke._expand` turns a graph into IR.
"""
