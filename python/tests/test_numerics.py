"""Intermediates keep eager's range and its cancellation, and half precision is rounded once."""

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from checks import native
from torch.utils._pytree import tree_leaves

HALVES = [torch.float16, torch.bfloat16]


def assert_exact(function: Callable[..., Any], *arguments: torch.Tensor, rtol: float = 1e-5, atol: float = 0) -> None:
    """The results are eager's in `float64`, rounded to their types."""
    expected = function(*(x.double() for x in arguments))
    for x, y in zip(tree_leaves(native(function)(*arguments)), tree_leaves(expected), strict=True):
        torch.testing.assert_close(x, y.to(x.dtype), rtol=rtol, atol=atol, equal_nan=True)


def with_gradients(function: Callable[..., Any], *arguments: torch.Tensor) -> list[torch.Tensor]:
    leaves = [x.clone().requires_grad_() for x in arguments]
    result = function(*leaves)
    weights = (torch.arange(result.numel()) % 7 - 2).view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, weights)]


def test_equal_products_cancel() -> None:
    def differences(a: torch.Tensor, b: torch.Tensor) -> Any:
        return (a * a - b * b).sqrt(), (a + 1) ** 2 + -((b + 1) ** 2), torch.outer(a, b) - torch.outer(b, a).T

    a = torch.rand(100) + 1
    assert all(not result.any() for result in native(differences)(a, a.clone()))


