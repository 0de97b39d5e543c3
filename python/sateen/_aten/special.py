"""Special functions. Those that the compiler lacks are series in `f64`, summed as far as the result's type needs."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from .._native import Tensor
from .pointwise import arithmetic, rounded
from .rules import Op, Value, rule, static

# `B(2k)` from `k = 1`, for Bernoulli's numbers `B`.
BERNOULLI = [Fraction(text) for text in "1/6 -1/30 1/42 -1/30 5/66 -691/2730 7/6 -3617/510 43867/798".split()]
ROOT_PI = math.sqrt(math.pi)

arithmetic("lgamma", Tensor.lgamma)
arithmetic("digamma", Tensor.digamma)


def _series(names: str, function: Callable[[Tensor, bool], Tensor]) -> None:
    """Registers a function of an `f64` tensor, and of whether the result keeps all that precision."""
    rule(names)(lambda op, x: function(rounded(op, x).convert("f64"), op.dtype == "f64"))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The lowest power comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _double_factorial(n: int) -> int:
    return math.prod(range(n, 0, -2))


def _zeta_above_zero(op: Op, s: Tensor | int, q: Tensor) -> Tensor:
    """Some terms of Hurwitz's sum, and the Euler-Maclaurin formula for the rest."""
    terms, corrections = (10, len(BERNOULLI)) if op.dtype == "f64" else (5, 4)
    exponent = op.tensor(s, "f64")

    def power(base: Tensor) -> Tensor:
        if isinstance(s, Tensor):
            return base.pow(-exponent)
        result = inverse = 1 / base
        for bit in f"{s:b}"[1:]:
            result = result * result * inverse if bit == "1" else result * result
        return result

    far = q + terms
    tail = op.tensor(0, "f64")
    for k in range(corrections, 0, -1):
        tail = tail * (exponent + 2 * k - 1) * (exponent + 2 * k) / (far * far)
        tail = tail + float(BERNOULLI[k - 1] / math.factorial(2 * k))
    total = power(far) * (tail * exponent / far + 0.5) + far.pow(1 - exponent) / (exponent - 1)
    for term in reversed(range(terms)):
        total = total + power(q + term)
    return total


def _zeta(op: Op, s: Tensor | int, q: Tensor) -> Tensor:
    """For a whole `s`, the terms that a negative `q` has below 0 are a difference of two sums above it."""
    exponent, is_negative, fraction = op.tensor(s, "f64"), q.le(0), q - q.floor()
    above = _zeta_above_zero(op, s, is_negative.select(fraction, q))
    below = _zeta_above_zero(op, s, q.ceil() - q) - _zeta_above_zero(op, s, 1 - q)
    result = is_negative.select(above + (exponent % 2).eq(0).select(below, -below), above)
    result = (is_negative & exponent.ne(exponent.floor())).select(math.nan, result)
    result = (is_negative & q.eq(q.floor())).select(math.inf, result)
    return exponent.eq(1).select(math.inf, exponent.lt(1).select(math.nan, result))


@rule("special_zeta special_zeta.other_scalar special_zeta.self_scalar")
def zeta(op: Op, s: Value, q: Value) -> Tensor:
    return _zeta(op, rounded(op, s).convert("f64"), rounded(op, q).convert("f64"))


@rule("polygamma", specialized=True)
def polygamma(op: Op, order: int, x: Tensor) -> Tensor:
    static(order)
    if order == 0:
        return rounded(op, x).digamma()
    factor = op.tensor(order + 1, "f64").lgamma().exp() if order > 20 else op.tensor(math.factorial(order), "f64")
    return _zeta(op, order + 1, rounded(op, x).convert("f64")) * (factor if order % 2 else -factor)


def _erfcx(x: Tensor, _is_exact: bool = True) -> Tensor:
    far = _polynomial(1 / (x * x * -2), [float(_double_factorial(2 * k - 1)) for k in range(12)]) / x / ROOT_PI
    return x.gt(12).select(far, (x * x).exp() * x.erfc())


def _inverse_erf(size: Tensor, rest: Tensor, is_exact: bool) -> Tensor:
    """The number whose `erf` is `size`. Near 1, `rest = 1 - size` is the more accurate of the two.

    Winitzki's approximation is right to three digits. Newton's steps improve it, in the tail on `log(erfc)`.
    """
    is_central = size.lt(0.5)
    logarithm = (rest * (size + 1)).log()
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    t = size.lt(0.01).select(size * (ROOT_PI / 2), ((middle * middle - logarithm / 0.147).sqrt() - middle).sqrt())
    for _ in range(3 if is_exact else 2):
        scaled = _erfcx(t)
        step = is_central.select((size - t.erf()) * (t * t).exp(), (scaled.log() - t * t - rest.log()) * scaled)
        t = t + step * (ROOT_PI / 2)
    return rest.eq(0).select(math.inf, t)


def _ndtri(p: Tensor, is_exact: bool) -> Tensor:
    centred = p * 2 - 1
    return (_inverse_erf(centred.abs(), p.minimum(1 - p) * 2, is_exact) * math.sqrt(2)).copysign(centred)


_series("special_erfcx", _erfcx)
_series("erfinv", lambda x, is_exact: _inverse_erf(x.abs(), 1 - x.abs(), is_exact).copysign(x))
_series("special_ndtri", _ndtri)


def _bessel(order: int, is_scaled: bool) -> Callable[[Tensor, bool], Tensor]:
    """The modified function of the first kind, of order 0 or 1, by its power series and then its asymptotic one."""

    def apply(x: Tensor, is_exact: bool) -> Tensor:
        limit, terms = (20, 38) if is_exact else (10, 20)
        size = x.abs()
        near = _polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)])
        near = near * size / 2 if order else near
        ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, terms * 2 // 3)]
        far = _polynomial(1 / size, [float(math.prod(ratios[:k])) for k in range(len(ratios) + 1)])
        far = far * (size * math.tau).rsqrt()
        result = size.gt(limit).select(*((far, near * (-size).exp()) if is_scaled else (far * size.exp(), near)))
        return result.copysign(x) if order else result

    return apply


_series("i0 special_modified_bessel_i0", _bessel(0, False))
_series("special_i0e", _bessel(0, True))
_series("special_i1 special_modified_bessel_i1", _bessel(1, False))
_series("special_i1e", _bessel(1, True))
arithmetic("special_spherical_bessel_j0", lambda x: x.eq(0).select(1, x.abs().eq(math.inf).select(0, x.sin() / x)))
