"""Registers the families."""

from rocke.family import hooks

rocke_families, rocke_candidates = hooks()
