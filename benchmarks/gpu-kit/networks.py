"""A decoder and a ResNet with random weights, in plain PyTorch so that the kit needs no library of models."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD = 64


class Layer(nn.Module):  # type: ignore[misc]
    """Attention with rotary positions and a static cache, then a gated feed-forward block."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)
        self.keys = nn.Buffer(torch.randn(1, width // HEAD, context, HEAD))
        self.values = nn.Buffer(torch.randn(1, width // HEAD, context, HEAD))

    def forward(self, x: Tensor, positions: Tensor, is_cached: bool) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        angles = positions[:, None] * 1e4 ** (torch.arange(HEAD // 2, device=x.device) * (-2 / HEAD))
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        if is_cached:
            self.keys.index_copy_(2, positions, k)
            self.values.index_copy_(2, positions, v)
            seen = torch.arange(self.keys.size(2), device=x.device) <= positions[:, None]
            mixed = F.scaled_dot_product_attention(q, self.keys, self.values, seen)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Decoder(nn.Module):  # type: ignore[misc]
    def __init__(self, words: int, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Layer(width, context) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, words, bias=False))

    def forward(self, tokens: Tensor, positions: Tensor, is_cached: bool = False) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, positions, is_cached)
        return self.head(x)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def resnet18(width: int) -> nn.Module:
    """With a `width` of 64 it is the published network."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
