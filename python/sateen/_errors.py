"""What is said of an op that Sateen lacks."""

from ._native import Error


class Unsupported(Error):
    """A graph needs an op that Sateen lacks, and may not leave it to PyTorch."""

    __module__ = "sateen"


class FallbackWarning(UserWarning):
    """Some ops of a graph run in PyTorch."""

    __module__ = "sateen"
