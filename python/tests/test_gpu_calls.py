"""Calls on a GPU's tensors: memory, streams, captures and faults.

These also run on the mock driver, from `test_gpu_mock.py`. So eager computes only on the CPU here.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import sateen
import torch
from checks import assert_near, assert_same, native
from torch import Tensor, nn

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda:0")
# About half a second of a card's clock. The mock driver runs nothing until something waits.
LONG = 1 << 30


@pytest.fixture(autouse=True)
def _cpu_by_default(_fresh_start: None) -> Iterator[None]:
    torch.set_default_device(None)
    yield
    # No test may leave a fault behind.
    sateen.synchronize()


def on_gpu(*tensors: Tensor) -> list[Tensor]:
    copies = [tensor.to(GPU) for tensor in tensors]
    torch.cuda.synchronize()
    return copies


def waits(call: Callable[[], object]) -> bool:
    """Whether a call, other than the first, returns only after earlier work on its stream."""
    call()
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    earlier = torch.cuda.current_stream().record_event()
    call()
    return bool(earlier.query())


def captured(call: Callable[[], Any]) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch._dynamo.config.patch(error_on_recompile=True), torch.cuda.graph(graph):
        result = call()
    return graph, result


def block(x: Tensor, weights: Tensor) -> Tensor:
    """Needs an arena."""
    return (x @ weights).softmax(0) @ weights.t()


def look_up(indices: Tensor, table: Tensor) -> Tensor:
    return nn.functional.embedding(indices, table)


class Scaled(nn.Module):
    """Has work that depends only on its weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.exp()


def test_results_have_eagers_values_types_and_strides() -> None:
    def function(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return block(x, weights), x.t() + 1, x.sum(), x > 0, x.to(torch.bfloat16), x.narrow(0, 0, 0) * 2

    arguments = torch.randn(24, 16), torch.randn(16, 8)
    results = native(function)(*on_gpu(*arguments))
    assert all(result.device == GPU for result in results)
    assert_same([result.cpu() for result in results], function(*arguments), 1e-4)


def test_sizes_may_be_left_to_the_call() -> None:
    compiled = native(lambda x, n: x.sum(0) * n, dynamic=True)
    for rows in (3, 70):
        x = torch.randn(rows, 5)
        assert_near(compiled(x.to(GPU), rows + 4).cpu(), x.sum(0) * (rows + 4))


def test_pytorch_counts_a_result_and_gets_the_arena_back() -> None:
    compiled = native(block)
    arguments = on_gpu(torch.randn(32, 16), torch.randn(16, 8))
    compiled(*arguments)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = compiled(*arguments)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() == before + result.nbytes
    del result
    assert torch.cuda.memory_allocated() == before


def test_running_out_of_memory_is_pytorchs_error() -> None:
    compiled = native(lambda x, n: x.expand(n, -1) + 1, dynamic=True)
    (x,) = on_gpu(torch.zeros(1024))
    with pytest.raises(torch.OutOfMemoryError):
        compiled(x, 1 << 29)
    assert compiled(x, 2).cpu().sum() == 2048


def test_a_call_runs_on_the_current_stream_of_any_thread() -> None:
    compiled = native(lambda x: x * 2)
    side = torch.cuda.Stream()
    (x,) = on_gpu(torch.zeros(64))
    compiled(x)
    torch.cuda.synchronize()

    def on_the_side() -> Tensor:
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG)
            return compiled(x.fill_(3)).cpu()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_the_side).result().unique().tolist() == [6]


def test_a_recorded_result_is_not_reused_while_another_stream_reads_it() -> None:
    compiled = native(lambda x: x + 1)
    side = torch.cuda.Stream()
    zeros, ones = on_gpu(torch.zeros(4096), torch.ones(4096))
    result = compiled(zeros)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        late = compiled(result)
    result.record_stream(side)
    del result
    assert compiled(ones).cpu().unique().tolist() == [2]
    torch.cuda.synchronize()
    assert late.cpu().unique().tolist() == [2]


def test_an_argument_is_overwritten_in_place() -> None:
    def function(cache: Tensor, new: Tensor) -> Tensor:
        return cache.add_(new).sum()

    cache, new = on_gpu(torch.ones(40), torch.arange(40.0))
    assert native(function)(cache, new).cpu() == 820
    assert_same(cache.cpu(), torch.arange(40.0) + 1)


