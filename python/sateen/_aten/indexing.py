"""Gathers and scatters. An index out of range is an error wherever it is one in PyTorch."""

import math
from collections.abc import Callable

from .._errors import Unsupported
from .._examples import is_empty
from .._native import Combine, Tensor
from .._sizes import Size, product
from .rules import Op, Value, is_float, rule, with_axis
from .views import restored

COMBINE = {
    None: Combine.Set,
    "add": Combine.Add,
    "sum": Combine.Add,
    "mean": Combine.Add,
    "multiply": Combine.Mul,
    "prod": Combine.Mul,
    "amax": Combine.Max,
    "amin": Combine.Min,
}


def _unwrapped(indices: Tensor) -> Tensor:
    """For the ops in which a negative index does not count from the end: one that is out of range instead."""
    indices = indices.convert("i64")
    return indices.lt(0).select(2**63 - 1, indices)


@rule("embedding")
def embedding(op: Op, table: Tensor, indices: Tensor, *_gradient: object) -> Tensor:
    return table.gather(0, _unwrapped(indices))


@rule("index_select")
def index_select(op: Op, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return with_axis(x).gather(axis, _unwrapped(with_axis(indices))).reshape(op.shape)


def _short_axes(op: Op, axis: int) -> dict[int, Size]:
    """The other axes on which the indices, which are argument 2, may be shorter than argument 0."""
    pairs = enumerate(zip(op.shape_of(0), op.shape_of(2), strict=False))
    return {other: count for other, (size, count) in pairs if other != axis % op.given(0).dim() and size != count}


@rule("gather")
def gather(op: Op, x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    for other, count in _short_axes(op, axis).items():
        x = x.narrow(other, 0, count)
    gathered = with_axis(x).gather_along(axis, _unwrapped(with_axis(indices)))
    return gathered if indices.shape else gathered.reshape([])


def _changed_in_part(x: Tensor, counts: list[tuple[int, Size]], change: Callable[[Tensor], Tensor]) -> Tensor:
    if not counts:
        return change(x)
    axis, count = counts[0]
    return x.update(axis, 0, _changed_in_part(x.narrow(axis, 0, count), counts[1:], change))


def _identity(op: Op, reduce: str | None, dtype: str) -> Tensor:
    if reduce not in ("amax", "amin"):
        return op.tensor(int(reduce == "prod"), dtype)
    # A float saturates as an integer.
    extreme = op.tensor(-math.inf if reduce == "amax" else math.inf, "f32").convert(dtype)
    return op.tensor(reduce == "amin", dtype) if dtype == "i1" else extreme


def _reduced(
    op: Op, x: Tensor, axis: int, indices: Tensor, values: Tensor, reduce: str | None, with_own: bool
) -> Tensor:
    if not with_own:
        x = x.scatter(axis, indices, _identity(op, reduce, x.dtype).broadcast(values.shape), Combine.Set)
    result = x.scatter(axis, indices, values, COMBINE[reduce])
    if reduce != "mean":
        return result
    if not is_float(x.dtype):
        raise Unsupported("a mean of integers")
    start, ones = op.tensor(int(with_own), "i64").broadcast(x.shape), op.tensor(1, "i64").broadcast(values.shape)
    return result / start.scatter(axis, indices, ones, Combine.Add).maximum(1).convert(x.dtype)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    op: Op,
    x: Tensor,
    axis: int,
    indices: Tensor,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Tensor:
    if is_empty(op.given(2)):
        return x
    indices, values = _unwrapped(with_axis(indices)), op.tensor(source, x.dtype)
    if values.shape and op.given(2).dim():
        for other, (size, count) in enumerate(zip(op.shape_of(3), op.shape_of(2), strict=True)):
            values = values if size == count else values.narrow(other, 0, count)
    elif values.shape:
        values = values.narrow(0, 0, 1)
    values = values.broadcast(indices.shape)
    change = lambda part: _reduced(op, part, axis, indices, values, reduce, include_self)  # noqa: E731
    result = _changed_in_part(with_axis(x), list(_short_axes(op, axis).items()), change)
    return result if x.shape else result.reshape([])


@rule("scatter_add")
def scatter_add(op: Op, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(op, x, axis, indices, source, "add")


def _along(indices: Tensor, axis: int, rank: int) -> Tensor:
    return indices.reshape([product(indices.shape) if other == axis % rank else 1 for other in range(rank)])


@rule("index_reduce")
def index_reduce(
    op: Op, x: Tensor, axis: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    indices = _along(_unwrapped(indices), axis, max(len(x.shape), 1))
    return _reduced(op, with_axis(x), axis, indices, with_axis(source), reduce, include_self).reshape(op.shape)


class _Indexing:
    """`x[indices]` as one tensor of `positions` along one `axis` of `joined`, which is `x` with its axes in `order`."""

    def __init__(self, x: Tensor, indices: list[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in ("i1", "ui8") for index in given.values()):
            raise Unsupported("a mask as an index")
        axes, others = list(given), [axis for axis in range(len(x.shape)) if axis not in given]
        # Indexed axes that are not neighbours go to the front.
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.order = others[: self.axis] + axes + others[self.axis :]
        self.before, self.after = (
            [x.shape[axis] for axis in part] for part in (others[: self.axis], others[self.axis :])
        )
        self.joined, self.positions = x, given[axes[0]]
        if len(axes) > 1:
            sizes = [x.shape[axis] for axis in axes]
            self.joined = x.transpose(self.order).reshape([*self.before, product(sizes), *self.after])
            self.positions = Tensor.ravel_index([index.convert("i64") for index in given.values()], sizes)


@rule("index.Tensor _unsafe_index.Tensor")
def index(op: Op, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    indexing = _Indexing(x, indices)
    return indexing.joined.gather(indexing.axis, indexing.positions)


@rule("index_put _unsafe_index_put")
def index_put(op: Op, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    values = values.convert(x.dtype)
    *skipped, mask = indices
    if mask is not None and mask.dtype == "i1" and not any(skipped) and product(values.shape) == 1:
        value, trailing = values.reshape([]), len(x.shape) - len(skipped) - len(mask.shape)
        return mask.reshape(mask.shape + [1] * trailing).select(x + value if accumulate else value, x)
    at = _Indexing(x, indices)
    shape = [*at.before, *at.positions.shape, *at.after]
    values = values.reshape(values.shape[max(len(values.shape) - len(shape), 0) :]).broadcast(shape)
    values = values.reshape([*at.before, product(at.positions.shape), *at.after])
    positions = _along(at.positions, at.axis, len(values.shape))
    changed = at.joined.scatter(at.axis, positions, values, Combine.Add if accumulate else Combine.Set)
    return changed if at.joined is x else restored(changed, x, at.order)


@rule("masked_scatter")
def masked_scatter(op: Op, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (whole.broadcast(op.shape).reshape([product(op.shape)]) for whole in (x, mask))
    # Position 0 is a spare one, for the elements that keep their value.
    elements = source.reshape([product(source.shape)]).pad(0, 1, 0, op.tensor(0, source.dtype))
    taken = elements.gather(0, mask.select(mask.convert("i64").cumsum(0), 0))
    return mask.select(taken, x).reshape(op.shape)
