"""The ops on groups of rows: embedding bags with their gradients, and the grouped matmul of mixtures of experts."""

import math

from .._errors import Unsupported
from .._examples import example
from .._native import Combine, Tensor
from .._sizes import Size, product
from .rules import Op, Value, rule, static, wide, widened

SUM, MEAN, MAX = range(3)


def _checked(indices: Tensor, rows: Size) -> Tensor:
    return indices.in_range(rows, False, "embedding_bag has an index out of range for axis 0")


def _bags_of(op: Op, indices: Tensor, offsets: Tensor, bags: Size, padding: int) -> tuple[Tensor, Tensor]:
    """A column with the bag of each index, and one that says if it counts: it is no padding, nor after the last bag."""
    numbers = offsets.convert("i64").search_sorted(op.positions(indices.shape[0], 0, 2), True) - 1
    return numbers.minimum(bags - 1).maximum(0), numbers.lt(bags) & indices.unsqueeze(1).ne(padding)


@rule("_embedding_bag _embedding_bag_forward_only", specialized=True)
def embedding_bag(
    op: Op,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales_gradient: bool = False,
    mode: int = SUM,
    _sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Tensor]:
    """The bags, and for the backward pass the bag of each index, their sizes, and the rows that hold the maxima."""
    static(mode, padding)
    bags, count = op.shape[0], indices.shape[0]
    indices, offsets = _checked(indices, table.shape[0]), offsets.convert("i64")
    ends = offsets.pad(0, -1, 0 if has_last_offset else 1, op.tensor(count, "i64")) if offsets.shape != [0] else offsets
    starts = offsets.narrow(0, 0, bags)
    is_sound = (starts.eq(0) | op.positions(bags).gt(0)) & starts.le(ends) & ends.le(count)
    ends = ends.asserting(is_sound, "embedding_bag needs offsets that ascend from 0 to at most the number of indices")
    numbers, counts = _bags_of(op, indices, ends.pad(0, 1, 0, 0), bags, padding)
    zeros, sizes, best = op.tensor(0, wide(table.dtype)).broadcast(op.shape), ends - starts, op.tensor(0, "i64")
    if padding >= 0 and count != 0 and bags != 0:
        sizes = best.broadcast([bags, 1]).scatter(0, numbers, counts.convert("i64"), Combine.Add).reshape([bags])

    if count == 0 or bags == 0:
        result = zeros
    elif mode == MAX:
        result, best = _maxima(op, table, indices, numbers, counts)
    elif padding < 0:
        result = table.embedding_bag(indices, ends, mode == MEAN, weights)
    else:
        # A weight of 0 would not hide an infinity in the padding's row.
        rows = widened(table.gather(0, indices))
        rows = rows if weights is None else rows * widened(weights).unsqueeze(1)
        result = zeros.scatter(0, numbers, counts.select(rows, 0), Combine.Add)
        result = result / sizes.maximum(1).unsqueeze(1).convert(result.dtype) if mode == MEAN else result

    # Which of these PyTorch leaves empty, or one longer, depends on the device and the mode.
    traced = [[op.size(size) for size in part.shape] for part in example(op.node)]
    numbers, sizes = numbers.reshape([count]).narrow(0, 0, traced[1][0]), sizes.pad(0, 0, traced[2][0] - bags, 0)
    return [result, numbers, sizes, best]


def _maxima(op: Op, table: Tensor, indices: Tensor, numbers: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The first largest element in each column of each bag, and its row. As in eager, only a leading NaN counts."""
    count = indices.shape[0]
    nowhere, positions = op.tensor(count, "i64"), op.positions(count, 0, 2)
    rows = table.gather(0, indices)
    rivals = (counts & rows.eq(rows)).select(rows, -math.inf)
    best = op.tensor(-math.inf, rows.dtype).broadcast(op.shape).scatter(0, numbers, rivals, Combine.Max)
    firsts = nowhere.broadcast([op.shape[0], 1]).scatter(0, numbers, counts.select(positions, nowhere), Combine.Min)
    numbers_flat = numbers.reshape([count])
    wins = rows.eq(best.gather(0, numbers_flat)) | (rows.ne(rows) & positions.eq(firsts.gather(0, numbers_flat)))
    winners = nowhere.broadcast(op.shape).scatter(0, numbers, (counts & wins).select(positions, nowhere), Combine.Min)
    exists = winners.lt(nowhere)
    winners = exists.select(winners, 0)
    return exists.select(rows.gather_along(0, winners), 0), exists.select(indices.gather(0, winners), 0)


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    op: Op,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    sizes: Tensor,
    best: Tensor,
    _rows: Size,
    scales_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    static(mode, padding)
    if sparse or scales_gradient:
        raise Unsupported("a sparse gradient" if sparse else "scale_grad_by_freq")
    bags, zeros = gradient.shape[0], op.tensor(0, op.dtype).broadcast(op.shape)
    if bags == 0 or indices.shape == [0]:
        return zeros
    sizes = sizes.narrow(0, 0, bags).unsqueeze(1)
    if mode == MAX:
        return zeros.scatter(0, best, sizes.gt(0).select(gradient, 0), Combine.Add)
    numbers, counts = _bags_of(op, indices, offsets, bags, padding)
    gradient = widened(gradient)
    gradient = gradient / sizes.maximum(1).convert(gradient.dtype) if mode == MEAN else gradient
    rows = gradient.gather(0, numbers.reshape(indices.shape))
    rows = rows if weights is None else rows * widened(weights).unsqueeze(1)
    positions = _checked(indices, op.shape[0]).unsqueeze(1)
    return zeros.scatter(0, positions, counts.select(rows, 0).convert(op.dtype), Combine.Add)


@rule("_embedding_bag_per_sample_weights_backward")
def weights_backward(
    op: Op,
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _mode: int,
    padding: int = -1,
) -> Tensor:
    static(padding)
    if gradient.shape[0] == 0:
        return op.tensor(0, op.dtype)
    numbers, counts = _bags_of(op, indices, offsets, gradient.shape[0], padding)
    rows = widened(table.gather(0, _checked(indices, table.shape[0])))
    products = rows * widened(gradient.gather(0, numbers.reshape(indices.shape)))
    return counts.reshape(indices.shape).select(products.sum([1]), 0)


@rule("embedding_renorm")
def renormalized(op: Op, table: Tensor, indices: Tensor, most: Value, order: float) -> Tensor:
    static(order)
    if order <= 0:
        raise Unsupported("a norm whose order is not positive")
    indices = indices.reshape([product(indices.shape)])
    rows = widened(table.gather(0, indices))
    norms = rows.abs().max([1], True) if order == math.inf else rows.abs().pow(order).sum([1], True).pow(1 / order)
    most = op.tensor(most, rows.dtype)
    rows = norms.gt(most).select(rows * (most / (norms + 1e-7)), rows)
    return table.scatter(0, indices.unsqueeze(1), rows.convert(table.dtype), Combine.Set)


@rule("_grouped_mm")
def grouped_matmul(
    op: Op, x: Tensor, y: Tensor, ends: Tensor | None = None, bias: Tensor | None = None, _dtype: object = None
) -> Tensor:
    if bias is not None:
        raise Unsupported("a bias")
    x, y = x.convert(op.dtype), y.convert(op.dtype)
    if ends is None:
        return x.matmul(y)
    if len(x.shape) == 2:
        return x.grouped_matmul(y, ends)
    # The groups divide the columns, which are the rows of the transposed product.
    return y.swap_axes(0, 1).grouped_matmul(x.swap_axes(1, 2), ends).swap_axes(0, 1)
