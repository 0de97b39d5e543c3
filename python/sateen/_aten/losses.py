"""The gradient of a classification loss, as a comparison with each row's class.

PyTorch's own decomposition scatters into zeros, which would be stored, and are as large as the logits.
"""

import torch
from torch import Tensor

from .decompositions import _decomposition

MEAN = 1


@_decomposition("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    axis = min(x.dim() - 1, 1)
    by_class = [-1, *[1] * (x.dim() - 1 - axis)]
    gradient = gradient / total if reduction == MEAN else gradient
    if x.dim() == 1:
        gradient, target = gradient.reshape(()), target.reshape(-1)[0]
    elif gradient.dim() == target.dim():
        gradient = gradient.unsqueeze(axis)
    if weight is not None:
        gradient = gradient * weight.reshape(by_class)
    target = target.unsqueeze(axis).long()
    classes = torch.arange(x.size(axis), device=x.device).reshape(by_class)
    return torch.where((classes == target) & (target != ignored), -gradient, 0).contiguous()
