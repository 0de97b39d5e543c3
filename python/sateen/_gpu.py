"""What a call on a GPU needs around it: CPU tensors among its arguments, and the faults that it leaves for later."""

import atexit
import os

import torch
from torch.fx import Node

from ._examples import example, span
from ._native import synchronize


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a CPU tensor with the same strides, made without a wait. As in eager, a capture keeps the values."""
    if tensor.numel() <= 1:
        return torch.full(tensor.shape, tensor.item() if tensor.numel() else 0, dtype=tensor.dtype, device=device)
    memory = tensor.as_strided([span(tensor)], [1])
    # Even a pinned tensor is staged, since its owner may write to it before the copy has run.
    staged = torch.empty(memory.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(memory)
    return staged.to(device, non_blocking=True).as_strided(tensor.shape, tensor.stride())


def _is_on(value: object, kind: str) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == kind


def reads_back(node: Node) -> bool:
    """Whether it brings a GPU's data to the CPU, and so has waited for the kernels that made it."""
    gives_cpu_data = node.target is torch.ops.aten._local_scalar_dense.default or _is_on(example(node), "cpu")
    return gives_cpu_data and any(_is_on(example(operand), "cuda") for operand in node.all_input_nodes)


def _raise_last_fault(process: int) -> None:
    # A forked child cannot use its parent's GPUs.
    if os.getpid() == process:
        synchronize()


atexit.register(_raise_last_fault, os.getpid())
