"""Comparing a compiled function with eager."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# The simulated GPU that the current test runs on, if any.
SIMULATOR: str | None = None


def native(function: Callable[..., Any], dynamic: bool | None = None, **options: object) -> Any:
    """The function as one graph, with no op left to PyTorch."""
    options = {"fallback": False, "device": SIMULATOR, **options}
    return torch.compile(function, backend="sateen", fullgraph=True, dynamic=dynamic, options=options)


def assert_same(got: object, expected: object, tolerance: float = 1e-5) -> None:
    """Tensors agree in type, shape and values, and in the strides that matter."""
    for x, y in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(y, torch.Tensor):
            assert x == y
            continue
        allowed = tolerance if y.is_floating_point() else 0
        torch.testing.assert_close(x, y, rtol=allowed, atol=allowed, equal_nan=True)
        assert not y.numel() or all(x.stride(axis) == y.stride(axis) for axis in range(y.dim()) if y.size(axis) > 1)


def assert_near(got: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-4) -> None:
    """In relative L2 distance."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert (got.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def check(
    function: Callable[..., Any], *calls: tuple[Any, ...], dynamic: bool | None = None, **options: object
) -> None:
    """Each call gives eager's results, and leaves its arguments as eager does."""
    compiled = native(function, dynamic, **options)
    for arguments in calls:
        copies = copy.deepcopy(arguments)
        assert_same((compiled(*arguments), arguments), (function(*copies), copies))


def check_gradients(function: Callable[..., Any], *calls: tuple[Any, ...], dynamic: bool | None = None) -> None:
    """Each call gives eager's result, and eager's gradients for its arguments."""

    def outcome(run: Callable[..., Any], arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        leaves = [x.clone().requires_grad_() for x in arguments]
        result = run(*leaves)
        return [result, *torch.autograd.grad(result, leaves, torch.arange(result.numel()).sin().view(result.shape))]

    compiled = native(function, dynamic)
    for arguments in calls:
        for got, expected in zip(outcome(compiled, arguments), outcome(function, arguments), strict=True):
            assert_near(got, expected, 1e-5)


def graphs() -> int:
    """How many graphs Dynamo has handed to AOTAutograd."""
    return int(torch._dynamo.utils.counters["aot_autograd"]["total"])
