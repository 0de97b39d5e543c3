"""Graphs whose tensors are on a GPU, traced with fake tensors so that no GPU is needed."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from sateen._aten import decompositions
from sateen._support import Role, Support
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.cpu

CROSSINGS: dict[str, Callable[[Tensor, str], Tensor]] = {
    "to": lambda x, device: x.to(device, torch.float16),
    "zeros_like": lambda x, device: torch.zeros_like(x, device=device),
    "full_like": lambda x, device: torch.full_like(x, 3, device=device),
    "empty_like": lambda x, device: torch.empty_like(x, device=device),
    "rand_like": lambda x, device: torch.rand_like(x, device=device),
    "randint_like": lambda x, device: torch.randint_like(x, 5, device=device),
    "new_ones": lambda x, device: x.new_ones(3, device=device),
    "new_empty_strided": lambda x, device: x.new_empty_strided((2, 2), (1, 2), device=device),
}


def native_devices(function: Callable[..., Any], *devices: str) -> list[set[str]]:
    """For each op that Sateen computes, the devices of its result and its operands. No op may be lacking."""
    with FakeTensorMode():
        graph = make_fx(function, decompositions())(*(torch.empty(4, device=device) for device in devices)).graph
    support = Support(graph)
    assert not support.lacking
    computed = [node for node in graph.nodes if support.roles[node] is Role.NATIVE]
    return [{part.meta["val"].device.type for part in [node, *node.all_input_nodes]} for node in computed]


@pytest.mark.parametrize(("source", "target"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
@pytest.mark.parametrize("name", CROSSINGS)
def test_no_kernel_spans_two_devices(name: str, source: str, target: str) -> None:
    found = native_devices(lambda x: CROSSINGS[name](x + 1, target) * 2, source)
    assert found[0] == {torch.device(source).type} and found[-1] == {torch.device(target).type}
    assert all(len(devices) == 1 for devices in found)
