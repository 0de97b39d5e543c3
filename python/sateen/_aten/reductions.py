"""Reductions and scans."""

from collections.abc import Callable

from .._native import Tensor
from .._sizes import product
from .rules import Op, Value, rule, widened, with_axis

Axes = int | list[int] | None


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


def centred(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The mean, and `x` less that. Squaring these differences loses nothing to a large mean."""
    mean = x.mean(axes, True)
    return mean, x - mean


@rule("var_mean.correction")
def variance_and_mean(
    op: Op, x: Tensor, axes: Axes = None, *, correction: Value | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    x = widened(with_axis(x))
    axes = _axes(x, axes)
    mean, differences = centred(x, axes)
    count = op.tensor(product([x.shape[axis] for axis in axes]), x.dtype)
    freedom = (count - op.tensor(1 if correction is None else correction, x.dtype)).maximum(0)
    return ((differences * differences).sum(axes, True) / freedom).reshape(op.shape), mean.reshape(op.shape)


@rule("var.correction")
def variance(op: Op, x: Tensor, axes: Axes = None, *, correction: Value | None = None, keepdim: bool = False) -> Tensor:
    return variance_and_mean(op, x, axes, correction=correction)[0]


def _along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @rule(name)
    def apply(op: Op, x: Tensor, axis: int, _half_to_float: bool = False, **_dtype: object) -> Tensor:
        result = function(widened(op.tensor(with_axis(x), op.dtype)), axis)
        return result if x.shape else result.reshape([])


_along_axis("cumsum", Tensor.cumsum)
_along_axis("cumprod", Tensor.cumprod)
_along_axis("_softmax", Tensor.softmax)
_along_axis("_log_softmax", Tensor.log_softmax)
