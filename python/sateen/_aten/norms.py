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


@_decomposition("native_group_norm")
def _group_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.to(get_computation_dtype(x.dtype)).reshape(batch, groups, channels // groups, area)
    variance, mean = torch.var_mean(grouped, [2, 3], correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()

    # A gather leaves a small table with an entry for each channel. A broadcast would be inlined, and split the
    # channels' axis into rows of one group each, which are too short to vectorise.
    group_of = torch.arange(channels, device=x.device) // (channels // groups)
    centre, factor = (tensor.reshape(batch, groups).index_select(1, group_of) for tensor in (mean, scale))
    factor = factor if gain is None else factor * gain
    by_channel = (batch, channels, *[1] * (x.dim() - 2))

    # In the input's own shape, the result keeps the layout of a convolution before it.
    result = (x - centre.reshape(by_channel)) * factor.reshape(by_channel)
    if bias is not None:
        result = result + bias.reshape(channels, *[1] * (x.dim() - 2))
    # Parameters may be wider than the input, as under autocast, and eager then saves these in their type.
    saved = next(tensor.dtype for tensor in (gain, bias, x) if tensor is not None)
    return _like(result, x), mean.reshape(batch, groups).to(saved), scale.reshape(batch, groups).to(saved)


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
    shape = (batch, groups, channels // groups, area)
    gradient, grouped = (tensor.to(dtype).reshape(shape) for tensor in (gradient, x))
    mean, scale = (tensor.to(dtype).reshape(batch, groups, 1, 1) for tensor in (mean, scale))
    of_bias = gradient.sum(3, keepdim=True)
    of_gain = (gradient * (grouped - mean)).sum(3, keepdim=True) * scale

    factor = scale if gain is None else scale * gain.reshape(groups, -1, 1)
    shift, slope = ((sums * factor).sum(2, keepdim=True) / (shape[2] * area) for sums in (of_bias, of_gain))
    # These differences have the opposite sign, since ones that two kernels share would be written to memory.
    of_x = gradient * factor + ((mean - grouped) * (slope * scale) - shift)
    of_parameters = (
        sums.sum(0).reshape(channels).to((x if gain is None else gain).dtype) for sums in (of_gain, of_bias)
    )
    gradients = (_like(of_x, x), *of_parameters)
    return tuple(result if is_wanted else None for result, is_wanted in zip(gradients, wanted, strict=True))
