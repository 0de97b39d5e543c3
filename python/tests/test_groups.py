"""Embedding bags, the grouped matmul, adaptive pools and the ops on lists of tensors."""

import math

import pytest
import sateen
import torch
from checks import assert_near, check, check_gradients, native
from torch import Tensor
from torch.nn import functional


@pytest.mark.parametrize(("mode", "padding", "dynamic"), [("sum", None, True), ("mean", 3, False), ("max", 3, False)])
def test_embedding_bags_and_their_gradients(mode: str, padding: int | None, dynamic: bool) -> None:
    indices, offsets = torch.tensor([3, 1, 1, 3, 0, 5, 1, 4, 3]), torch.tensor([0, 1, 4, 4, 7])

    def bags(table: Tensor, weights: Tensor | None = None) -> Tensor:
        return functional.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=padding
        )

    table = torch.randn(6, 7)
    if padding is not None:
        table[padding] = math.inf
    check_gradients(bags, (table, torch.randn(9)) if mode == "sum" else (table,), dynamic=dynamic)


def test_a_bag_refuses_bad_indices_and_offsets() -> None:
    bags = native(functional.embedding_bag)
    for indices, offsets in [([0, 4], [0, 1]), ([0, -1], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])]:
        with pytest.raises(RuntimeError, match="embedding_bag"):
            bags(torch.tensor(indices), torch.randn(4, 3), torch.tensor(offsets))
            sateen.synchronize()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mixture_of_experts_and_its_gradients(dynamic: bool) -> None:
    sizes = [24, 0, 8, 40]
    ends = torch.tensor(sizes).cumsum(0).int()

    def outcome(run: object, dtype: torch.dtype) -> list[Tensor]:
        leaves = [given.to(dtype).requires_grad_() for given in (x, weights)]
        result = run(*leaves)  # type: ignore[operator]
        return [part.float() for part in (result, *torch.autograd.grad(result, leaves, gradient.to(dtype)))]

    def one_by_one(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ weight.t() for rows, weight in zip(x.split(sizes), weights, strict=True)])

    x, weights, gradient = (torch.randn(shape).bfloat16().float() for shape in [(72, 32), (4, 16, 32), (72, 16)])
    grouped = native(lambda x, weights: torch._grouped_mm(x, weights.transpose(1, 2), ends), dynamic)
    for got, expected in zip(outcome(grouped, torch.bfloat16), outcome(one_by_one, torch.float64), strict=True):
        assert_near(got, expected, 4e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_adaptive_pools_with_uneven_bins(dynamic: bool) -> None:
    def function(x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(x, (3, 9)) * functional.adaptive_max_pool2d(x, (3, 9))

    check_gradients(function, (torch.randn(2, 4, 11, 7),), dynamic=dynamic)


def test_ops_on_lists_need_no_fallback() -> None:
    def function(xs: list[Tensor], ys: list[Tensor]) -> object:
        results = [torch._foreach_norm(xs), torch.ops.aten._foreach_max(xs), torch._foreach_maximum(xs, ys)]
        results += [torch._foreach_minimum(xs, 0.5), torch._foreach_lgamma(xs), torch._foreach_pow(2.0, xs)]
        torch._foreach_copy_(ys, torch._foreach_sigmoid(xs))
        torch._foreach_zero_(xs)
        return results

    check(function, tuple([torch.rand(3, 4), torch.rand(5)] for _ in range(2)))
