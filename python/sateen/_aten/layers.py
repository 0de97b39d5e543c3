"""Matrix products, layer norm and attention."""

import math
from typing import Any

from .._errors import Unsupported
from .._native import Tensor
from .._sizes import Size, product
from .rules import Op, Value, rule, wide, widened


@rule("mm bmm")
def matmul(op: Op, x: Tensor, y: Tensor) -> Tensor:
    return x.matmul(y)


@rule("addmm baddbmm")
def matmul_and_add(op: Op, bias: Tensor, x: Tensor, y: Tensor, *, beta: Value = 1, alpha: Value = 1) -> Tensor:
    return _blended(op, bias, _unrounded_matmul(x, y), beta, alpha)


@rule("addbmm")
def sum_of_matmuls(op: Op, bias: Tensor, x: Tensor, y: Tensor, *, beta: Value = 1, alpha: Value = 1) -> Tensor:
    return _blended(op, bias, _unrounded_matmul(x, y).sum([0]), beta, alpha)


def _unrounded_matmul(x: Tensor, y: Tensor) -> Tensor:
    """For products that are not the result yet. The compiler still multiplies half-precision factors as they are."""
    return widened(x).matmul(widened(y))


def _blended(op: Op, bias: Tensor, products: Tensor, beta: Value, alpha: Value) -> Tensor:
    def scaled(x: Tensor, factor: Value) -> Tensor:
        if factor != 1:
            # With a factor of 0 a NaN does not count.
            factor = op.tensor(factor, wide(x.dtype))
            x = factor.eq(0).select(0, widened(x) * factor)
        return x.convert(products.dtype)

    return scaled(products, alpha) if beta == 0 else scaled(products, alpha) + scaled(bias, beta)


@rule("native_layer_norm")
def layer_norm(
    op: Op, x: Tensor, normalised: list[Size], gain: Tensor | None, bias: Tensor | None, epsilon: Value
) -> tuple[Tensor, Tensor, Tensor]:
    x, count = widened(x), len(normalised)

    def joined(tensor: Tensor) -> Tensor:
        shape = tensor.shape
        return (
            tensor.convert(x.dtype)
            if count == 1
            else tensor.convert(x.dtype).reshape([*shape[:-count], product(shape[-count:])])
        )

    gain = op.tensor(1, x.dtype) if gain is None else joined(gain)
    bias = op.tensor(0, x.dtype) if bias is None else joined(bias)
    # These are the steps of the graph's own layer norm, which thus shares them. They are exact for a flat row.
    rows = joined(x)
    first = rows.first([-1], True)
    offset = (rows - first).mean([-1], True)
    differences = rows - first - offset
    scale = ((differences * differences).mean([-1], True) + op.tensor(epsilon, x.dtype)).rsqrt()
    if isinstance(epsilon, int | float):
        result = rows.layer_norm(gain, bias, epsilon)
    else:
        result = differences * scale * gain + bias
    if count == 1:
        return result, first + offset, scale
    kept = [*x.shape[:-count], *[1] * count]
    return result.reshape(x.shape), (first + offset).reshape(kept), scale.reshape(kept)


def _attention(
    op: Op, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Value | None
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's sum of exponentials."""
    if dropout:
        raise Unsupported("dropout")
    if scale is None:
        depth = q.shape[-1]
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else op.tensor(depth, "f64").rsqrt()
    if not isinstance(scale, int | float):
        q, scale = (widened(q) * op.tensor(scale, wide(q.dtype))).convert(q.dtype), 1.0
    heads, groups = op.shape_of(0)[1], op.shape_of(1)[1]
    if mask is not None and mask.dtype not in ("i1", q.dtype):
        q, k, v, mask = widened(q), widened(k), widened(v), mask.convert(wide(q.dtype))
    result = q.attention(k, v, scale, mask, causal, heads != groups)

    if heads != groups:
        k = k.gather(1, op.positions(heads) / (heads // groups))
    scores = widened(q).matmul(widened(k).swap_axes(-1, -2)) * scale
    if mask is not None:
        scores = mask.select(scores, -math.inf) if mask.dtype == "i1" else scores + widened(mask)
    if causal:
        rows, columns = (op.positions(scores.shape[axis], axis, 2) for axis in (-2, -1))
        scores = columns.le(rows).select(scores, -math.inf)
    top = scores.max([-1], True)
    totals = top.eq(-math.inf).select(0, (scores - top).exp().sum([-1], True).log() + top)
    return result, totals.reshape(op.shape[:-1])


@rule("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _attention(op, q, k, v, attn_mask, dropout, causal, scale)


@rule("_scaled_dot_product_flash_attention")
def flash_attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> list[Tensor]:
    if causal and op.shape_of(0)[2] != op.shape_of(1)[2]:
        raise Unsupported("a causal mask that is not square")
    return [_attention(op, q, k, v, None, dropout, causal, scale)[0]]


@rule("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def masked_attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    _wants_totals: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> list[Tensor]:
    return [_attention(op, q, k, v, mask, dropout, causal, scale)[0]]
