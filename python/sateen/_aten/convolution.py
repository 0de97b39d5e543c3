"""Convolution and pooling, with their gradients."""

from collections.abc import Sequence

from .._native import Combine, Pool, Tensor
from .._sizes import Size, product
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

    # With the batch as the channels, the coarser of the two tensors is a kernel that slides over the finer.
    fine, coarse = (gradient, x) if transposed else (x, gradient)
    batch, channels, *extent = fine.shape
    fine = fine.reshape([batch, groups, channels // groups, *extent]).swap_axes(0, 2)
    fine = fine.reshape([channels // groups, groups * batch, *extent])
    of_weights = fine.convolve(coarse.swap_axes(0, 1), dilation, padding, stride, groups, None).swap_axes(0, 1)
    return of_x, _cropped(of_weights, weights.shape[2:]), gradient.sum([0, *range(2, rank + 2)])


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
    def largest_backward(op: Op, gradient: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
        def joined(tensor: Tensor) -> Tensor:
            return tensor.reshape([*tensor.shape[:-rank], product(tensor.shape[-rank:])])

        zeros = op.tensor(0, gradient.dtype).broadcast(joined(x).shape)
        return zeros.scatter(-1, joined(rest[-1]), joined(gradient), Combine.Add).reshape(op.shape)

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
        shares = (gradient * share).reshape([product(x.shape[:-rank]), 1, *gradient.shape[-rank:]])
        spread = shares.convolve(ones.broadcast([1, 1, *_each(size, rank)]), stride or size, [0], [1], 1, [0] * rank)
        for axis, length, pad in zip(range(-rank, 0), extent, _each(padding, rank), strict=True):
            spread = spread.pad(axis, -pad, length + pad - spread.shape[axis], 0)
        return spread.reshape(op.shape)


_pooling(2)
_pooling(3)
