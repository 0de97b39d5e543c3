"""What a backward pass computes again, and that it then gets the same random numbers."""

from collections.abc import Callable, Iterator

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from checks import assert_near, check_gradients, native
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Each is linear in `x`, so at ones its result is its gradient.
NOISE: dict[str, Callable[[Tensor], Tensor]] = {
    "dropout": lambda x: F.dropout(F.dropout(x, 0.5), 0.25),
    "uniform and normal": lambda x: x * torch.rand_like(x) * torch.randn(x.shape),
    "integers": lambda x: x * torch.randint(9, x.shape) * torch.bernoulli(torch.full_like(x, 0.5)),
    "left to PyTorch": lambda x: F.dropout(x * torch.poisson(torch.full_like(x, 4)), 0.5),
}


@pytest.fixture(params=[1.0, 0.3, 0.0])
def budget(request: pytest.FixtureRequest) -> Iterator[None]:
    with torch._functorch.config.patch(activation_memory_budget=request.param):
        yield


def check_noise(run: Callable[[Tensor], Tensor]) -> None:
    results = []
    for size in (300, 300, 400):
        x = torch.ones(size, requires_grad=True)
        results.append(run(x))
        results[-1].sum().backward()
        assert_near(x.grad, results[-1].detach(), 1e-6)
    assert not torch.equal(results[0], results[1])


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
@pytest.mark.usefixtures("budget")
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", NOISE)
def test_inside_a_graph(name: str, is_checkpointed: bool) -> None:
    def function(x: Tensor) -> Tensor:
        return checkpoint(NOISE[name], x, use_reentrant=False) if is_checkpointed else NOISE[name](x)

    check_noise(native(function, fallback=name == "left to PyTorch"))


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["dropout", "left to PyTorch"])
def test_around_a_graph(name: str, is_reentrant: bool) -> None:
    compiled = native(NOISE[name], fallback=True)
    check_noise(lambda x: checkpoint(compiled, x, use_reentrant=is_reentrant))


@pytest.mark.usefixtures("budget")
def test_attention_with_dropout() -> None:
    def attend(q: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    compiled = native(lambda q, v: checkpoint(attend, q, v, use_reentrant=False))
    q, v, weights = torch.randn(1, 2, 16, 8), torch.randn(1, 2, 16, 8, requires_grad=True), torch.randn(1, 2, 16, 8)
    loss = (compiled(q, v) * weights).sum()
    loss.backward()
    # The loss is linear in `v`.
    assert (v.grad * v).sum().item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-4)


def test_a_checkpoint_saves_the_seed_and_not_the_mask() -> None:
    saved: list[Tensor] = []
    compiled = native(lambda x: checkpoint(NOISE["dropout"], x, use_reentrant=False))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(x := torch.ones(1000, requires_grad=True))
    assert [tensor.numel() for tensor in saved if tensor.data_ptr() != x.data_ptr()] == [1]


def saved_by(compiled: Callable[..., Tensor], *arguments: Tensor) -> list[Tensor]:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(*arguments)
    return [tensor for tensor in saved if all(tensor.data_ptr() != given.data_ptr() for given in arguments)]


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.silu, F.hardswish])
def test_a_convolutional_block_saves_one_tensor_beside_its_result(activation: Callable[[Tensor], Tensor]) -> None:
    def block(x: Tensor, w: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(activation(F.batch_norm(F.conv2d(x, w), None, None, gain, bias, training=True)), w)

    arguments = [torch.randn(shape, requires_grad=True) for shape in [(4, 8, 6, 6), (8, 8, 1, 1), (8,), (8,)]]
    assert [tensor.numel() for tensor in saved_by(native(block), *arguments) if tensor.numel() > 8] == [1152, 1152]
    check_gradients(block, tuple(x.detach() for x in arguments))


@pytest.mark.parametrize(("large_bytes", "saved"), [(1 << 20, 2), (1 << 10, 1)])
def test_a_large_activation_is_recomputed_from_its_input(
    large_bytes: int, saved: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    def layers(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = x @ up
        return (hidden * (1 + torch.tanh(hidden + 0.04 * hidden**3))) @ down

    monkeypatch.setattr("sateen._saving.LARGE_BYTES", large_bytes)
    arguments = [torch.randn(shape, requires_grad=True) for shape in [(16, 4), (4, 32), (32, 4)]]
    assert [tensor.numel() for tensor in saved_by(native(layers), *arguments)] == [16 * 32] * saved
    check_gradients(layers, tuple(x.detach() for x in arguments))


def test_a_cross_entropy_saves_nothing_as_large_as_its_logits() -> None:
    saved = saved_by(native(F.cross_entropy), torch.randn(8, 50, requires_grad=True), torch.randint(50, (8,)))
    assert all(tensor.numel() <= 8 for tensor in saved)


def test_nothing_is_recomputed_from_an_argument_that_has_changed() -> None:
    def function(x: Tensor, scale: Tensor) -> Tensor:
        result = (x.sin() + (x * (scale + 1)).tanh()).sum()
        scale.mul_(3)
        return result

    x = torch.randn(64, requires_grad=True)
    assert_near(*(torch.autograd.grad(run(x, torch.ones(())), x)[0] for run in (native(function), function)))
