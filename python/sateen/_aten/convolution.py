"""Convolution and pooling, with their gradients."""

from collections.abc import Sequence

from .._native import Pool, Tensor
from .._sizes import Size
from .rules import Op, rule, static, widened


def _each(values: Sequence[int], rank: int) -> list[int]:
    """One entry stands for every axis."""
    static(values)
    return list(values) * rank if len(values) == 1 else list(values)


def _cropped(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    for axis, size in enumerate(sizes, len(x.shape) - len(sizes)):
        x = x.narrow(axis, 0, size)
    return x


@rule("convolution", specialized=True)
def convolution(
    op: Op,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    static(stride, padding, dilation, groups)
    rank = len(x.shape) - 2
    if bias is not None:
        # The sums are rounded once, after the bias. The compiler still multiplies half-precision factors as they are.
        x, weights = widened(x), widened(weights)
    result = x.convolve(weights, stride, padding, dilation, groups, _each(output_padding, rank) if transposed else None)
    return result if bias is None else result + bias.convert(x.dtype).reshape(bias.shape + [1] * rank)


@rule("convolution_backward")
def convolution_backward(
    op: Op,
    gradient: Tensor,
    x: Tensor,
    weights: Tensor,
    _bias_shape: object,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: object,
    groups: int,
    _wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    static(groups)
    rank = len(x.shape) - 2
    stride, padding, dilation = (_each(values, rank) for values in (stride, padding, dilation))
    if transposed:
        of_x = _cropped(gradient.convolve(weights, stride, padding, dilation, groups, None), x.shape[2:])
    else:
        axes = zip(x.shape[2:], gradient.shape[2:], weights.shape[2:], stride, padding, dilation, strict=True)
        unread = [
            size + 2 * pad - (count - 1) * step - (taps - 1) * gap - 1 for size, count, taps, step, pad, gap in axes
        ]
        of_x = gradient.convolve(weights, stride, padding, dilation, groups, unread)

    fine, coarse = (gradient, x) if transposed else (x, gradient)
    of_weights = fine.convolve_weights(coarse, weights.shape[2:], stride, padding, dilation, groups)
    return of_x, of_weights, gradient.sum([0, *range(2, rank + 2)])


@rule("im2col", specialized=True)
def unfold(op: Op, x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    first = len(x.shape) - 2
    for axis, taps, gap, pad, step in zip(
        (first, first + 1), *(_each(values, 2) for values in (size, dilation, padding, stride)), strict=True
    ):
        x = x.pad(axis, pad, pad, 0).windows(axis, taps, step, gap)
    return x.swap_axes(-4, -2).swap_axes(-3, -1).reshape(op.shape)


@rule("col2im", specialized=True)
def fold(
    op: Op, x: Tensor, lengths: list[Size], size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    size, dilation, padding, stride = (_each(values, 2) for values in (size, dilation, padding, stride))
    axes = zip(op.shape[-2:], size, dilation, padding, stride, strict=True)
    counts = [(length + 2 * pad - (taps - 1) * gap - 1 + step) // step for length, taps, gap, pad, step in axes]
    windows = x.reshape([*op.shape[:-2], *size, *counts]).swap_axes(-4, -2).swap_axes(-3, -1)
    return _summed(windows).fold(len(op.shape) - 2, op.shape[-2:], stride, padding, dilation)


@rule("unfold_backward", specialized=True)
def unfold_backward(op: Op, gradient: Tensor, _shape: object, axis: int, _size: Size, step: int) -> Tensor:
    static(step)
    if not op.shape:
        return gradient.sum([0])
    return _summed(gradient).fold(axis % len(op.shape), [op.shape[axis]], [step], [0], [1])


def _summed(x: Tensor) -> Tensor:
    """`x` in a type that can be added up."""
    return x.convert("i32") if x.dtype == "i1" else x


def _pool(
    rank: int,
    size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil: bool = False,
    counts_padding: bool = True,
) -> Pool:
    stride = _each(stride or size, rank)
    return Pool(_each(size, rank), stride, _each(padding, rank), _each(dilation, rank), ceil, counts_padding)


def _pooling(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices", specialized=True)
    def largest(op: Op, x: Tensor, *window: object) -> tuple[Tensor, Tensor]:
        pool = _pool(rank, *window)  # type: ignore[arg-type]
        return x.max_pool(pool), x.argmax_pool(pool)

    @rule(f"max_pool{rank}d_with_indices_backward")
    def largest_backward(
        op: Op,
        gradient: Tensor,
        x: Tensor,
        size: list[int],
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        _ceil: bool,
        chosen: Tensor,
    ) -> Tensor:
        size, stride, padding, dilation = (_each(values, rank) for values in (size, stride or size, padding, dilation))
        extent = x.shape[-rank:]
        # Each tap's flat position. One in the padding may equal another's, but the fold drops it.
        places = op.tensor(0, "i64")
        for axis, length in enumerate(extent):
            starts = op.positions(gradient.shape[axis - rank], axis, 2 * rank) * stride[axis] - padding[axis]
            places = places * length + starts + op.positions(size[axis], rank + axis, 2 * rank) * dilation[axis]
        gradient, chosen = (tensor.reshape(tensor.shape + [1] * rank) for tensor in (gradient, chosen))
        return chosen.eq(places).select(gradient, 0).fold(len(x.shape) - rank, extent, stride, padding, dilation)

    @rule(f"avg_pool{rank}d", specialized=True)
    def average(
        op: Op,
        x: Tensor,
        size: list[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        pool = _pool(rank, size, stride, padding, (1,), ceil, counts_padding)
        return x.avg_pool(pool) if divisor is None else widened(x).sum_pool(pool) / divisor

    @rule(f"avg_pool{rank}d_backward")
    def average_backward(
        op: Op,
        gradient: Tensor,
        x: Tensor,
        size: list[int],
        stride: list[int],
        padding: list[int],
        ceil: bool,
        *rest: object,
    ) -> Tensor:
        gradient, extent = widened(gradient), x.shape[-rank:]
        ones = op.tensor(1, gradient.dtype)
        image = ones.broadcast(extent)
        share = average(op, image, size, stride, padding, ceil, *rest)  # type: ignore[arg-type]
        share = share / image.sum_pool(_pool(rank, size, stride, padding, (1,), ceil))
        size = _each(size, rank)
        shares = (gradient * share).reshape(gradient.shape + [1] * rank).broadcast(gradient.shape + size)
        return shares.fold(len(x.shape) - rank, extent, stride or size, padding, [1])


_pooling(2)
_pooling(3)
