"""Seeing inside `torch.compile`: `sateen.explain`, kernels in PyTorch's profiler, and `SATEEN_DUMP`."""

import linecache
import shlex
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import checks
import pytest
import sateen
import torch
from checks import native
from sateen import trace
from torch import Tensor, nn


def explain(function: Any, *arguments: Any, freezing: bool = False, **keywords: Any) -> sateen.Explanation:
    return sateen.explain(function, *arguments, options={"device": checks.SIMULATOR, "freezing": freezing}, **keywords)


def text(line: Any) -> str:
    return linecache.getline(line.file, line.number).strip()


def mixed(x: Tensor, weights: Tensor) -> Tensor:
    scaled = x * 2
    shares = scaled / scaled.sum(1, keepdim=True)
    product = shares @ weights
    ordered = product.logcumsumexp(1)
    return ordered + 1


def broken(x: Tensor) -> Tensor:
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def test_kernels_remarks_and_fallbacks_have_their_lines() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("error", sateen.FallbackWarning)
        found = explain(mixed, torch.randn(8, 16), torch.randn(16, 4))
    (graph,) = found.graphs
    lines = [[text(line) for line in kernel.lines] for kernel in graph.kernels]
    assert lines[0] == ["scaled = x * 2", "shares = scaled / scaled.sum(1, keepdim=True)"]
    assert lines[-1] == ["return ordered + 1"]
    assert ["product = shares @ weights"] in lines and graph.launches == len(lines)
    assert any(text(it.line).startswith("product") and "is not fused" in it.message for it in graph.remarks)
    (fallback,) = graph.fallbacks
    assert text(fallback.line).startswith("ordered") and "aten.logcumsumexp" in fallback.message
    assert graph.bytes_moved > 0 and graph.bytes_saved > 0 and not found.breaks
    assert all(kernel.seconds is None and kernel.instructions is None for kernel in graph.kernels)
    for part in (graph.kernels[0].name, f"{fallback.line}: aten.logcumsumexp", "scaled = x * 2", "is not fused"):
        assert part in str(found)


def test_launches_of_one_kernel_have_each_their_own_line() -> None:
    def twice(x: Tensor, weights: Tensor) -> Tensor:
        first = x @ weights
        return first @ weights

    (graph,) = explain(twice, torch.randn(8, 8), torch.randn(8, 8)).graphs
    lines = [text(line) for kernel in graph.kernels for line in kernel.lines]
    assert list(dict.fromkeys(lines)) == ["first = x @ weights", "return first @ weights"]


def test_pytorchs_own_modules_and_functions_show_no_line_of_rust() -> None:
    x = torch.randn(8, 8)
    found = explain(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), x)
    files = {Path(line.file).name for kernel in found.graphs[0].kernels for line in kernel.lines}
    assert files == {"normalization.py", "linear.py"}
    for report in (found, explain(torch.linalg.matrix_power, x, 3)):
        assert "is not fused" in str(report) and ".rs" not in str(report)


def test_a_break_gives_two_graphs_and_a_backward_pass_another() -> None:
    found = explain(broken, torch.randn(8))
    assert [[text(kernel.lines[0]) for kernel in graph.kernels] for graph in found.graphs] == [
        ["x = x.sin()"],
        ["return x.cos()"],
    ]
    assert [text(reason.line) for reason in found.breaks] == ["torch._dynamo.graph_break()"]
    x = torch.randn(8, requires_grad=True)
    found = explain(lambda x: x.sin().sum().backward(), x)
    assert [graph.stage for graph in found.graphs] == ["forward", "backward"] and x.grad is None


def test_times_are_for_each_launch_that_is_repeated(device: str) -> None:
    class Scaled(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            return (x @ self.weight.exp()).softmax(0)

    with torch.no_grad():
        found = explain(Scaled(16, 16), torch.randn(8, 16), time=True, freezing=True)
    kernels = found.graphs[0].kernels
    assert kernels[0].is_once and kernels[0].seconds is None and found.graphs[0].launches >= 2
    for kernel in (kernel for kernel in kernels if not kernel.is_once):
        if device.startswith("sim:"):
            assert kernel.instructions and kernel.seconds is None and "simulated instructions" in str(found)
        else:
            assert kernel.seconds and kernel.roofline and kernel.bound and "of the roofline" in str(found)


def test_it_changes_no_argument_buffer_or_generator() -> None:
    def change(x: Tensor, alias: Tensor, result: Tensor, log: list[int], lock: object) -> Tensor:
        x.add_(1)
        result.mul_(2)
        log.append(1)
        assert alias.data_ptr() == x.data_ptr()
        return alias + torch.rand_like(x)

    x = torch.zeros(4)
    result = torch.ones(4, requires_grad=True) * 3
    log: list[int] = []
    model = nn.BatchNorm1d(4)
    state = torch.get_rng_state()
    assert explain(change, x, x[:], result, kwargs={"log": log, "lock": threading.Lock()}).graphs
    assert explain(model, torch.ones(3, 4)).graphs and explain(model.forward, torch.ones(3, 4)).graphs
    assert (x.tolist(), x._version, result.tolist(), log) == ([0] * 4, 0, [3] * 4, [])
    assert model.num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())


