"""The gradient of padding by replication, which PyTorch does not decompose."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .decompositions import _decomposition


@_decomposition("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_backward(gradient: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    # What a negative width cut off has no gradient.
    gradient = F.pad(gradient.to(torch.promote_types(x.dtype, torch.float32)), [max(-width, 0) for width in widths])
    for inner, before in enumerate(max(width, 0) for width in widths[::2]):
        axis = x.dim() - 1 - inner
        size = x.size(axis)
        first, own, last = gradient.split([before, size, gradient.size(axis) - before - size], axis)
        positions = torch.arange(size, device=x.device).reshape(size, *[1] * inner)
        own = torch.where(positions == 0, own + first.sum(axis, keepdim=True), own)
        gradient = torch.where(positions == size - 1, own + last.sum(axis, keepdim=True), own)
    return gradient.to(x.dtype).contiguous()
