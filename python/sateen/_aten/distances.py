"""Distances between rows. The differences are reduced as they are made, so they take no memory."""

import math

from .._native import Tensor
from .rules import Op, rule, static, widened


def _norms(differences: Tensor, order: float) -> Tensor:
    static(order)
    sizes = differences.abs()
    if order == 0:
        return sizes.ceil().minimum(1).sum([-1])
    if order == math.inf:
        return sizes.pad(-1, 0, 1, 0).max([-1])
    if order == 2:
        return (sizes * sizes).sum([-1]).sqrt()
    return sizes.sum([-1]) if order == 1 else sizes.pow(order).sum([-1]).pow(1 / order)


def _slopes(differences: Tensor, norms: Tensor, order: float) -> Tensor:
    """The derivatives of the norms, which are 0 wherever there is none."""
    static(order)
    sizes, signs = differences.abs(), differences.gt(0).convert(norms.dtype) - differences.lt(0).convert(norms.dtype)
    if order in (0, 1):
        return signs * order
    if order == math.inf:
        return sizes.eq(norms).select(signs, 0)
    slopes = differences / norms if order == 2 else signs * (sizes / norms).pow(order - 1)
    return (norms.eq(0) | sizes.eq(0)).select(0, slopes)


def _differences(x: Tensor, y: Tensor) -> Tensor:
    return widened(x).unsqueeze(-2) - widened(y).unsqueeze(-3)


@rule("_cdist_forward")
def between(op: Op, x: Tensor, y: Tensor, order: float, _mode: int | None) -> Tensor:
    return _norms(_differences(x, y), order)


@rule("_cdist_backward")
def between_backward(op: Op, gradient: Tensor, x: Tensor, y: Tensor, order: float, norms: Tensor) -> Tensor:
    slopes = _slopes(_differences(x, y), widened(norms).unsqueeze(-1), order)
    total = (slopes * widened(gradient).unsqueeze(-1)).sum([-2])
    # The result is traced with the shape of `x`, which may have been broadcast.
    extra = len(total.shape) - len(op.shape)
    repeated = [axis for axis, size in enumerate([1] * extra + op.shape) if size == 1]
    return total.sum(repeated).reshape(op.shape) if repeated else total


def _pairs_before(op: Op, x: Tensor, rows: Tensor) -> Tensor:
    """How many pairs have their first row before each of `rows`."""
    return rows * (op.tensor(x.shape[0], "i64") * 2 - 1 - rows) / 2


@rule("_pdist_forward")
def within(op: Op, x: Tensor, order: float = 2.0) -> Tensor:
    pairs = op.positions(op.shape[0])
    firsts = _pairs_before(op, x, op.positions(x.shape[0])).search_sorted(pairs, True) - 1
    seconds = pairs - _pairs_before(op, x, firsts) + firsts + 1
    return _norms(widened(x.gather(0, firsts)) - widened(x.gather(0, seconds)), order)


@rule("_pdist_backward")
def within_backward(op: Op, gradient: Tensor, x: Tensor, order: float, norms: Tensor) -> Tensor:
    rows, columns = (op.positions(x.shape[0], axis, 2) for axis in range(2))
    firsts, seconds = rows.minimum(columns), rows.maximum(columns)
    # Position 0 is a spare one, for a row's distance to itself.
    pairs = rows.eq(columns).select(0, _pairs_before(op, x, firsts) + seconds - firsts)
    gradient, norms = (each.pad(0, 1, 0, 0).gather(0, pairs) for each in (gradient, norms))
    return between_backward(op, gradient, x, x, order, norms)
