"""Sorts and searches, and what follows from them: order statistics, histograms and sampling."""

import math

import torch

from .._errors import Unsupported
from .._examples import dtype_name, is_empty
from .._native import Combine, Dim, Tensor
from .._sizes import Size, product
from .creation import seed_of
from .rules import Op, Value, is_float, rule, widened, with_axis

Found = tuple[Tensor, Tensor]


def _flat(x: Tensor) -> Tensor:
    return x.reshape([product(x.shape)])


def _found(op: Op, x: Tensor, axis: int, positions: Tensor) -> Found:
    """The elements at some positions and those positions, both in the result's shape."""
    return x.gather_along(axis, positions).reshape(op.shape), positions.reshape(op.shape)


@rule("sort")
def sort(op: Op, x: Tensor, axis: int = -1, descending: bool = False) -> Found:
    return _found(op, with_axis(x), axis, with_axis(x).argsort(axis, descending))


@rule("sort.stable")
def stable_sort(op: Op, x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Found:
    return sort(op, x, dim, descending)


@rule("topk")
def top(op: Op, x: Tensor, count: Size, axis: int = -1, largest: bool = True, _sorted: bool = True) -> Found:
    return _found(op, with_axis(x), axis, with_axis(x).argsort(axis, largest, count if x.shape else 1))


@rule("kthvalue")
def kth(op: Op, x: Tensor, k: Size, axis: int = -1, _keep: bool = False) -> Found:
    return _found(op, with_axis(x), axis, with_axis(x).argsort(axis, False, k).narrow(axis, k - 1, 1))


def _median(name: str, skips_nan: bool) -> None:
    @rule(f"{name}.dim")
    def along(op: Op, x: Tensor, axis: int, _keep: bool = False) -> Found:
        """The lower of two middle elements. NaNs are sorted last, so the first of them follows the numbers."""
        x = with_axis(x)
        length = op.tensor(x.shape[axis], "i64")
        numbers = x.eq(x).convert("i64").sum([axis], True)
        middle = (numbers.eq(0).select(length, numbers) - 1) / 2
        rank = middle if skips_nan else numbers.lt(length).select(numbers, middle)
        return _found(op, x, axis, x.argsort(axis, False).gather_along(axis, rank))

    @rule(name)
    def whole(op: Op, x: Tensor) -> Tensor:
        if not is_empty(op.given(0)):
            return along(op, _flat(x), 0)[0]
        if not is_float(x.dtype):
            raise Unsupported("a median of no integers")
        return op.tensor(math.nan, x.dtype)


_median("median", False)
_median("nanmedian", True)


@rule("mode")
def mode(op: Op, x: Tensor, axis: int = -1, _keep: bool = False) -> Found:
    """The last occurrence of the least of the commonest elements."""
    x = with_axis(x)
    order = x.argsort(axis, False)
    ordered = x.gather_along(axis, order)
    ranks = op.positions(x.shape[axis], axis, len(x.shape))
    starts = ordered.ne(ordered.pad(axis, 1, -1, op.tensor(0, x.dtype))).select(ranks, 0).cummax(axis)
    return _found(op, x, axis, order.gather_along(axis, (ranks - starts).argmax([axis], True)))


def _search(op: Op, boundaries: Tensor, values: Value, right: bool) -> Tensor:
    given = [op.given(position) for position in range(2)]
    given = [{torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(it), it) for it in given]
    dtype = dtype_name(torch.result_type(*given))
    return boundaries.convert(dtype).search_sorted(op.tensor(values, dtype), right)


@rule("searchsorted.Tensor searchsorted.Scalar")
def search(
    op: Op,
    boundaries: Tensor,
    values: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None:
        positions = sorter.in_range(boundaries.shape[-1], False, "searchsorted has a sorter out of range")
        boundaries = boundaries.gather_along(-1, positions)
    return _search(op, boundaries, values, right or side == "right")


@rule("bucketize.Tensor bucketize.Scalar")
def bucketize(op: Op, values: Value, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _search(op, boundaries, values, right)


@rule("repeat_interleave.Tensor")
def repeated_positions(op: Op, repeats: Tensor, *, output_size: Size | None = None) -> Tensor:
    repeats = repeats.convert("i64")
    repeats = repeats.asserting(repeats.ge(0), "repeat_interleave has a negative count")
    is_whole = repeats.sum([0]).eq(op.shape[0])
    positions = repeats.cumsum(0).search_sorted(op.positions(op.shape[0]), True)
    return positions.asserting(is_whole, "repeat_interleave has counts that do not add up to output_size")


@rule("nonzero_static")
def nonzero(op: Op, x: Tensor, *, size: Size, fill_value: Value = -1) -> Tensor:
    counts = _flat(x).convert("i1").convert("i64").cumsum(0)
    found = counts.search_sorted(op.positions(op.shape[0], 0, 2), True)
    axes = [found / product(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape)]
    return found.lt(counts.shape[0]).select(Tensor.concat(axes, 1), op.tensor(fill_value, "i64"))


@rule("histc")
def histogram(op: Op, x: Tensor, _bins: Size = 100, least: Value = 0, most: Value = 0) -> Tensor:
    x, bins = widened(_flat(x if is_float(x.dtype) else x.convert("i64"))), op.shape[0]
    low, high = op.tensor(least, x.dtype), op.tensor(most, x.dtype)
    may_be_equal = isinstance(least, Tensor | Dim) or isinstance(most, Tensor | Dim) or least == most
    if may_be_equal and not is_empty(op.given(0)):
        is_open = low.eq(high)
        low, high = is_open.select(x.min([0]), low), is_open.select(x.max([0]), high)
    is_point = low.eq(high).convert(x.dtype)
    low, high = low - is_point, high + is_point
    span = high - low
    span = span.asserting(span.gt(0) & (span - span).eq(0), "histc has a range that is empty or not finite")
    is_inside = x.ge(low) & x.le(high)
    positions = ((x - low) * op.tensor(bins, x.dtype) / span).convert("i64").maximum(0).minimum(bins - 1)
    return op.tensor(0, "i64").broadcast([bins]).scatter(0, positions, is_inside.convert("i64"), Combine.Add)


def _fractions(op: Op, shape: list[Size], dtype: str) -> Tensor:
    """Random numbers strictly between 0 and 1, which are as finely spaced near 0 as the type allows."""
    bits = seed_of(op).philox(op.positions(product(shape)).reshape(shape)) & (2**63 - 1) | 1
    return (bits.convert(dtype) * 2.0**-63).minimum(1 - 2.0 ** (-53 if dtype == "f64" else -24))


@rule("multinomial")
def multinomial(op: Op, weights: Tensor, _count: Size, replacement: bool = False, **_generator: object) -> Tensor:
    weights, count = widened(weights), op.shape[-1]
    is_valid = weights.ge(0) & weights.lt(math.inf)
    weights = weights.asserting(is_valid, "multinomial has a probability that is negative, infinite or NaN")
    if replacement or count == 1:
        totals = weights.convert("f64").cumsum(-1)
        total = totals.narrow(-1, weights.shape[-1] - 1, 1)
        drawn = totals.search_sorted(_fractions(op, op.shape, "f64") * total, True)
    else:
        # Each category waits an exponential time at its own rate, and they are drawn in the order in which they end.
        scores = weights.log() - (-(-_fractions(op, weights.shape, weights.dtype)).log1p()).log()
        drawn = scores.argsort(-1, True, count)
        total = weights.max([-1], True)
    return drawn.asserting(total.gt(0), "multinomial has probabilities that add up to 0")
