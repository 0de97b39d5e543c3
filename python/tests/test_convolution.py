"""Convolutions, pools and norms on images, with their gradients."""

import copy
import math

import pytest
import sateen
import torch
import torch.nn.functional as F
from checks import assert_near, assert_same, check, check_gradients, native
from torch import nn, randn


def kernels(function, *arguments):
    return [kernel.name for graph in sateen.explain(function, *arguments).graphs for kernel in graph.kernels]


def dense(x, weights):
    return F.conv2d(x, weights, padding=1)


@pytest.mark.cpu
@pytest.mark.parametrize(("shape", "outputs"), [((1, 32, 30, 33), 48), ((3, 64, 10, 12), 80), ((9, 72, 6, 6), 128)])
def test_winograd_is_about_as_accurate_as_the_direct_method(shape, outputs):
    # Activations are mostly positive, and their neighbours alike.
    x = F.avg_pool2d(randn(shape) + 1, 3, 1, 1).relu()
    weights = randn(outputs, shape[1], 3, 3)
    exact = dense(x.double(), weights.double())
    assert (native(dense)(x, weights) - exact).norm() <= 4 * (dense(x, weights) - exact).norm()
    # The sum of 3x3 products is the output's transform.
    assert any(name.startswith("sum_mul") for name in kernels(dense, x, weights))
    check_gradients(dense, (x, weights))


@pytest.mark.cpu
def test_an_extreme_input_changes_only_the_outputs_whose_window_holds_it():
    x, weights = randn(1, 32, 24, 24), randn(32, 32, 3, 3)
    assert any(name.startswith("sum_mul") for name in kernels(dense, x, weights))
    compiled = native(dense)
    before = compiled(x, weights)
    for value in (math.nan, math.inf, 3e38, 1e20):
        for row, column in [(0, 0), (5, 6), (6, 6), (7, 9), (23, 10)]:
            changed = x.clone()
            changed[0, 3, row, column] = value
            is_reached = F.max_pool2d((changed != x)[:, 3:4].float(), 3, 1, 1).bool()
            assert torch.equal(compiled(changed, weights) != before, is_reached.expand_as(before))


def test_an_infinite_weight_of_a_strided_transpose_reaches_only_its_own_outputs():
    weights = torch.ones(2, 2, 3)
    weights[0, 1, 0] = torch.inf
    expected = torch.tensor([[[2.0, 2, 4, 2, 4, 2, 2], [math.inf, 2, math.inf, 2, math.inf, 2, 2]]])
    assert_same(native(lambda x, w: F.conv_transpose1d(x, w, stride=2))(torch.ones(1, 2, 3), weights), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_unfold_and_fold_and_their_gradients(dynamic):
    def function(x):
        columns = F.unfold(x, (3, 2), (2, 1), (1, 0), (2, 3))
        return F.fold(columns.sin(), x.shape[2:], (3, 2), (2, 1), (1, 0), (2, 3)).unfold(3, 4, 3).cos()

    check_gradients(function, (randn(2, 3, 9, 11),), dynamic=dynamic)


def test_ops_between_convolutions_keep_their_meaning():
    def function(x, weights):
        y = F.conv2d(x, weights)
        y = torch.cat([y.flip(2)[:, 1:], F.pad(y[..., 1:], (0, 1)).mean(1, keepdim=True)], 1)
        y = F.interpolate(F.group_norm(y, 2), scale_factor=2, mode="bilinear").permute(0, 3, 1, 2).permute(0, 2, 3, 1)
        return F.conv2d(y, weights.transpose(0, 1)) * y.flatten(2).amax((0, 2))[:5, None, None], y.argmax(1), y.amax()

    x = randn(2, 5, 6, 7)
    check(function, (x, randn(6, 5, 1, 1)), (x.contiguous(memory_format=torch.channels_last), randn(6, 5, 1, 1)))
    check_gradients(lambda *given: function(*given)[0], (x, randn(6, 5, 1, 1)))


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.ConvTranspose2d(8, 6, 4, 2, 1),
        nn.GroupNorm(2, 6),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


@pytest.mark.cpu
def test_training_transposes_no_activation():
    model = network()
    compiled = native(model)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        compiled(randn(2, 3, 12, 12))
    assert (2, 12, 12, 8) in saved
    assert (2, 8, 12, 12) not in saved


@pytest.mark.cpu
def test_gradients_cross_the_cuts_of_a_backward_pass_with_their_channels_last(monkeypatch, tmp_path):
    def function(x, *weights):
        for weight in weights:
            x = dense(x, weight).tanh()
        return x.sum((2, 3))

    monkeypatch.setattr("sateen._cuts.MIN_BYTES", 256)
    monkeypatch.setenv("SATEEN_DUMP", str(tmp_path))
    check_gradients(function, (randn(2, 4, 9, 9), *(randn(4, 4, 3, 3) / 4 for _ in range(4))))
    assert any("324, 1, 36, 4" in file.read_text() for file in tmp_path.glob("backward-*"))


@pytest.mark.parametrize("device", ["sim:sm_90a", "sim:gfx942"])
def test_a_convolutional_network_trains_as_in_eager(device):
    def losses(model, run):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.cross_entropy(run(images), labels)
            loss.backward()
            optimizer.step()
            yield loss.detach()

    images, labels = randn(2, 3, 8, 8), torch.tensor([1, 4])
    eager = network()
    ours = copy.deepcopy(eager)
    expected = torch.stack(list(losses(eager, eager)))
    assert expected[2] < 0.9 * expected[0]
    assert_near(torch.stack(list(losses(ours, native(ours)))), expected)
