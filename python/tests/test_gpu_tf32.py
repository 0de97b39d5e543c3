"""Matmuls and convolutions follow PyTorch's two switches for TF32, on a card or in the simulator."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from checks import native
from torch import Tensor, nn

# TF32 has no room for its last bit.
FINE = 1 + 2**-16


@pytest.fixture
def on_gpu(device: str) -> Callable[[Callable[..., Any]], Any]:
    target = "sim:sm_80" if device == "cpu" else device if device.startswith("sim:") else None
    return lambda function: native(function, device=target)


@pytest.fixture(autouse=True)
def _default_switches(_fresh_start: None) -> Iterator[None]:
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def set_old(matmuls: bool, convolutions: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = matmuls
    torch.backends.cudnn.allow_tf32 = convolutions


def set_new(matmuls: bool, convolutions: bool) -> None:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if matmuls else "ieee"
    torch.backends.cudnn.conv.fp32_precision = "tf32" if convolutions else "ieee"


def products(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    rows = x.flatten(1)
    return (
        nn.functional.conv2d(x, weights),
        rows @ weights.flatten(1).repeat(16, 1),
        nn.functional.conv2d(x * 2, weights),
    )


def is_cut(result: Tensor) -> bool:
    return bool(result.eq(result.round()).all())


@pytest.mark.parametrize("set_switches", [set_old, set_new])
def test_each_product_follows_its_switch_as_that_changes(set_switches: Any, on_gpu: Any) -> None:
    compiled = on_gpu(products)
    x = torch.full((32, 32, 4, 4), FINE)
    weights = torch.ones(32, 32, 1, 1)
    for matmuls, convolutions in [(False, True), (False, False), (True, False), (True, True), (False, True)]:
        set_switches(matmuls, convolutions)
        # On AMD's cards, convolutions need both.
        cuts_convolutions = convolutions and (matmuls or not torch.version.hip)
        assert list(map(is_cut, compiled(x, weights))) == [cuts_convolutions, matmuls, cuts_convolutions]


def test_the_gradient_of_a_pool_is_exact_beside_a_convolutions(on_gpu: Any) -> None:
    def function(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return nn.functional.conv2d(x, weights), nn.functional.avg_pool2d(y, 4)

    set_old(True, True)
    x, y = (torch.ones(4, 32, 8, 8, requires_grad=True) for _ in range(2))
    results = on_gpu(function)(x, y, torch.ones(32, 32, 1, 1))
    of_x, of_y = torch.autograd.grad(results, (x, y), [torch.full_like(result, FINE) for result in results])
    assert is_cut(of_x) and of_y.unique().tolist() == [FINE / 16]
