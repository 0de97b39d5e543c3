"""ATen's ops in terms of Sateen's: a rule for each that is kept whole, and decompositions for the rest."""

from . import adaptive, convolution, creation, indexing, layers, losses, norms, padding, pointwise, reductions, views  # noqa: F401
from .decompositions import check_one_hot, decompositions
from .overflow import refuse_overflow
from .rules import RULES, Op, specialize

__all__ = ["RULES", "Op", "check_one_hot", "decompositions", "refuse_overflow", "specialize"]
