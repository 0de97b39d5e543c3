"""Gathers and scatters. An index out of range is an error wherever it is one in PyTorch."""

import math
from collections.abc import Callable

from .._errors import Unsupported
from .._examples import is_empty
from .._native import Combine, Tensor
from .._sizes import Size, product
from .rules import Op, Value, is_float, rule, wide, widened, with_axis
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


def _positions(op: Op, indices: Tensor, x: Tensor, axis: int, *, wraps: bool = False) -> Tensor:
    """Indices into an axis of `x`. In most ops a negative one is an error, and does not count from the end."""
    sizes = x.shape or [1]
    name = op.node.target.overloadpacket.__name__
    message = f"{name} has an index out of range for axis {axis % len(sizes)}"
    return indices.in_range(sizes[axis], wraps, message)


@rule("embedding")
def embedding(op: Op, table: Tensor, indices: Tensor, *_gradient: object) -> Tensor:
    return table.gather(0, _positions(op, indices, table, 0))


@rule("index_select")
def index_select(op: Op, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return with_axis(x).gather(axis, _positions(op, with_axis(indices), x, axis)).reshape(op.shape)


def _short_axes(op: Op, axis: int) -> dict[int, Size]:
    """The other axes on which the indices, which are argument 2, may be shorter than argument 0."""
    pairs = enumerate(zip(op.shape_of(0), op.shape_of(2), strict=False))
    return {other: count for other, (size, count) in pairs if other != axis % op.given(0).dim() and size != count}


@rule("gather")
def gather(op: Op, x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    for other, count in _short_axes(op, axis).items():
        x = x.narrow(other, 0, count)
    gathered = with_axis(x).gather_along(axis, _positions(op, with_axis(indices), x, axis))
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
    if reduce == "mean":
        x, values = widened(x), widened(values)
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
    indices, values = _positions(op, with_axis(indices), x, axis), op.tensor(source, x.dtype)
    if values.shape and op.given(2).dim():
        for other, (size, count) in enumerate(zip(op.shape_of(3), op.shape_of(2), strict=True)):
            values = values if size == count else values.narrow(other, 0, count)
    elif values.shape:
        values = values.narrow(0, 0, 1)
    values = values.broadcast(indices.shape)
    change = lambda part: _reduced(op, part, axis, indices, values, reduce, include_self).convert(x.dtype)  # noqa: E731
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
    indices = _along(_positions(op, indices, x, axis), axis, max(len(x.shape), 1))
    result = _reduced(op, with_axis(x), axis, indices, with_axis(source), reduce, include_self)
    return result if x.shape else result.reshape([])


@rule("index_add")
def index_add(op: Op, x: Tensor, axis: int, indices: Tensor, source: Tensor, *, alpha: Value = 1) -> Tensor:
    if alpha != 1:
        source = (widened(source) * op.tensor(alpha, wide(x.dtype))).convert(x.dtype)
    return index_reduce(op, x, axis, indices, source, "add")


@rule("index_copy")
def index_copy(op: Op, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return _set_slices(x, axis, _positions(op, indices, x, axis), source)


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(op: Op, x: Tensor, axis: int, indices: Tensor, value: Value) -> Tensor:
    return _set_slices(x, axis, _positions(op, indices, x, axis, wraps=True), op.tensor(value, x.dtype))


def _set_slices(x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    shape = with_axis(x).shape
    shape[axis] = product(positions.shape)
    result = with_axis(x).scatter(axis, _along(positions, axis, len(shape)), values.broadcast(shape), Combine.Set)
    return result if x.shape else result.reshape([])


@rule("put")
def put(op: Op, x: Tensor, indices: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    x, indices, values = (given.reshape([product(given.shape)]) for given in (x, indices, values))
    positions = _positions(op, indices, x, 0, wraps=True)
    return x.scatter(0, positions, values, Combine.Add if accumulate else Combine.Set).reshape(op.shape)


@rule("max_unpool2d max_unpool3d")
def max_unpool(op: Op, x: Tensor, indices: Tensor, sizes: list[Size], *_pool: object) -> Tensor:
    planes = op.shape[: -len(sizes)]
    x, indices = (given.reshape([*planes, product(given.shape[len(planes) :])]) for given in (x, indices))
    zeros = op.tensor(0, x.dtype).broadcast([*planes, product(op.shape[len(planes) :])])
    return zeros.scatter(-1, _positions(op, indices, zeros, -1), x, Combine.Set).reshape(op.shape)


class _Indexing:
    """`x[indices]` as one tensor of `positions` along one `axis` of `joined`, which is `x` with its axes in `order`."""

    def __init__(self, op: Op, x: Tensor, indices: list[Tensor | None]) -> None:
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
        self.joined = x
        self.positions = _positions(op, given[axes[0]], x, axes[0], wraps=True)
        if len(axes) > 1:
            sizes = [x.shape[axis] for axis in axes]
            self.joined = x.transpose(self.order).reshape([*self.before, product(sizes), *self.after])
            for axis in axes[1:]:
                self.positions = self.positions * x.shape[axis] + _positions(op, given[axis], x, axis, wraps=True)


@rule("index.Tensor _unsafe_index.Tensor")
def index(op: Op, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    indexing = _Indexing(op, x, indices)
    return indexing.joined.gather(indexing.axis, indexing.positions)


@rule("index_put _unsafe_index_put")
def index_put(op: Op, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    values = values.convert(x.dtype)
    *skipped, mask = indices
    if mask is not None and mask.dtype == "i1" and not any(skipped) and product(values.shape) == 1:
        value, trailing = values.reshape([]), len(x.shape) - len(skipped) - len(mask.shape)
        return mask.reshape(mask.shape + [1] * trailing).select(x + value if accumulate else value, x)
    at = _Indexing(op, x, indices)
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
    positions = mask.select(mask.convert("i64").cumsum(0), 0)
    is_there = positions.lt(elements.shape[0])
    taken = elements.gather(0, positions.asserting(is_there, "masked_scatter has fewer values than its mask has ones"))
    return mask.select(taken, x).reshape(op.shape)