def test_no_call_waits_for_its_stream() -> None:
    indices, table = on_gpu(torch.tensor([4, 0]), torch.randn(5, 4))
    gather = native(look_up)
    frozen = native(Scaled(table), freezing=True)
    (x,) = on_gpu(torch.randn(3, 5))
    assert waits(lambda: gather(indices, table).cpu())
    assert not waits(lambda: gather(indices, table))
    assert not waits(lambda: frozen(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_a_cpu_scalar_passes_without_a_wait(dtype: torch.dtype) -> None:
    compiled = native(lambda x, scale: x * scale)
    x = torch.randn(9)
    (copy,) = on_gpu(x)
    for value in (3, 0):
        scale = torch.tensor(value).to(dtype)
        assert_same(compiled(copy, scale).cpu(), x * scale)
    assert not waits(lambda: compiled(copy, scale))


def test_cpu_indices_and_an_element_of_a_cpu_tensor_pass() -> None:
    def function(x: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
        return torch.ops.aten.index(x, [indices]) * scales.select(0, 2)

    x = torch.randn(9, 2)
    indices = torch.tensor([8, 0, 3, 0, 5])[::2]
    scales = torch.randn(4)
    compiled = native(function)
    (copy,) = on_gpu(x)
    assert_same(compiled(copy, indices, scales).cpu(), function(x, indices, scales))
    assert not waits(lambda: compiled(copy, indices, scales))


def test_frozen_weights_serve_every_stream_and_notice_a_write() -> None:
    x = torch.randn(8, 16)
    weight = torch.randn(16, 8)
    copy, gpu_weight = on_gpu(x, weight)
    model = Scaled(gpu_weight)
    side = torch.cuda.Stream()
    compiled = native(model, freezing=True)
    compiled(copy)
    model.weight.copy_(weight * 2)
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    compiled(copy)
    with torch.cuda.stream(side):
        assert_near(compiled(copy).cpu(), x @ (weight * 2).exp())


def test_what_is_derived_from_frozen_weights_is_pytorchs_and_goes_with_them() -> None:
    compiled = native(lambda model, x: model(x), freezing=True)
    (x,) = on_gpu(torch.randn(8, 32))
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = Scaled(torch.randn(32, 32).to(GPU))
    compiled(model, x)
    assert torch.cuda.memory_allocated() == before + 2 * model.weight.nbytes
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_a_captured_call_replays_on_new_data_and_outlives_its_function() -> None:
    compiled = native(block)
    weights = torch.randn(16, 8)
    x, gpu_weights = on_gpu(torch.randn(24, 16), weights)
    compiled(x, gpu_weights)
    graph, result = captured(lambda: compiled(x, gpu_weights))  # noqa: F821
    del compiled
    torch._dynamo.reset()
    gc.collect()
    other = native(lambda x, weights: block(x + 1, weights))
    for _ in range(2):
        fresh = torch.randn(24, 16)
        x.copy_(fresh)
        graph.replay()
        other(x, gpu_weights)
        assert_near(result.cpu(), block(fresh, weights))


def test_a_kernel_may_be_loaded_during_a_capture() -> None:
    compiled = native(lambda x: x.sum(1), dynamic=True)
    long = torch.randn(2, 40_000)
    short, gpu_long = on_gpu(torch.randn(3, 7), long)
    compiled(short)
    graph, result = captured(lambda: compiled(gpu_long))
    graph.replay()
    assert_near(result.cpu(), long.sum(1))


def test_a_replay_sees_frozen_weights_change() -> None:
    x = torch.randn(8, 16)
    weight = torch.randn(16, 8)
    copy, gpu_weight = on_gpu(x, weight)
    model = Scaled(gpu_weight)
    compiled = native(model, freezing=True)
    compiled(copy)
    graph, result = captured(lambda: compiled(copy))
    for scale in (1, 2):
        model.weight.copy_(weight * scale)
        graph.replay()
        assert_near(result.cpu(), x @ (weight * scale).exp())
        assert_near(compiled(copy).cpu(), x @ (weight * scale).exp())


def test_a_capture_keeps_the_value_of_a_cpu_scalar_as_eager_does() -> None:
    compiled = native(lambda x, scale: x * scale)
    scale = torch.tensor(3.0)
    (x,) = on_gpu(torch.ones(4))
    compiled(x, scale)
    graph, result = captured(lambda: compiled(x, scale))
    scale.fill_(5)
    graph.replay()
    assert (result.cpu().tolist(), compiled(x, scale).cpu().tolist()) == ([3] * 4, [5] * 4)


def test_a_bad_index_is_raised_once_by_a_wait_or_by_the_next_call() -> None:
    compiled = native(look_up)
    table = torch.randn(5, 4)
    good, bad, gpu_table = on_gpu(torch.tensor([4, 0]), torch.tensor([0, 5]), table)
    place = f"test_gpu_calls.py:{look_up.__code__.co_firstlineno + 1}:.*out of range"
    compiled(bad, gpu_table)
    with pytest.raises(IndexError, match=place):
        sateen.synchronize()
    compiled(bad, gpu_table)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match=place):
        compiled(good, gpu_table)
    assert_same(compiled(good, gpu_table).cpu(), table[[4, 0]])


def test_a_bad_index_is_raised_where_the_graph_reads_back() -> None:
    compiled = native(lambda indices, table: look_up(indices, table).cpu())
    with pytest.raises(IndexError, match="out of range"):
        compiled(*on_gpu(torch.tensor([5]), torch.randn(5, 4)))


def test_a_bad_index_in_a_replay_is_raised() -> None:
    compiled = native(look_up)
    indices, table = on_gpu(torch.tensor([4, 0]), torch.randn(5, 4))
    compiled(indices, table)
    graph, _ = captured(lambda: compiled(indices, table))
    indices.fill_(7)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="out of range"):
        compiled(indices, table)


def test_a_bad_index_in_the_last_call_is_reported_at_exit() -> None:
    prelude = "import mock_cuda\n" if "mock_cuda" in sys.modules else ""
    script = (
        "import torch\n"
        "compiled = torch.compile(lambda i, t: torch.nn.functional.embedding(i, t), backend='sateen')\n"
        "compiled(torch.tensor([5]).to('cuda:0'), torch.ones(5, 4).to('cuda:0'))\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", prelude + script], env=environment, capture_output=True, text=True)
    assert "sateen.OutOfRange" in ran.stderr and "out of range" in ran.stderr, ran.stderr


def test_a_tuned_call_is_right_and_can_be_captured() -> None:
    compiled = native(lambda x: x.softmax(1), mode="max-autotune-no-cudagraphs")
    x = torch.randn(16, 96)
    (copy,) = on_gpu(x)
    assert_near(compiled(copy).cpu(), x.softmax(1))
    graph, result = captured(lambda: compiled(copy))
    graph.replay()
    assert_near(result.cpu(), x.softmax(1))
