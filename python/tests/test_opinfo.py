"""A seeded sample of PyTorch's OpInfo database. `make opinfo` runs it all."""

import dataclasses
import random

import opinfo
import pytest
import torch
from sateen._aten import RULES

OPS = opinfo.ops("float32")


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (80, opinfo.Settings(samples=2)),
        (20, opinfo.Settings(samples=1, seed=1, dynamic=True)),
        (20, opinfo.Settings(samples=1, seed=2, backward=True)),
    ],
    ids=["plain", "dynamic", "backward"],
)
def test_ops_are_right_or_unsupported(count: int, settings: opinfo.Settings, device: str) -> None:
    settings = dataclasses.replace(settings, device=device)
    # The samples name their devices, and some have arguments that must stay on the CPU.
    torch.set_default_device(None)
    verdicts = {
        name: opinfo.judge(OPS[name], settings) for name in random.Random(settings.seed).sample(sorted(OPS), count)
    }
    assert {name: detail for name, (verdict, detail) in verdicts.items() if verdict in ("error", "wrong")} == {}
    captured = [verdict for verdict, _ in verdicts.values() if verdict != "not captured"]
    assert len(captured) >= 0.75 * count and captured.count("native") >= 0.6 * len(captured)


@pytest.mark.cpu
def test_a_wrong_rule_is_caught(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, lambda _, x: x.sin() * 1.001)
    monkeypatch.setitem(RULES, torch.ops.aten.permute.default, lambda op, x, _: x.reshape(op.shape))
    assert [opinfo.judge(OPS[name], opinfo.Settings())[0] for name in ("sin", "permute")] == ["wrong", "wrong"]