@pytest.mark.parametrize("value", [3e38, 1e-36])
def test_attention_is_a_mean_of_its_values(value: float) -> None:
    def both(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        return F.scaled_dot_product_attention(q, k, v), (q @ k.mT).softmax(-1) @ v

    v = torch.full((1, 2, 100, 8), value)
    for result in native(both)(torch.randn(1, 2, 100, 8), torch.randn(1, 2, 100, 8), v):
        torch.testing.assert_close(result, v, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deviations_have_the_range_of_their_results(dtype: torch.dtype) -> None:
    def spreads(x: torch.Tensor) -> Any:
        return x.std(1), torch.std_mean(x, 1, correction=0), torch.var_mean(x.T, 0, keepdim=True)

    # Every second power of two, so that some rows lie on each side of a change of scale.
    sizes = 2.0 ** torch.arange(-120, 128, 2)[:, None]
    wide = (torch.rand(len(sizes), 40) * 3.5 - 0.5) * sizes
    narrow = (torch.randint(0, 2, wide.shape) * torch.finfo(dtype).eps + 1) * sizes
    tolerance = 4 * torch.finfo(dtype).eps
    assert_exact(spreads, torch.cat([wide, narrow]).to(dtype), rtol=tolerance, atol=2e-45)
    assert_exact(torch.std, torch.tensor([3e38, -3e38, 0, 0, 0], dtype=dtype), rtol=tolerance)


def test_variance_and_mean_lose_nothing_to_an_offset_or_an_outlier() -> None:
    x = torch.randn(4, 50_000)
    x[0] = 231.8
    x[1] += 1e6
    x[2, 0] = 1e6
    x[3, 7] = math.nan
    assert_exact(lambda x: torch.var_mean(x, 1), x, rtol=2e-6)


def test_running_product_returns_from_beyond_the_range() -> None:
    assert_exact(lambda x: x.cumprod(1), torch.tensor([[1e-30, 1e-30, 1e30], [1e30, -1e30, 1e-40]]))


NORMS = {
    "group": lambda x, gain, bias: F.group_norm(x, 2, gain, bias),
    "instance": lambda x, gain, bias: F.instance_norm(x, weight=gain, bias=bias),
    "batch": lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, training=True),
    "layer": lambda x, gain, bias: F.layer_norm(x, x.shape[2:]) * gain[:, None, None] + bias[:, None, None],
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_a_flat_image(name: str) -> None:
    arguments = torch.full((2, 4, 72, 72), 231.8), torch.randn(4), torch.randn(4)
    result, of_x, of_gain, _ = with_gradients(native(NORMS[name]), *arguments)
    assert torch.equal(result, arguments[2][:, None, None].expand_as(result))
    assert not of_gain.any()
    expected = with_gradients(NORMS[name], *(x.double() for x in arguments))[1]
    torch.testing.assert_close(of_x, expected.float(), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_an_image_with_a_large_offset(name: str) -> None:
    """The mean is saved in `float32`, which leaves it off by up to 2^-14 here."""
    arguments = torch.randn(2, 4, 72, 72) + 2000, torch.rand(4) + 0.5, torch.randn(4)
    got = with_gradients(native(NORMS[name]), *arguments)
    expected = with_gradients(NORMS[name], *(x.double() for x in arguments))
    torch.testing.assert_close(got[0], expected[0].float(), rtol=0, atol=2 * 2**-14)
    # The gradient has that error times a normalised element, which stays below 5, and the gain.
    torch.testing.assert_close(got[1], expected[1].float(), rtol=0, atol=8 * 2**-14)


@pytest.mark.cpu
def test_a_group_norm_with_wider_parameters_saves_a_wide_mean() -> None:
    arguments = (torch.randn(2, 4, 9, 9) + 50).bfloat16(), torch.randn(4), torch.randn(4)
    of_gain = with_gradients(native(NORMS["group"]), *arguments)[2]
    expected = with_gradients(NORMS["group"], *(x.double() for x in arguments))[2]
    torch.testing.assert_close(of_gain, expected.float(), rtol=1e-4, atol=1e-3)


LAYERS = {
    "convolution": lambda x, w, b: F.conv2d(x, w, b),
    "grouped": lambda x, w, b: F.conv2d(x, w[:, :2], b, groups=2),
    "depthwise": lambda x, w, b: F.conv2d(x, w[:, :1], b, groups=4),
    "transposed": lambda x, w, b: F.conv_transpose2d(x, w, b, stride=3),
    "linear": lambda x, w, b: F.linear(x.view(-1, 4), w[:, :, 0, 0], b).T.contiguous(),
    "addmv": lambda x, w, b: torch.addmv(b, w[:, :, 0, 0], x[0, :, 0, 0]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[0], x[1]).flip(0),
    "addbmm": lambda x, w, b: torch.addbmm(b, x[0], x[1]),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_adds_its_bias_before_it_rounds(name: str, dtype: torch.dtype) -> None:
    """Whole numbers have exact sums in `float32`, so each result is the exact one, rounded once."""
    x, w, b = (torch.randint(-60, 60, shape).to(dtype) for shape in [(2, 4, 4, 4), (4, 4, 3, 3), (4,)])
    assert_exact(LAYERS[name], x, w, b, rtol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["convolution", "grouped", "transposed", "linear"])
def test_half_precision_gradients_round_once(name: str, dtype: torch.dtype) -> None:
    arguments = [torch.randint(-200, 200, shape).to(dtype) for shape in [(2, 4, 4, 4), (4, 4, 3, 3), (4,)]]
    expected = with_gradients(LAYERS[name], *(x.double() for x in arguments))
    got = with_gradients(native(LAYERS[name]), *arguments)
    torch.testing.assert_close(got, [x.to(dtype) for x in expected], rtol=0, atol=0)


def test_a_bias_brings_a_half_precision_sum_back_into_range() -> None:
    x, w, b = torch.full((1, 1, 2, 2), 256.0), torch.full((2, 1, 1, 1), 256.0), torch.full((2,), -1024.0)
    assert native(F.conv2d)(x.half(), w.half(), b.half()).eq(64512).all()


def test_max_pool_gives_the_index_of_its_last_nan() -> None:
    x = torch.tensor([[[math.nan, 9, 2, 7], [math.nan, 1, 7, 1]]])
    assert native(lambda x: F.max_pool2d(x, 2, return_indices=True)[1])(x).tolist() == [[[4, 3]]]


@pytest.mark.parametrize("side", [5, 40])
def test_a_half_precision_matrix_may_be_its_own_bias(side: int) -> None:
    x = torch.randn(side, side).bfloat16()
    got = native(lambda x: torch.addmm(x, x, x, beta=-4.7, alpha=2))(x)
    exact = x.double() * -4.7 + 2 * x.double() @ x.double()
    torch.testing.assert_close(got, exact.bfloat16(), rtol=2**-7, atol=1e-4)
