"""Exported models, run by the `sateen` command."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sateen
import torch
from checks import assert_near, native
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.export import Dim
from transformers import AutoModel

COMMAND = Path(os.environ.get("CARGO_TARGET_DIR") or Path(__file__).parents[2] / "target", "debug/sateen")


def run(program: Path, *inputs: Tensor, device: str = "cpu") -> Tensor:
    """The first result."""
    command: list[str | Path] = [COMMAND, "run", program, "--device", device, "--output", program.parent]
    for position, tensor in enumerate(inputs):
        np.save(file := program.with_name(f"input{position}.npy"), tensor.numpy())
        command += ["--input", file]
    subprocess.run([*command, "--input", program.with_suffix(".safetensors")], check=True)
    return torch.from_numpy(np.load(program.with_name("0.npy")))


def classifier() -> nn.Module:
    features = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(8, 5)).eval()


def test_graph_text_takes_other_sizes(tmp_path: Path) -> None:
    model, path = classifier(), tmp_path / "model.mlir"
    model[0].to(memory_format=torch.channels_last)
    compiled = native(model)
    sateen.export(compiled, (torch.randn(2, 3, 16, 12),), path, dynamic_shapes=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    assert 'graph.name = "5.weight"' in path.read_text()
    assert torch.equal(load_file(path.with_suffix(".safetensors"))["0.weight"], model[0].weight)
    images = torch.randn(3, 3, 21, 12)
    assert_near(run(path, images), model(images))


def test_a_bundle_runs_on_each_target(tmp_path: Path) -> None:
    model, images, path = classifier(), torch.randn(2, 3, 9, 9), tmp_path / "model.bundle"
    sateen.export(model, (images,), path, targets=["host", "sm_80"])
    for device in ("cpu", "sim:sm_80"):
        assert_near(run(path, images, device=device), model(images))


def test_weights_may_replace_the_file_that_they_are_mapped_from(tmp_path: Path) -> None:
    model, file = nn.Linear(64, 64), tmp_path / "model.safetensors"
    save_file(expected := model.state_dict(), file)
    model.load_state_dict(load_file(file), assign=True)
    sateen.export(model, (torch.randn(2, 64),), tmp_path / "model.mlir")
    torch.testing.assert_close((load_file(file), model.state_dict()), (expected, expected))


@pytest.mark.parametrize("writer", ["sateen._export.write_safetensors", "pathlib.Path.write_bytes"])
def test_a_failure_to_write_leaves_the_old_model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, writer: str) -> None:
    def fail(file: Path, _contents: object) -> None:
        file.write_text("half")
        raise OSError("no space left")

    sateen.export(nn.Linear(4, 2), (torch.randn(2, 4),), tmp_path / "model.mlir")
    old = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(writer, fail)
    with pytest.raises(OSError, match="no space left"):
        sateen.export(nn.Linear(4, 3), (torch.randn(2, 4),), tmp_path / "model.mlir")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == old


def test_minilm(tmp_path: Path) -> None:
    model, path = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(), tmp_path / "minilm.mlir"
    example, sizes = torch.ones(2, 9, dtype=torch.int64), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    inputs = {"input_ids": example, "attention_mask": example.clone()}
    sateen.export(model, (), path, kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    text, mask = torch.randint(1000, 20000, (3, 14)), torch.arange(14).lt(torch.tensor([[14], [9], [4]])).long()
    assert_near(run(path, text, mask), model(text, mask).last_hidden_state)


def test_what_cannot_be_exported_is_named(tmp_path: Path) -> None:
    images, path = torch.randn(2, 3, 9, 9), tmp_path / "model.mlir"
    with pytest.raises(sateen.Unsupported, match="changes 1.running_mean"):
        sateen.export(classifier().train(), (images,), path)
    with pytest.raises(sateen.Unsupported, match="fractional_max_pool2d"):
        sateen.export(nn.FractionalMaxPool2d(2, 4), (images,), path)
    with pytest.raises(ValueError, match="ends in .mlir or .bundle"):
        sateen.export(classifier(), (images,), tmp_path / "model.onnx")
    with pytest.raises(sateen.Error, match="sm_1"):
        sateen.export(classifier(), (images,), tmp_path / "model.bundle", targets=["sm_1"])
    assert list(tmp_path.iterdir()) == []
