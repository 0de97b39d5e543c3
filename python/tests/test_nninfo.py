"""A seeded sample of PyTorch's databases of modules and optimizers. `make nninfo` runs them whole."""

import random

import nninfo
import pytest
import torch
from checks import check
from opinfo import Settings
from sateen._aten import RULES

ENTRIES = nninfo.entries("float32")
# Whole models, which take seconds each.
LARGE = ("nn.Transformer", "nn.MultiheadAttention", "nn.LSTM", "nn.GRU", "nn.RNN")


@pytest.mark.parametrize(("prefix", "count"), [("nn.", 12), ("optim.", 3)])
def test_a_sample_matches_eager(prefix: str, count: int, device: str) -> None:
    torch.set_default_device(None)
    names = [name for name in sorted(ENTRIES) if name.startswith(prefix) and not name.startswith(LARGE)]
    settings = Settings(samples=1, device=device, backward=True)
    verdicts = {name: nninfo.judge(ENTRIES[name], settings) for name in random.Random(0).sample(names, count)}
    assert {name: detail for name, (verdict, detail) in verdicts.items() if verdict in ("error", "wrong")} == {}
    assert [verdict for verdict, _ in verdicts.values()].count("native") >= 2 * count / 3


@pytest.mark.cpu
def test_a_wrong_rule_is_caught(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, lambda _, x: x.tanh() * 1.001)
    monkeypatch.setitem(RULES, torch.ops.aten.sqrt.default, lambda _, x: x.sqrt() * 2)
    assert [nninfo.judge(ENTRIES[name], Settings(samples=1))[0] for name in ("nn.Tanh", "optim.RMSprop")] == [
        "wrong"
    ] * 2


def test_a_multilabel_margin_loss_without_a_batch_is_a_scalar() -> None:
    check(torch.nn.MultiLabelMarginLoss(reduction="none"), (torch.randn(4), torch.tensor([3, 0, -1, 1])))
