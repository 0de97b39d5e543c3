"""Reductions and scans."""

import math
from collections.abc import Callable

from .._native import Tensor
from .._sizes import product
from .rules import Op, Value, rule, widened, with_axis

Axes = int | list[int] | None

# A row of `f32` whose squares add up to more than `LARGE` is divided by `UNIT`, and one below `SMALL` multiplied by it.
# In every case the squares of its differences, down to those of one ULP, are then normal and have a finite sum.
LARGE = 2.0**120
SMALL = 2.0**-40
UNIT = 2.0**80


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else axes
    return listed if listed and x.shape else list(range(len(x.shape)))


def _reduction(names: str, reduce: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @rule(names)
    def apply(op: Op, x: Tensor, axes: Axes = None, keep: bool = False, **_dtype: object) -> Tensor:
        x = op.tensor(x, op.dtype)
        return reduce(widened(x), _axes(x, axes), keep) if x.shape else x


_reduction("sum sum.dim_IntList", Tensor.sum)
_reduction("prod prod.dim_int", Tensor.prod)
_reduction("mean mean.dim", Tensor.mean)
_reduction("max amax", Tensor.max)
_reduction("min amin", Tensor.min)


@rule("prims::sum")
def sum_of_listed(op: Op, x: Tensor, axes: list[int] | None, **_dtype: object) -> Tensor:
    return x if axes == [] else op.tensor(x, op.dtype).sum(_axes(x, axes))


def _truth(names: str, reduce: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @rule(names)
    def apply(op: Op, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
        x = x.convert("i1")
        return reduce(x, _axes(x, axes), keep) if x.shape and axes != [] else x


_truth("any any.dim any.dims", Tensor.any)
_truth("all all.dim all.dims", Tensor.all)


def _best(
    name: str, value: Callable[..., Tensor], position: Callable[..., Tensor], scan: Callable[..., Tensor]
) -> None:
    @rule(f"arg{name}")
    def find(op: Op, x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
        if axis is None or not x.shape:
            return position(x.reshape([product(x.shape)]), [0])
        return position(x, [axis], keep)

    @rule(f"{name}.dim")
    def with_position(op: Op, x: Tensor, axis: int, keep: bool = False) -> tuple[Tensor, Tensor]:
        return value(x, [axis], keep) if x.shape else x, find(op, x, axis, keep)

    @rule(f"cum{name}")
    def so_far(op: Op, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        if not x.shape:
            return x, op.tensor(0, "i64")
        best = scan(x, axis)
        positions = op.positions(x.shape[axis], axis, len(x.shape))
        return best, (x.eq(best) | x.ne(x)).select(positions, 0).cummax(axis)


_best("max", Tensor.max, Tensor.argmax, Tensor.cummax)
_best("min", Tensor.min, Tensor.argmin, Tensor.cummin)


def _moments(op: Op, x: Tensor, axes: Axes, correction: Value | None) -> tuple[Tensor, Tensor, Tensor]:
    """A unit, the variance in squares of that unit, and the mean, from two passes over `x`.

    The first pass estimates the mean from the differences to the first element, which is exact for a flat row. The
    second sums the squared differences to that estimate, and the differences themselves, which correct both results.
    """
    is_scaled = x.dtype in ("f32", "bf16")
    x = widened(with_axis(x))
    axes = _axes(x, axes)
    count = op.tensor(product([x.shape[axis] for axis in axes]), x.dtype)
    one = op.tensor(1, x.dtype)
    first = x.first(axes, True)
    estimate = first + (x - first).sum(axes, True) / count
    unit = one
    if is_scaled:
        size = (x * x).sum(axes, True)
        unit = size.gt(LARGE).select(UNIT, size.lt(SMALL).select(1 / UNIT, one))
    centre = estimate.abs().lt(math.inf).select(estimate, first) / unit

    # Each sum has differences of its own, with opposite signs. Shared ones might be written to memory.
    excess = (x * (1 / unit) - centre).sum(axes, True)
    differences = x * (-1 / unit) + centre
    squares = (differences * differences).sum(axes, True)
    offset = excess / count
    freedom = (count - op.tensor(1 if correction is None else correction, x.dtype)).maximum(0)
    return unit, (squares - excess * offset).maximum(0) / freedom, (centre + offset) * unit


def _spread(name: str, finish: Callable[[Tensor, Tensor], Tensor]) -> None:
    @rule(f"{name}_mean.correction")
    def with_mean(
        op: Op, x: Tensor, axes: Axes = None, *, correction: Value | None = None, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        unit, variance, mean = _moments(op, x, axes, correction)
        return finish(variance, unit).reshape(op.shape), mean.reshape(op.shape)

    @rule(f"{name}.correction")
    def alone(
        op: Op, x: Tensor, axes: Axes = None, *, correction: Value | None = None, keepdim: bool = False
    ) -> Tensor:
        return with_mean(op, x, axes, correction=correction)[0]


_spread("var", lambda variance, unit: variance * unit * unit)
_spread("std", lambda variance, unit: variance.sqrt() * unit)


def _along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @rule(name)
    def apply(op: Op, x: Tensor, axis: int, _half_to_float: bool = False, **_dtype: object) -> Tensor:
        result = function(widened(op.tensor(with_axis(x), op.dtype)), axis)
        return result if x.shape else result.reshape([])


_along_axis("cumsum", Tensor.cumsum)
_along_axis("cumprod", Tensor.cumprod)
_along_axis("_softmax", Tensor.softmax)
_along_axis("_log_softmax", Tensor.log_softmax)
