"""`fallback`, `freezing` and `device`."""

import gc
import weakref
from typing import Any

import pytest
import sateen
import torch
from checks import assert_near, assert_same, check, graphs, native
from torch import Tensor, nn


def mixed(x: Tensor) -> Tensor:
    ordered = (x * 2).t().logcumsumexp(1)
    return torch.igamma(x.t().detach(), ordered + 1).logcumsumexp(0) * x.t()


def test_missing_ops_run_in_pytorch_with_one_warning() -> None:
    compiled, x = torch.compile(mixed, backend="sateen"), torch.rand(4, 5)
    with pytest.warns(sateen.FallbackWarning) as caught:
        for _ in range(2):
            assert_same(compiled(x), mixed(x))
    (warning,) = (warning for warning in caught if warning.category is sateen.FallbackWarning)
    assert str(warning.message).endswith(": aten.logcumsumexp.default, aten.igamma.default")


def test_without_fallback_they_raise() -> None:
    with pytest.raises(sateen.Unsupported, match="aten.logcumsumexp.default, aten.igamma.default"):
        native(mixed)(torch.rand(4, 5))
    with pytest.raises(sateen.Unsupported, match=r"aten.mul.Tensor \(complex64\)"):
        native(lambda x: x * x)(torch.ones(2, dtype=torch.complex64))


def test_gradients_pass_through_missing_ops() -> None:
    x = torch.rand(4, 5, requires_grad=True)
    with pytest.warns(sateen.FallbackWarning):
        got = torch.autograd.grad(torch.compile(mixed, backend="sateen")(x).sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(mixed(x).sum(), x))


def test_a_custom_op_that_mutates_runs_in_order() -> None:
    def double(x: Tensor) -> None:
        x.mul_(2)

    op = torch.library.custom_op("sateen_tests::double", double, mutates_args=["x"])

    def function(x: Tensor) -> Tensor:
        before = x + 1
        op(x)
        return before * x

    with pytest.warns(sateen.FallbackWarning):
        check(function, (torch.randn(4),), fallback=True)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"options": {"freeze": True}}, "no option 'freeze': expected device, freezing, fallback"),
        ({"options": {"fallback": "no"}}, "'fallback' must be bool, not 'no'"),
        ({"options": {"device": "tpu"}}, "unknown device 'tpu'"),
        ({"mode": "fastest"}, "no mode 'fastest': expected default, reduce-overhead, max-autotune, max-"),
    ],
)
def test_a_wrong_option_is_named(given: dict[str, Any], complaint: str) -> None:
    with pytest.raises(Exception, match=complaint):
        torch.compile(lambda x: x + 1, backend="sateen", **given)(torch.ones(2))


@pytest.mark.cpu
def test_a_gpu_uses_tf32_only_where_pytorch_would() -> None:
    compiled, x, errors = native(lambda x: x @ x, device="sim:sm_80"), torch.randn(64, 64), []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors.append((compiled(x) - x.double() @ x.double()).norm() / x.norm() ** 2 * 8)
    assert errors[1] < 1e-6 and 1e-5 < errors[0] < 2e-3


def layers() -> nn.Module:
    return nn.Sequential(nn.Linear(24, 40), nn.BatchNorm1d(40), nn.GELU(), nn.Linear(40, 8)).eval()


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_frozen_weights_that_change_are_bound_again(device: str) -> None:
    model, x = layers(), torch.randn(16, 24)
    compiled = native(model, freezing=True, device=device)
    with torch.no_grad():
        assert_near(compiled(x), model(x))
        model.load_state_dict(layers().state_dict())
        assert_near(compiled(x), model(x))
        model[0].weight.data = torch.randn(40, 24)
        assert_near(compiled(x), model(x))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_an_optimizers_step_reaches_frozen_weights(is_fused: bool, is_compiled: bool) -> None:
    model, x = layers(), torch.randn(16, 24)
    compiled, optimizer = native(model, freezing=True), torch.optim.AdamW(model.parameters(), 0.1, fused=is_fused)
    step = torch.compile(optimizer.step, backend="sateen") if is_compiled else optimizer.step
    for _ in range(3):
        with torch.no_grad():
            assert_near(compiled(x), model(x))
        model(x).square().mean().backward()
        step()


def test_state_from_inference_mode_is_not_frozen() -> None:
    with torch.inference_mode():
        model, x = layers(), torch.randn(16, 24)
        compiled = native(model, freezing=True)
        for _ in range(2):
            assert_near(compiled(x), model(x))
            model[1].running_var.mul_(9)


@pytest.mark.filterwarnings("ignore::sateen.FallbackWarning")
def test_an_op_with_effects_does_not_shift_what_is_frozen() -> None:
    weight = nn.Parameter(torch.randn(3))

    def function(x: Tensor) -> Tensor:
        torch.ops.aten._print("called")
        return x * weight.exp()

    with torch.no_grad():
        check(function, (torch.randn(3),), freezing=True, fallback=True)


def test_work_on_frozen_weights_is_not_repeated() -> None:
    model, x = layers(), torch.randn(16, 24)
    compiled = native(model, freezing=True)
    with torch.no_grad():
        first = compiled(x)
        # PyTorch does not count a write through `data`.
        model[1].running_var.data.mul_(9)
        assert torch.equal(compiled(x), first) and not torch.allclose(model(x), first)


def test_models_that_share_a_graph_keep_their_own_weights() -> None:
    models, x, before = [layers(), layers()], torch.randn(16, 24), graphs()
    compiled = native(lambda model, x: model(x), freezing=True)
    with torch.inference_mode():
        for model in models * 2:
            assert_near(compiled(model, x), model(x))
    assert graphs() == before + 1
    storage = weakref.ref(model[0].weight.untyped_storage())
    del models, model
    gc.collect()
    assert storage() is None


def test_freezing_leaves_training_alone() -> None:
    model, x = layers(), torch.randn(16, 24)
    got, expected = (
        torch.autograd.grad(run(x).sum(), model[0].weight) for run in (native(model, freezing=True), model)
    )
    assert_near(got[0], expected[0])
