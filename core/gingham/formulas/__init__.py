"""Ops written in index notation, lowered onto views, reductions and contractions."""

from gingham.formulas.binding import formula

__all__ = ["formula"]
