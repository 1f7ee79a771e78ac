"""Updates, results and dense multilinear algebra, shared by every model."""

from thinstream.algebra.results import CP, SVD, Tucker
from thinstream.algebra.updates import Events, Outer

__all__ = ["CP", "SVD", "Events", "Outer", "Tucker"]