def test_dynamo_neither_remembers_it_nor_forgets_other_functions() -> None:
    other = native(lambda x: x + 1)
    other(torch.ones(2))
    compiled = torch.compile(broken, backend="sateen", options={"device": checks.SIMULATOR})
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in (3, 4, 5):
            assert len(explain(compiled, torch.ones(size)).graphs) == 2
        compiled(torch.ones(6))
        for size in (3, 4):
            assert len(explain(compiled, torch.ones(size)).graphs) == 2
        before = checks.graphs()
        other(torch.ones(2))
        assert checks.graphs() == before
        compiled(torch.ones(6))
        # Its sizes are still static, and it can still be compiled again.
        before = checks.graphs()
        compiled(torch.ones(7))
        assert checks.graphs() == before + 2


def test_the_functions_exception_comes_through() -> None:
    with pytest.raises(sateen.OutOfRange):
        explain(lambda x, at: x[at], torch.ones(3), torch.tensor([3]))
    with pytest.raises(ValueError, match="default mode"):
        sateen.explain(broken, torch.ones(3), options={"mode": "max-autotune"})


def test_the_profiler_shows_each_kernel_only_while_it_runs() -> None:
    def function(x: Tensor) -> Tensor:
        return (x.exp().softmax(1) @ x).sum(0)

    x = torch.randn(8, 8)
    names = [kernel.name for kernel in explain(function, x).graphs[0].kernels]
    compiled = native(function)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
        compiled(x)
    compiled(x)
    events = [event for event in profile.events() if event.name in names]
    assert len(names) > 1 and [event.name for event in events] == names * 2
    assert all(event.cpu_parent is not None for event in events)


@pytest.mark.cpu
def test_the_profiler_shows_the_kernels_of_a_replay() -> None:
    x = torch.randn(8, 8)
    compiled = native(lambda x: x.softmax(1) @ x)
    with trace.capture("names") as capture:
        compiled(x)
    names = [launch.kernel for launch in capture.launches()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with sateen.Graph() as graph:
            compiled(x)
        graph.replay()
    assert [event.name for event in profile.events() if event.name in names] == names


@pytest.mark.gpu
def test_the_profiler_has_the_gpus_time_of_each_launch() -> None:
    x = torch.randn(1024, 1024)
    (kernel,) = explain(lambda x: x.softmax(1), x).graphs[0].kernels
    compiled = native(lambda x: x.softmax(1))
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
        torch.cuda.synchronize()
    (launch,) = (event for event in profile.events() if event.name == kernel.name)
    assert [own.name for own in launch.kernels] == [f"fused_{kernel.name.rpartition('_')[0]}"]
    assert launch.device_time_total > 0


def command(*words: object, folder: Path) -> str:
    full = [sys.executable, "-m", "sateen", *map(str, words)]
    return subprocess.run(full, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_dump_runs_as_its_first_line_says(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, device: str) -> None:
    class Model(nn.Linear):
        def forward(self, x: Tensor, count: int, row: Tensor) -> Tensor:
            return super().forward(x.t()) + row + torch.arange(count).sum() + torch.rand(())

    folder = tmp_path / "new/graphs"
    monkeypatch.setenv("SATEEN_DUMP", str(folder))
    with torch.no_grad():
        native(Model(6, 4), dynamic=True, freezing=True)(torch.randn(6, 5), 3, torch.randn(4).expand(5, 4))
    (path,) = folder.iterdir()
    words = shlex.split(path.read_text().partition("\n")[0])
    assert words[:4] == ["//", "sateen", "run", path.name] and "5x4" in command(*words[2:], folder=folder)
    assert "Benchmark Results" in command("bench", *words[3:], "--profile", folder=folder)
    assert "Choices in" in command("tune", *words[3:], "--budget", "0", folder=folder)


def test_a_dump_replaces_nothing_and_stays_in_its_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def call() -> None:
        torch._dynamo.reset()
        backend = torch._dynamo.lookup_backend("sateen")
        torch.compile(broken, backend=lambda *graph: backend(*graph, name="../a\nb"))(torch.ones(3))

    monkeypatch.setenv("SATEEN_DUMP", str(tmp_path))
    call()
    paths = sorted(tmp_path.iterdir())
    assert len(paths) == 2 and all(path.match("___a_b-*.mlir") for path in paths)
    paths[0].write_text("my edit")
    call()
    assert sorted(tmp_path.iterdir()) == paths and paths[0].read_text() == "my edit"
    monkeypatch.setenv("SATEEN_DUMP", str(paths[0]))
    with pytest.warns(UserWarning, match="SATEEN_DUMP: cannot write"):
        call()
