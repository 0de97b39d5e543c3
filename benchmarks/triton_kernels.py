"""The benchmark programs in Triton, with Sateen's numerics: accurate exp, division and root, and a NaN-keeping max."""

# mypy: allow-untyped-decorators

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu(x: tl.tensor, out: tl.tensor, n: tl.tensor, width: tl.constexpr) -> None:
    index = tl.program_id(0) * width + tl.arange(0, width)
    inside = index < n
    tl.store(out + index, maximum(tl.load(x + index, inside) * 2.0 + 1.0, 0.0), inside)


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, n: tl.tensor, width: tl.constexpr) -> None:
    column = tl.arange(0, width)
    index = tl.program_id(0) * n + column
    row = tl.load(x + index, column < n, float("-inf"))
    weights = libdevice.exp(row - tl.reduce(row, 0, maximum))
    tl.store(out + index, tl.div_rn(weights, tl.sum(weights, 0)), column < n)


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Shifts each row by its first element, so that a constant row gives the bias whatever its size."""
    start, column = tl.program_id(0) * n, tl.arange(0, width)
    inside = column < n
    first = tl.load(x + start) + tl.load(residual + start)
    shifted = tl.load(x + start + column, inside) + tl.load(residual + start + column, inside) - first
    centred = shifted - tl.div_rn(tl.sum(tl.where(inside, shifted, 0.0), 0), n * 1.0)
    variance = tl.div_rn(tl.sum(tl.where(inside, centred * centred, 0.0), 0), n * 1.0)
    normal = centred * tl.div_rn(1.0, tl.sqrt_rn(variance + 1e-5))
    tl.store(out + start + column, normal * tl.load(gain + column, inside) + tl.load(bias + column, inside), inside)


@triton.jit
def polyfit_parts(
    x: tl.tensor,
    y: tl.tensor,
    coefficients: tl.tensor,
    sums: tl.tensor,
    n: tl.tensor,
    share: tl.tensor,
    parts: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Each program sums `share` elements into one column of `sums`."""
    a3, a2 = tl.load(coefficients), tl.load(coefficients + 1)
    a1, a0 = tl.load(coefficients + 2), tl.load(coefficients + 3)
    part = tl.program_id(0)
    loss = tl.zeros([width], tl.float32)
    g3, g2, g1, g0 = loss, loss, loss, loss
    for first in range(part * share, part * share + share, width):
        index = first + tl.arange(0, width)
        xs, ys = tl.load(x + index, index < n, 0.0), tl.load(y + index, index < n)
        squares = xs * xs
        error = tl.where(index < n, a3 + squares * a1 + xs * (a2 + a0 * squares) - ys, 0.0)
        g = 2.0 * error
        gx2 = g * squares
        loss, g3, g2, g1, g0 = loss + error * error, g3 + g, g2 + g * xs, g1 + gx2, g0 + gx2 * xs
    terms = (loss, g3, g2, g1, g0)
    for row in tl.static_range(5):
        tl.store(sums + row * parts + part, tl.sum(terms[row], 0))


@triton.jit
def polyfit_total(
    sums: tl.tensor, coefficients: tl.tensor, out: tl.tensor, parts: tl.tensor, width: tl.constexpr
) -> None:
    part = tl.arange(0, width)
    for row in tl.static_range(5):
        total = tl.sum(tl.load(sums + row * parts + part, part < parts, 0.0), 0)
        tl.store(out + row, total if row == 0 else tl.load(coefficients + row - 1) - total * 1e-4)
