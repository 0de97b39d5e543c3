"""Backward, autocast, random numbers and optimizers."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, check_gradients, native
from torch import Tensor, nn, randn, tensor
from torch.nn.functional import scaled_dot_product_attention as attend

aten = torch.ops.aten
LABELS = [2, 0, -100, 2, 1]
QKV: list[tuple[int, ...]] = [(2, 4, 9, 8)] * 3

# Each function, and the shapes of its arguments.
CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "cross entropy": (lambda x, w: F.cross_entropy(F.linear(x, w), tensor(LABELS), reduction="none"), [(5, 7), (3, 7)]),
    "repeated rows": (lambda table: F.embedding(tensor(LABELS).clamp(0), table, padding_idx=1), [(4, 6)]),
    "several indices": (lambda x: x[tensor(LABELS).clamp(0), :, tensor(LABELS).clamp(0) - 1], [(3, 4, 5)]),
    "layer norm far from 0": (lambda x, g, b: F.layer_norm(x + 8, (4, 6), g, b), [(3, 4, 6), (4, 6), (4, 6)]),
    "batch norm": (lambda x, g: F.batch_norm(x, None, None, g, training=True), [(4, 3, 5, 5), (3,)]),
    "causal attention": (lambda q, k, v: attend(q, k, v, is_causal=True), QKV),
    "attention with a blind query": (lambda q, k, v: attend(q, k, v, torch.ones(9, 9).bool().tril(-1)), QKV),
    "grouped attention": (lambda q, k, v: attend(q, k, v, enable_gqa=True), [QKV[0], (2, 2, 5, 8), (2, 2, 5, 8)]),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, (1, 2), (2, 1), 2), [(2, 4, 10, 9), (6, 2, 3, 2), (6,)]),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, None, 3, 1, 2, 2, 2), [(2, 4, 7), (4, 3, 3)]),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 8, 7)]),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [(2, 3, 8, 7)]),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 2)), [(2, 3, 8, 6)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_eagers(name: str) -> None:
    function, shapes = CASES[name]
    check_gradients(function, tuple(randn(shape) for shape in shapes))


GPU_ATTENTION: dict[str, Callable[..., Any]] = {
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
    "efficient": lambda q, k, v, mask: aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, True),
    "cudnn": lambda q, k, v, mask: aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, 0.0, True),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", GPU_ATTENTION)
def test_the_attention_ops_of_gpus_are_translated(name: str) -> None:
    """PyTorch has no kernel for these on a CPU, but tracing needs none."""
    q, k, v = qkv = [randn(shape, requires_grad=True) for shape in QKV]
    mask = torch.zeros(2, 4, 9, 9) if name == "flash" else randn(2, 4, 9, 9, requires_grad=name == "efficient")
    got = native(lambda *inputs: GPU_ATTENTION[name](*inputs)[0])(*qkv, mask)
    expected = attend(q, k, v, mask + torch.full((9, 9), -torch.inf).triu(1))
    leaves = qkv + [mask] * mask.requires_grad
    for x, y in zip(*([z, *torch.autograd.grad(z.square().sum(), leaves)] for z in (got, expected)), strict=True):
        assert_near(x, y)


def test_a_gradient_may_be_lazy() -> None:
    compiled, x = native(lambda x: x * 3), torch.tensor(2.0, requires_grad=True)
    assert torch.autograd.grad(compiled(x), x, torch.tensor(1 + 2j).conj().imag)[0] == -6
    assert torch.autograd.grad(compiled(x).sgn(), x)[0] == 0


def test_a_result_may_be_changed_in_place() -> None:
    x, w = randn(2, 3, 4, requires_grad=True), randn(4, 5)
    got, expected = (torch.autograd.grad(run(x, w).relu_().sum(), x)[0] for run in (native(torch.matmul), torch.matmul))
    assert_near(got, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype: torch.dtype) -> None:
    model, x = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 8)), randn(16, 32)
    with torch.autocast(x.device.type, dtype):
        got, expected = native(model)(x), model(x)
    assert got.dtype == dtype
    tolerance = 2 * torch.finfo(dtype).eps
    assert_near(got, expected, tolerance)
    got, expected = (torch.autograd.grad(y.float().square().sum(), model[0].weight)[0] for y in (got, expected))
    assert_near(got, expected, tolerance)


def test_running_statistics_follow_eager() -> None:
    model, x = nn.BatchNorm2d(3), randn(4, 3, 5, 5) * 2 + 1
    reference = copy.deepcopy(model)
    assert_near(native(model)(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer_follows_eager(foreach: bool) -> None:
    models = [model := nn.Linear(6, 5), copy.deepcopy(model)]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1, foreach=foreach) for model in models]
    steps = [torch.compile(optimizers[0].step, backend="sateen", options={"fallback": False}), optimizers[1].step]
    for x in randn(3, 8, 6):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_dropout_uses_one_mask_for_both_passes_and_a_new_one_for_each_call() -> None:
    compiled, x = native(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(40_000, requires_grad=True)
    first, second = compiled(x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for other in (second, compiled(x)[0]):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.006)


def test_manual_seed_repeats_random_numbers() -> None:
    compiled, results = native(lambda x: x + torch.randn_like(x)), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(compiled(torch.zeros(50)))
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_random_numbers_have_eagers_distributions() -> None:
    def draw(x: Tensor) -> list[Tensor]:
        filled = [
            x.clone().uniform_(-2, 5),
            x.clone().normal_(3, 2),
            x.clone().exponential_(2),
            x.clone().bernoulli_(0.2),
        ]
        integers = [torch.randint(-3, 9, x.shape), torch.randint_like(x, 4)]
        return [torch.rand_like(x), randn(x.shape), torch.normal(x, 3), torch.bernoulli(x), *filled, *integers]

    x = torch.full((40_000,), 0.7)
    for got, expected in zip(native(draw)(x), draw(x), strict=True):
        # Kolmogorov and Smirnov's distance, which two samples of one distribution exceed about once in 10^6 tries.
        below = [torch.searchsorted(sample.sort().values, expected, right=True) for sample in (got, expected)]
        assert got.dtype == expected.dtype and (below[0] - below[1]).abs().max() < 0.02 * len(x)


@pytest.mark.parametrize("widths", [(2, 3, 0, 1), (-1, 2, 3, -2)])
def test_the_gradient_of_padding_by_replication(widths: tuple[int, ...]) -> None:
    check_gradients(lambda x: F.pad(x, widths, "replicate"), (randn(2, 4, 5),), (randn(2, 3, 2),))
