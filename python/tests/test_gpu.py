"""What only a card can show: PyTorch's own allocator, generator, autograd threads and CUDA graph trees."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import sateen
import torch
from checks import assert_near, assert_same, native
from torch import Tensor, nn
from torch._dynamo.utils import counters

pytestmark = pytest.mark.gpu

GRAPH_MODES = ["reduce-overhead", "max-autotune"]


@pytest.fixture(autouse=True)
def _no_fault_is_left() -> Iterator[None]:
    counters["inductor"].clear()
    yield
    sateen.synchronize()


@pytest.fixture
def replays(monkeypatch: pytest.MonkeyPatch) -> list[object]:
    """Each CUDA graph as it is replayed."""
    replayed: list[object] = []
    replay = torch.cuda.CUDAGraph.replay

    def note(graph: Any) -> None:
        replayed.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", note)
    return replayed


def classifier() -> nn.Module:
    return nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50))


def train(model: nn.Module, run: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """The losses of eight steps."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run(tokens), tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_result_can_grow() -> None:
    result = native(lambda x: x + 1)(torch.ones(4))
    assert result.resize_(1 << 20)[:4].tolist() == [2] * 4


@pytest.mark.alone
def test_a_call_reclaims_what_pytorch_has_cached() -> None:
    """The card is filled with blocks that are each too small for the result."""
    compiled = native(lambda x, n: x.expand(n, -1) + 1, dynamic=True)
    x = torch.zeros(1024)
    compiled(x, 2)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    blocks = [torch.empty(free // 10, dtype=torch.uint8) for _ in range(7)]
    del blocks
    assert compiled(x, free // 2 // x.nbytes)[-1, -1] == 1
    torch.cuda.empty_cache()


def test_random_numbers_differ_on_each_replay_and_follow_the_seed() -> None:
    compiled = native(lambda x: x + torch.rand_like(x))
    x = torch.zeros(256)
    graph = torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)

    def draws() -> list[Tensor]:
        torch.manual_seed(1)
        return [(graph.replay(), result.clone())[1] for _ in range(2)]

    first, second = draws()
    assert not torch.equal(first, second)
    assert_same(draws(), [first, second])


def test_backward_runs_on_autograds_thread_and_the_forwards_stream() -> None:
    """That thread has no current CUDA context until something gives it one."""
    compiled = native(lambda x: (x.sin() * x).sum())
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        for _ in range(2):
            torch.cuda._sleep(1 << 28)
            x = torch.randn(1000, requires_grad=True)
            (gradient,) = torch.autograd.grad(compiled(x), x)
            assert_near(gradient, (x.cos() * x + x.sin()).detach())


def test_a_whole_training_step_can_be_captured() -> None:
    model = classifier()
    tokens = torch.randint(0, 50, (64,))
    side = torch.cuda.Stream()
    eager = copy.deepcopy(model)
    compiled = native(model)

    def step(run: Callable[[Tensor], Tensor], owner: nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(run(tokens).square().mean(), list(owner.parameters()))

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(compiled, model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        gradients = step(compiled, model)
    for _ in range(2):
        tokens.random_(0, 50)
        graph.replay()
        for got, expected in zip(gradients, step(eager, eager), strict=True):
            assert_near(got, expected)


@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs", *GRAPH_MODES])
def test_training_follows_eager(mode: str, replays: list[object]) -> None:
    model = classifier()
    tokens = torch.randint(0, 50, (64,))
    eager = copy.deepcopy(model)
    losses = train(model, torch.compile(model, backend="sateen", mode=mode), tokens)
    assert_near(losses, train(eager, eager, tokens), 1e-3)
    assert losses[-1] < losses[0]
    # The forward graph and the backward one.
    assert len(set(map(id, replays))) >= 2 if mode in GRAPH_MODES else not replays
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize("freezing", [False, True])
def test_replays_see_new_inputs_sizes_and_weights(freezing: bool, replays: list[object]) -> None:
    model = classifier()
    compiled = native(model, dynamic=True, mode="reduce-overhead", freezing=freezing)
    with torch.no_grad():
        for count in (8, 8, 8, 8, 20, 20, 20, 8):
            tokens = torch.randint(0, 50, (count,))
            model[2].weight.normal_()
            assert_near(compiled(tokens), model(tokens))
    assert len(set(map(id, replays))) >= 2


def test_dropout_differs_between_the_replays_of_a_mode(replays: list[object]) -> None:
    compiled = native(lambda x: nn.functional.dropout(x, 0.5), mode="reduce-overhead")
    assert len({tuple(compiled(torch.ones(128)).tolist()) for _ in range(5)}) == 5
    assert replays


def test_a_cache_is_updated_once_by_each_replay(replays: list[object]) -> None:
    cache = torch.zeros(8)
    torch._dynamo.mark_static_address(cache)
    compiled = native(lambda cache, x: cache.add_(x) * 2, mode="reduce-overhead")
    assert [compiled(cache, torch.ones(8))[0].item() for _ in range(5)] == [2, 4, 6, 8, 10]
    assert replays


@pytest.mark.parametrize(
    "function",
    [lambda x: x.add_(1) * 2, lambda x: x.cpu() + 1],
    ids=["changes an argument that may move", "uses the CPU"],
)
def test_a_graph_that_cannot_be_replayed_runs_directly(function: Callable[[Tensor], Tensor]) -> None:
    compiled = native(function, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(8)
        same = x.clone()
        assert_same((compiled(x), x), (function(same), same))
    assert counters["inductor"]["cudagraph_skips"] == 1


def test_a_bad_index_in_the_replay_of_a_mode_is_raised(replays: list[object]) -> None:
    compiled = native(lambda i, t: nn.functional.embedding(i, t), mode="reduce-overhead")
    table = torch.randn(5, 4)
    good = torch.tensor([4, 0])
    for indices in (good, good, good, torch.tensor([0, 5])):
        compiled(indices, table)
    torch.cuda.synchronize()
    assert replays
    with pytest.raises(IndexError, match="out of range"):
        compiled(good, table)
    assert_same(compiled(good, table), table[good])


def test_replays_follow_a_change_of_the_switch_for_convolutions(monkeypatch: pytest.MonkeyPatch) -> None:
    # TF32 has no room for the last bit.
    x = torch.full((4, 32, 16, 16), 1 + 2**-16)
    weights = torch.ones(32, 32, 1, 1)
    compiled = native(lambda x, weights: nn.functional.conv2d(x, weights), mode="reduce-overhead")
    has_tf32 = not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
    for is_allowed in (True, False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        for _ in range(3):
            assert (compiled(x, weights).max().item() == 32) == (is_allowed and has_tf32)


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
def test_pytorchs_own_ops_are_replayed_between_sateens(replays: list[object]) -> None:
    def function(x: Tensor) -> Tensor:
        return (x * 2).logcumsumexp(1).exp()

    compiled = torch.compile(function, backend="sateen", mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(8, 16)
        assert_near(compiled(x), function(x))
    assert replays
