"""What OpInfo's samples in float32 seldom reach: special values, other types, and promotion."""

import math
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from checks import native
from torch import Tensor

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.1, 1e-7, 200.0, -7e4, 1e30, math.inf, -math.inf, math.nan]
UNARY = """abs sign sgn signbit trunc frac round reciprocal exp2 expm1 log1p log10 rsqrt tan asin acosh atanh sinh erfc
    sigmoid relu isinf isnan logical_not nan_to_num"""
BINARY = "div fmod remainder copysign atan2 hypot fmax fmin maximum pow ge logical_xor logaddexp xlogy"


def check_all(function: Callable[..., dict[str, Tensor]], *arguments: Tensor, tolerance: float | None = None) -> None:
    got, expected = native(function)(*arguments), function(*arguments)
    wrong = {}
    for name in expected:
        try:
            torch.testing.assert_close(got[name], expected[name], rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as difference:
            wrong[name] = str(difference)
    assert not wrong


def applied(names: str, *operands: object) -> dict[str, Tensor]:
    return {name: getattr(torch, name)(*operands) for name in names.split()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_special_values(dtype: torch.dtype) -> None:
    def function(x: Tensor, y: Tensor) -> dict[str, Tensor]:
        powers = {f"pow {exponent}": x**exponent for exponent in (0, 0.5, -0.5, -1, -2, 2, 3, 1.7)}
        quotients = {"floor": torch.div(x, y, rounding_mode="floor"), "trunc of": x.div(y, rounding_mode="trunc")}
        others = {"clamp": x.clamp(y, y + 1), "softplus": F.softplus(x), "elu": F.elu(x), "tenth": (x * 0.1, x > 0.1)}
        return applied(UNARY, x) | applied(BINARY, x, y) | powers | quotients | others

    check_all(function, *torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).t().contiguous())


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_integers(dtype: torch.dtype) -> None:
    def function(x: Tensor, y: Tensor) -> dict[str, Tensor]:
        results = applied("abs neg sign bitwise_not sqrt isinf signbit round sum prod argmax", x)
        results |= applied("add sub mul div floor_divide fmod remainder bitwise_xor minimum lt", x, y)
        results |= applied("bitwise_left_shift bitwise_right_shift", x, y)
        numbers = {"wraps": x + 300, "negative": x * -3, "float": x * 0.5, "compared": x > 2.5, "cubed": x**3}
        return results | numbers | {"power": x ** (y % 5), "scan": x.cumsum(0), "clamped": x.clamp(1, 9)}

    values = torch.tensor([-128, -100, -7, -1, 1, 2, 7, 8, 63, 64, 127]).to(dtype)
    x, y = torch.cartesian_prod(values, values).t().contiguous()
    check_all(function, x - (x == 2) * 2, y)


def test_booleans_and_mixed_types() -> None:
    def function(flags: Tensor, counts: Tensor, x: Tensor) -> dict[str, Tensor]:
        other, half, wide = flags.flip(0), x.half(), x[0].double()
        results = applied("add mul maximum eq gt bitwise_xor", flags, other) | applied("sum amax sign", flags)
        results |= {"scan": flags.cumsum(0), "any": counts.any(), "mean": counts.mean(dtype=torch.float64)}
        results |= {"rank 0": half * wide, "both": counts + half, "where": torch.where(flags, counts, x)}
        results |= {"cat": torch.cat([flags, counts, half]), "byte": (x * 200).to(torch.uint8), "bool": x.bool()}
        return results | {
            "bits": x.view(torch.int32) + 1,
            "filled": x.masked_fill(flags, -math.inf),
            "int": (x * 9).int(),
        }

    check_all(function, torch.rand(40) > 0.5, torch.randint(-9, 9, (40,), dtype=torch.int32), torch.randn(40))


def test_half_precision_rounds_and_overflows_where_eager_does() -> None:
    def function(x: Tensor, tenth: Tensor) -> dict[str, Tensor]:
        bias, large = x[..., :4], x * 9
        return {
            "baddbmm": torch.baddbmm(bias, x, x.mT, beta=0, alpha=0.01),
            "addmm": torch.addmm(bias[0], x[0], x[0].T, beta=3, alpha=0.01),
            "addbmm": torch.addbmm(bias[0], x, x.mT, alpha=0.01),
            "addcmul": torch._foreach_addcmul([x], [large], [large], 0.001),
            "addcdiv": torch._foreach_addcdiv([x], [large], [x / 9e4], 0.001),
            "numbers": (x % 0.1, x.fmod(tenth), 100.3 % x, 1.1**x, x // 0.1, x / 1e5),
        }

    check_all(function, (torch.randn(2, 4, 64) * 10 + 60).half(), torch.tensor(0.1), tolerance=2e-3)


def test_numbers_beyond_a_types_range() -> None:
    def function(x: Tensor, small: Tensor) -> dict[str, Tensor]:
        exponents = torch.tensor([[130], [-200], [3], [5000], [-5000]])
        return {
            "wrapped": (x.sum(dtype=torch.uint8), x.cumsum(0, dtype=torch.int8), small.clone().fill_(x[0])),
            "written": (small.slice_scatter(x[:2], 0, 0, 2), small.select_scatter(x[0], 0, 1)),
            "ldexp": [y.expand(5, 4).ldexp(exponents) for y in (x * 1e-30, x.double(), x * 0)] + [x.ldexp(x / 99)],
            "no product": torch.addmm(x, x[:, None] * math.inf, x[None], alpha=0),
        }

    check_all(function, torch.tensor([-3.5, 300, 2.5, -200]), torch.tensor([0, 5, 128, 255], dtype=torch.uint8))


def test_a_bound_beyond_a_types_range_clamps_nothing() -> None:
    small = torch.tensor([0, 5, 128, 255], dtype=torch.uint8)
    for result in native(lambda x: (x.clamp(min=-1), x.clamp(-3, 1000)))(small):
        assert torch.equal(result, small)


def test_ties_and_nans_in_reductions() -> None:
    def function(x: Tensor) -> dict[str, Tensor]:
        results = applied("max min cummax cummin softmax log_softmax logsumexp nansum var", x, 1)
        return results | {"pool": F.max_pool1d(x, 2, return_indices=True), "argmin": x.argmin()}

    rows = [[1, 3, 3, 1], [2, math.nan, 5, 0], [-math.inf] * 4, [0, math.inf, math.inf, 0]]
    check_all(function, torch.tensor(rows))


def test_normalising_loses_nothing_to_a_large_mean() -> None:
    def function(x: Tensor) -> tuple[Tensor, ...]:
        return F.layer_norm(x, (64,)), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True), x.var(1)

    x = torch.randn(32, 64) + 1000
    for got, expected in zip(native(function)(x), function(x.double()), strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-3)
