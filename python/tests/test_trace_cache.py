"""A graph that was traced before comes from the cache, unless anything differs that the trace could depend on."""

import contextlib
import copy
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import sateen
import torch
import torch.nn.functional as F
from checks import assert_near, assert_same, native
from torch import Tensor, nn, randn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def afresh(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, bool]:
    """The result in a process that has compiled nothing, and whether the cache had the trace."""
    torch._dynamo.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    result = native(function, **options)(*arguments)
    return result, counters["aot_autograd"]["autograd_cache_hit"] > hits


def test_a_training_step_is_the_same_from_the_cache() -> None:
    def step(model: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(torch.tanh, model(x) * torch.tensor([1.0, 2.0, 3.0]), use_reentrant=False).sum()

    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(1e-9)), randn(5, 4)
    reference = copy.deepcopy(model)
    for is_known in (False, True):
        loss, is_hit = afresh(step, model, x)
        assert is_hit == is_known
        expected = torch.autograd.grad(step(reference, x), [reference[0].weight])
        for _ in range(2):
            assert_same(torch.autograd.grad(loss, [model[0].weight], retain_graph=True), expected, 1e-4)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_frozen_weights_are_those_of_the_model_at_hand() -> None:
    x = randn(5, 4)
    with torch.no_grad():
        for is_known in (False, True):
            model = nn.Sequential(nn.Linear(4, 3))
            result, is_hit = afresh(model, x, freezing=True)
            assert is_hit == is_known
            assert_near(result, model(x))


def attend(x: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x) @ x.mT + torch.ones(())


@contextlib.contextmanager
def changed(setter: Callable[[Any], object], inside: object, outside: object) -> Any:
    setter(inside)
    try:
        yield
    finally:
        setter(outside)


MODES: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "autocast": lambda: torch.autocast(torch.get_default_device().type, torch.bfloat16),
    "no gradients": torch.no_grad,
    "attention's kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "default type": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "determinism": lambda: changed(torch.use_deterministic_algorithms, True, False),
    "memory budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
}


def test_each_mode_layout_and_option_has_an_entry_of_its_own() -> None:
    x = randn(1, 2, 8, 8)
    assert [afresh(attend, x)[1] for _ in range(2)] == [False, True]
    for name, mode in MODES.items():
        with mode():
            assert not afresh(attend, x)[1], name
    for other in (x.mT, x.double(), x[:, :1], randn(2, 2, 8, 8)[1:], x.clone().requires_grad_()):
        result, is_hit = afresh(attend, other)
        assert not is_hit
        assert_near(result, attend(other))
    assert not afresh(attend, x, freezing=True)[1]


def test_numbers_count_by_their_bits() -> None:
    for number in (0.0, -0.0, 0, 1e-30):
        result, is_hit = afresh(lambda x, number=number: torch.copysign(x, torch.full_like(x, number)), torch.ones(2))
        assert not is_hit and result.signbit().all() == (str(number) == "-0.0")


def test_guards_on_sizes_come_with_an_entry() -> None:
    def function(x: Tensor, side: int) -> Tensor:
        return F.avg_pool2d(x, [side, side])

    for side, length, is_known in [(2, 8, False), (2, 10, True), (3, 8, False), (3, 11, True), (2, 12, True)]:
        x = randn(5, length, length + 7)
        result, is_hit = afresh(function, x, side, dynamic=True)
        assert is_hit == is_known
        assert_near(result, function(x, side))
    assert_near(native(function, dynamic=True)(x, 4), function(x, 4))


def test_what_dynamo_knows_of_a_size_is_in_the_key() -> None:
    def function(x: Tensor) -> Tensor:
        # Both branches give the same graph, but only in the first is the slice known to be whole.
        if len(x) <= 6:
            pass
        return x[:6] * 2

    for length in (4, 9):
        x = randn(length)
        assert_same(afresh(function, x, dynamic=True)[0], function(x))


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
def test_arguments_that_overlap_do_not_get_the_entry_of_separate_ones() -> None:
    def function(x: Tensor, y: Tensor) -> Tensor:
        x.add_(10)
        return x * y

    for start in (4, 2, 4, 2):
        got, expected = torch.arange(8.0), torch.arange(8.0)
        result, _ = afresh(function, got[:4], got[start : start + 4], fallback=True)
        assert_same((result, got), (function(expected[:4], expected[start : start + 4]), expected))
    assert [afresh(function, randn(4), randn(4))[1] for _ in range(2)] == [False, True]
    with pytest.raises(sateen.Unsupported, match="overlaps another"):
        native(function)(got[:4], got[2:6])


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
def test_a_custom_op_is_traced_each_time() -> None:
    for factor in (2, 3):
        with torch.library._scoped_library("cache_test", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            result, is_hit = afresh(lambda x: torch.ops.cache_test.scale(x), torch.ones(2))
        assert not is_hit and result.tolist() == [factor] * 2


def test_fallbacks_are_reported_from_the_cache_too() -> None:
    for is_known in (False, True):
        with pytest.warns(sateen.FallbackWarning, match="linalg"):
            assert afresh(lambda x: torch.linalg.det(x + 1), torch.eye(3), fallback=True)[1] == is_known
        with pytest.raises(sateen.Unsupported, match="linalg"):
            afresh(lambda x: torch.linalg.det(x + 1), torch.eye(3))


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_pytorchs_switch_turns_it_off() -> None:
    with torch.compiler.config.patch(force_disable_caches=True):
        assert not any(afresh(torch.cos, torch.ones(2))[1] for _ in range(2))


PROGRAM = """
import sateen, torch
table, positions = torch.arange(4.0, requires_grad=True), torch.tensor([1, 3])
compiled = torch.compile(lambda x, at: x.index_select(0, at).square().sum(), backend="sateen")
compiled(table, positions).backward()
assert table.grad.tolist() == [0, 2, 0, 6]
try:
    compiled(table, positions * 2)
except sateen.OutOfRange as error:
    print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"], sateen.kernels_compiled() > 0, error)
"""


@pytest.mark.cpu
def test_a_second_process_traces_and_compiles_nothing(tmp_path: Path) -> None:
    (script := tmp_path / "program.py").write_text(PROGRAM)
    folders = {"SATEEN_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    for expected in ("0 True", "1 False"):
        printed = subprocess.check_output([sys.executable, script], env=os.environ | folders, text=True)
        assert printed.startswith(f"{expected} {script}:4")
    assert not [path for path in (tmp_path / "inductor").rglob("*") if path.is_file()]


def test_an_optimizer_from_the_cache_steps_its_own_parameters() -> None:
    for is_known in (False, True):
        models = [model := nn.Linear(4, 3), copy.deepcopy(model)]
        optimizers = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
        for model in models:
            model(torch.ones(4)).square().sum().backward()
        torch._dynamo.reset()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        for step in (torch.compile(optimizers[0].step, backend="sateen"), optimizers[1].step):
            step()
            step()
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + is_known
        torch.testing.assert_close(*(model.state_dict() for model in models))
        torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
