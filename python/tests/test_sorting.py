"""Sorts and searches, what follows from them, and sampling."""

import math

import pytest
import sateen
import torch
from checks import check, check_gradients, native
from torch import Tensor


def awkward(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Many ties, both zeros, infinities and NaNs of both signs."""
    values = torch.tensor([0.0, -0.0, 1, -1, 2.5, 7, -3, math.inf, -math.inf, math.nan, -math.nan], dtype=dtype)
    return values[torch.randint(len(values), shape)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sort_is_stable_and_orders_nan_as_eager_does(dynamic: bool) -> None:
    def function(x: Tensor, y: Tensor) -> object:
        return x.sort(stable=True, dim=1), y.sort(stable=True, dim=0, descending=True), x.topk(5).values

    check(function, (awkward(3, 300), awkward(40, 2, dtype=torch.float64)), dynamic=dynamic)


def test_order_statistics_match_eager() -> None:
    def function(x: Tensor, y: Tensor) -> object:
        medians = x.median(1), x.nanmedian(1), x.median(), x.nanmedian()
        return medians, y.kthvalue(3, 0), y.msort(), (y * 2).round().mode(1).values, y.histc(5)

    x = torch.randn(4, 10)
    x[1, [2, 7]] = math.nan
    check(function, (x, torch.randn(6, 20)))


def test_gradients_return_to_the_chosen_elements() -> None:
    check_gradients(lambda x: x.topk(3).values * x.sort(0).values[:, :3], (torch.randn(5, 200),), dynamic=True)


def test_searches_promote_and_place_ties_as_eager_does() -> None:
    def function(edges: Tensor, x: Tensor) -> object:
        return torch.searchsorted(edges, x), torch.bucketize(x, edges, right=True), torch.searchsorted(edges, 1.5)

    check(function, (torch.tensor([-3, 0, 0, 1, 2, 7]), awkward(2, 30)))


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (3, True)])
def test_multinomial_follows_the_probabilities(count: int, replacement: bool) -> None:
    chances, rows = torch.tensor([0.1, 0.0, 0.6, 0.3, 0.0]), 4000
    draw = native(lambda weights: weights.multinomial(count, replacement))
    drawn = draw(chances.repeat(rows, 1) * 7)
    shares = drawn[:, -1 if replacement else 0].bincount(minlength=5) / rows
    assert (shares - chances).abs().max() < 0.035 and chances[drawn].min() > 0
    assert replacement or (drawn.sort().values.diff() > 0).all()
    for bad, complaint in [(-1, "negative"), (math.nan, "NaN"), (0, "add up to 0")]:
        with pytest.raises(RuntimeError, match=complaint):
            draw(torch.full((rows, 5), float(bad)))
            sateen.synchronize()
