"""Group norm and its gradients, from the differences to the mean.

PyTorch's own decompositions multiply the input and the mean apart and then subtract, which magnifies their rounding
where the input is flat or has a large offset.
"""

import torch
from torch import Tensor
from torch._prims_common import get_computation_dtype, suggest_memory_format

from .decompositions import _decomposition


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result.reshape(x.shape).to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _for_channels(of_groups: Tensor, channels: int) -> Tensor:
    """A gather leaves a small table. A broadcast would be inlined, and split the channels' axis into rows of one group
    each, which are too short to vectorise."""
    return of_groups.index_select(1, torch.arange(channels, device=of_groups.device) // (channels // of_groups.size(1)))


@_decomposition("native_group_norm")
def _group_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    # Each channel is reduced on its own first, which suits channels that lie last as well as those that do not.
    own = torch.var_mean(x.to(get_computation_dtype(x.dtype)).reshape(batch, channels, area), 2, correction=0)
    within, means = (tensor.reshape(batch, groups, channels // groups) for tensor in own)
    between, mean = torch.var_mean(means, 2, correction=0)
    scale = (within.mean(2) + between + eps).rsqrt()
    centre, factor = (_for_channels(tensor, channels) for tensor in (mean, scale))
    factor = factor if gain is None else factor * gain
    by_channel = (batch, channels, *[1] * (x.dim() - 2))

    # In the input's own shape, the result keeps the layout of a convolution before it.
    result = (x - centre.reshape(by_channel)) * factor.reshape(by_channel)
    if bias is not None:
        result = result + bias.reshape(channels, *[1] * (x.dim() - 2))
    # Parameters may be wider than the input, as under autocast, and eager then saves these in their type.
    saved = next(tensor.dtype for tensor in (gain, bias, x) if tensor is not None)
    return _like(result, x), mean.to(saved), scale.to(saved)


@_decomposition("native_group_norm_backward")
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    dtype = get_computation_dtype(x.dtype)
    gradient, flat = (tensor.to(dtype).reshape(batch, channels, area) for tensor in (gradient, x))
    mean, scale = (_for_channels(tensor.to(dtype).reshape(batch, groups), channels) for tensor in (mean, scale))
    of_bias = gradient.sum(2)
    of_gain = (gradient * (flat - mean[..., None])).sum(2) * scale

    def group_mean(sums: Tensor) -> Tensor:
        share = channels // groups
        return _for_channels((sums * factor).reshape(batch, groups, share).sum(2) / (share * area), channels)

    factor = scale if gain is None else scale * gain
    shift, slope = group_mean(of_bias)[..., None], (group_mean(of_gain) * scale)[..., None]
    # These differences have the opposite sign, since ones that two kernels share would be written to memory.
    of_x = gradient * factor[..., None] + ((mean[..., None] - flat) * slope - shift)
    of_parameters = (sums.sum(0).to((x if gain is None else gain).dtype) for sums in (of_gain, of_bias))
    gradients = (_like(of_x, x), *of_parameters)
    return tuple(result if is_wanted else None for result, is_wanted in zip(gradients, wanted, strict=True))
