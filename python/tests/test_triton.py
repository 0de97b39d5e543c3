"""A user's Triton kernel inside a compiled function. Without a GPU, Triton's interpreter runs it."""

from typing import Any

import pytest
import torch
import triton
import triton.language as tl
from checks import assert_same, check, native
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction


@triton.jit
def add_scaled(x_at, out_at, count, scale, BLOCK: tl.constexpr, ACCUMULATES: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    total = tl.load(x_at + offsets, inside) * scale
    if ACCUMULATES:
        total += tl.load(out_at + offsets, inside)
    tl.store(out_at + offsets, total, inside)


@pytest.fixture(autouse=True)
def _interpreted(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    if not device.startswith("cuda"):
        monkeypatch.setattr(add_scaled, "run", InterpretedFunction(add_scaled.fn).run)
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)


def launch(x: Tensor, out: Tensor, accumulates: bool) -> Any:
    add_scaled[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 3.0, BLOCK=64, ACCUMULATES=accumulates)
    return out


def test_it_runs_between_sateens_kernels() -> None:
    def function(x: Tensor) -> Tensor:
        y = x.sin() + 1
        return launch(y, torch.empty_like(y), False).tanh() * y

    compiled = native(function)
    for size in (100, 300, 77):
        x = torch.randn(size)
        assert_same(compiled(x), ((x.sin() + 1) * 3).tanh() * (x.sin() + 1))


def test_it_may_change_a_value_that_is_still_needed_or_an_argument() -> None:
    def function(x: Tensor, total: Tensor) -> Tensor:
        y = x.exp()
        before = y * 2
        launch(x, y, True)
        launch(y, total, True)
        return before + y + total

    check(function, (torch.randn(100), torch.randn(100)))
