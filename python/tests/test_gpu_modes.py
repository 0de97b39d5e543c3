"""The modes of `torch.compile`, as far as they can be checked on the CPU."""

import copy
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
from checks import assert_near, assert_same, check, native
from sateen import _call, _graphs
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, cudagraph_trees

pytestmark = pytest.mark.cpu


@pytest.fixture
def searches(monkeypatch: pytest.MonkeyPatch) -> mock.Mock:
    spy = mock.Mock(wraps=_call._tuned)
    monkeypatch.setattr(_call, "_tuned", spy)
    return spy


@pytest.fixture
def recordings(monkeypatch: pytest.MonkeyPatch) -> mock.Mock:
    """Takes the CPU for a GPU, and stands in for the trees, with the signature of this release of PyTorch."""
    record = mock.create_autospec(compile_fx.cudagraphify, side_effect=lambda call, *_, **__: call)
    monkeypatch.setattr(compile_fx, "cudagraphify", record)
    monkeypatch.setattr(_graphs, "_devices", lambda _: {torch.device("cuda:3")})
    counters["inductor"].clear()
    return record


@pytest.mark.parametrize("mode", _graphs.MODES)
def test_a_mode_gives_eagers_result_and_tunes_if_it_says_so(mode: str, searches: mock.Mock) -> None:
    compiled = torch.compile(lambda x: x.softmax(1), backend="sateen", mode=mode)
    x = torch.randn(16, 96)
    for _ in range(3):
        assert_near(compiled(x), x.softmax(1))
    assert searches.call_count == mode.startswith("max-autotune")


def test_tuning_changes_no_argument_and_serves_other_sizes() -> None:
    calls = [(torch.randn(rows, 40),) for rows in (24, 7)]
    check(lambda x: x.add_(1).sum(1), *calls, dynamic=True, mode="max-autotune")


def test_frozen_weights_are_tuned_with() -> None:
    model = nn.Linear(24, 40)
    x = torch.randn(16, 24)
    compiled = native(model, freezing=True, mode="max-autotune")
    with torch.no_grad():
        for _ in range(2):
            assert_near(compiled(x), model(x))
            model.weight.normal_()


def test_a_bad_index_in_the_tuned_call_is_raised() -> None:
    compiled = native(lambda i, t: nn.functional.embedding(i, t), mode="max-autotune")
    table = torch.randn(5, 4)
    with pytest.raises(IndexError):
        compiled(torch.tensor([5]), table)
    assert_same(compiled(torch.tensor([4]), table), table[4:])


def test_both_passes_of_training_go_to_the_trees(recordings: mock.Mock) -> None:
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    x = torch.randn(5, 4)
    eager = copy.deepcopy(model)
    native(model, mode="reduce-overhead")(x).square().sum().backward()
    eager(x).square().sum().backward()
    assert_near(model[1].weight.grad, eager[1].weight.grad)

    forward, backward = recordings.call_args_list
    for call, is_backward in ((forward, False), (backward, True)):
        found = [call.kwargs[name] for name in ("device_index", "is_backward", "is_inference")]
        assert found == [3, is_backward, False]
    # Only `x` is copied, and what changes are the norm's three buffers.
    assert len(forward.args[1]) == len(forward.kwargs["placeholders"]) - 1
    assert len(forward.kwargs["mutated_input_idxs"]) == 3
    assert set(forward.kwargs["mutated_input_idxs"]) < set(forward.args[1])
    assert backward.args[1] and not any(
        "tangent" in backward.kwargs["placeholders"][at].name for at in backward.args[1]
    )


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x.nonzero() + 1])
def test_a_graph_that_reads_data_back_is_skipped(function: Callable[[Tensor], Tensor], recordings: mock.Mock) -> None:
    check(function, (torch.arange(4),), mode="reduce-overhead", fallback=True)
    assert not recordings.called and counters["inductor"]["cudagraph_skips"] == 1


def test_the_trees_hear_of_a_backward_pass_that_is_skipped(
    recordings: mock.Mock, monkeypatch: pytest.MonkeyPatch
) -> None:
    find = mock.create_autospec(cudagraph_trees.get_manager)
    find.return_value = mock.create_autospec(cudagraph_trees.CUDAGraphTreeManager, instance=True)
    monkeypatch.setattr(cudagraph_trees, "get_manager", find)
    monkeypatch.setattr(_graphs, "_obstacle", mock.Mock(side_effect=[None, "an obstacle"]))
    x = torch.randn(4, requires_grad=True)
    native(lambda x: x.sin(), mode="reduce-overhead")(x).sum().backward()
    assert_near(x.grad, x.detach().cos())
    assert recordings.call_count == 1
    find.return_value.set_to_running_backward.assert_called_once()


def test_the_cpu_has_no_graphs_to_skip(monkeypatch: pytest.MonkeyPatch) -> None:
    record: Any = mock.Mock()
    monkeypatch.setattr(compile_fx, "cudagraphify", record)
    counters["inductor"].clear()
    check(lambda x: x.add_(1), (torch.ones(3),), mode="reduce-overhead")
    assert not record.called and not counters["inductor"]["cudagraph_skips"]
