"""PyTorch's switches for TF32, of which matmuls have one and convolutions another.

They are read at each call, since Dynamo has no guard on that of convolutions. `fp32_precision` shows what the older
`allow_tf32` and `set_float32_matmul_precision` have set too.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.fx import Node

from ._call import Call
from ._examples import example
from ._support import packet

aten = torch.ops.aten

Switch: TypeAlias = Callable[[], bool]


def _is_tf32(op: str) -> bool:
    precision: str = torch._C._get_fp32_precision_getter("cuda", op)
    return precision == "tf32"


def matmuls() -> bool:
    return _is_tf32("matmul")


def convolutions() -> bool:
    # Without cuDNN, eager's convolutions are matmuls.
    if not torch._C._get_cudnn_enabled():
        return matmuls()
    # MIOpen may stay exact whatever the switch says, so there it is not enough that it is on by default.
    return _is_tf32("conv") and (not torch.version.hip or matmuls())


def _never() -> bool:
    return False


# The ops whose rules multiply matrices.
SWITCHES: dict[object, Switch] = {
    aten.mm: matmuls,
    aten.bmm: matmuls,
    aten.addmm: matmuls,
    aten.baddbmm: matmuls,
    aten.addbmm: matmuls,
    aten._scaled_dot_product_flash_attention_for_cpu: matmuls,
    aten._scaled_dot_product_flash_attention: matmuls,
    aten._scaled_dot_product_efficient_attention: matmuls,
    aten._scaled_dot_product_cudnn_attention: matmuls,
    torch.ops.sateen.attention: matmuls,
    torch.ops.sateen.attention_backward: matmuls,
    torch.ops.sateen.scores: matmuls,
    torch.ops.sateen.attend: matmuls,
    torch.ops.sateen.attend_backward: matmuls,
    torch.ops.sateen.scores_backward: matmuls,
    aten.convolution: convolutions,
    aten.convolution_backward: convolutions,
    aten.avg_pool2d_backward: _never,
    aten.avg_pool3d_backward: _never,
}
# The other targets that may multiply matrices, and follow no switch.
EXACT: set[object] = set()


def switch_of(node: Node) -> Switch | None:
    """The switch that a node must follow, if TF32 makes a difference to it."""
    if node.target in EXACT:
        return _never
    switch = SWITCHES.get(packet(node))
    return switch if switch and example(node.args[0]).dtype == torch.float32 else None


def following(switch: Switch, compile_call: Callable[[bool], Call]) -> Call:
    """A call that is compiled for the switch as it is now, and again when that first changes."""
    compiled = functools.cache(compile_call)
    compiled(switch())

    def sateen_call(tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        return compiled(switch())(tensors, weights)

    return sateen_call
