"""Sateen for PyTorch: `torch.compile(model, backend="sateen")`, which needs no import, and `sateen.export`.

Importing it does not import PyTorch.
"""

from . import _native
from ._errors import FallbackWarning, OutOfRange, Unsupported
from ._export import export
from ._native import Error, kernels_compiled, synchronize

__all__ = ["Error", "FallbackWarning", "OutOfRange", "Unsupported", "export", "kernels_compiled", "synchronize"]
__version__ = _native.VERSION
