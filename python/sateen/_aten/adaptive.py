"""Adaptive pools, with their gradients. Each bin gathers its own elements, so the work is linear in the sizes."""

from .._native import Combine, Pool, Tensor
from .._sizes import Size, product, smaller
from .rules import Op, rule, widened


def _quotient(size: Size, count: Size) -> int | None:
    """The length of every bin, if the bins do not overlap."""
    return size // count if isinstance(size, int) and isinstance(count, int) and size % count == 0 else None


def _bins(op: Op, size: Size, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """With a row for each bin: the positions that it holds, whether each is more than a repeat of the last to fill the
    row, and their number."""
    bins = op.positions(count, 0, 2)
    starts, ends = bins * size / count, ((bins + 1) * size + (count - 1)) / count
    positions = starts + op.positions(smaller((size + count - 1) // count + 1, size), 1, 2)
    return positions.minimum(ends - 1), positions.lt(ends), ends - starts


def _sums(op: Op, x: Tensor, axis: int, count: Size) -> Tensor:
    """The sum of each of `count` bins along a negative axis."""
    if length := _quotient(x.shape[axis], count):
        return x.windows(axis, length, length, 1).sum([-1])
    positions, is_held, _ = _bins(op, x.shape[axis], count)
    return is_held.reshape(is_held.shape + [1] * ~axis).select(x.gather(axis, positions), 0).sum([axis])


def _per_element(op: Op, sums: Tensor, axis: int, size: Size) -> Tensor:
    """Divides what each bin of `size` positions has along a negative axis by that bin's length."""
    count = sums.shape[axis]
    if length := _quotient(size, count):
        return sums / length
    return sums / _bins(op, size, count)[2].convert(sums.dtype).reshape([count] + [1] * ~axis)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def average(op: Op, x: Tensor, counts: list[Size]) -> Tensor:
    x = widened(x)
    for axis in range(-len(counts), 0):
        x = _per_element(op, _sums(op, x, axis, op.shape[axis]), axis, x.shape[axis])
    return x


def _joined(x: Tensor, rank: int) -> Tensor:
    return x.reshape([*x.shape[:-rank], product(x.shape[-rank:])])


def _pooling(rank: int) -> None:
    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def average_backward(op: Op, gradient: Tensor, x: Tensor) -> Tensor:
        gradient = widened(gradient)
        for axis in range(-rank, 0):
            size, shape = x.shape[axis], gradient.shape
            gradient = _per_element(op, gradient, axis, size)
            if length := _quotient(size, shape[axis]):
                outer, inner = shape[:axis], shape[len(shape) + axis + 1 :]
                gradient = gradient.unsqueeze(axis).broadcast([*outer, shape[axis], length, *inner])
                gradient = gradient.reshape([*outer, size, *inner])
            else:
                # The bins that hold a position are those that the position would hold, were it a bin of them.
                gradient = _sums(op, gradient, axis, size)
        return gradient

    @rule(f"adaptive_max_pool{rank}d")
    def largest(op: Op, x: Tensor, _counts: list[Size]) -> tuple[Tensor, Tensor]:
        sizes = list(zip(x.shape[-rank:], op.shape[-rank:], strict=True))
        lengths = [_quotient(size, count) or 0 for size, count in sizes]
        if all(lengths):
            pool = Pool(lengths, lengths, [0] * rank, [1] * rank, False, True)
            return x.max_pool(pool), x.argmax_pool(pool)
        # There is an axis for the bins along each pooled axis, and then one within them for each.
        positions = op.tensor(0, "i64")
        for axis, (size, count) in enumerate(sizes):
            held = _bins(op, size, count)[0]
            shape = [{axis: count, rank + axis: held.shape[1]}.get(other, 1) for other in range(2 * rank)]
            positions = positions * size + held.reshape(shape)
        within, elements = list(range(-rank, 0)), _joined(x, rank).gather(-1, positions)
        best = elements.max(within, True)
        # As in PyTorch, the position is that of the first largest element or of the last NaN.
        least = elements.ne(elements).select(~positions, elements.eq(best).select(positions, 2**63 - 1)).min(within)
        return best.reshape(op.shape), least.maximum(~least)

    @rule(f"adaptive_max_pool{rank}d_backward")
    def largest_backward(op: Op, gradient: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        zeros = op.tensor(0, gradient.dtype).broadcast(_joined(x, rank).shape)
        return zeros.scatter(-1, _joined(positions, rank), _joined(gradient, rank), Combine.Add).reshape(op.shape)


_pooling(2)
_pooling(3)
