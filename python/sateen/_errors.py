"""What is said of an op that Sateen lacks, and of a bad index."""

from ._native import Error


class Unsupported(Error):
    """A graph needs an op that Sateen lacks, and may not leave it to PyTorch."""

    __module__ = "sateen"


class OutOfRange(Error, IndexError):
    """An index is out of range. It is both of the classes that eager raises for that, depending on the op."""

    __module__ = "sateen"


class FallbackWarning(UserWarning):
    """Some ops of a graph run in PyTorch."""

    __module__ = "sateen"
