"""Models for the benchmark, beyond those that `train` has built in."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Written in plain layers, which is what the peers' per-example rules support."""

    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.mix(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        x = x + self.project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """Two blocks of width 128 over an MNIST image's sixteen patches."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.patch, self.position = nn.Linear(49, width), nn.Embedding(16, width)
        self.blocks = nn.Sequential(Block(width, 4), Block(width, 4), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        places = torch.arange(16, device=images.device).repeat(len(images), 1)
        tokens = self.patch(F.unfold(images, 7, stride=7).mT) + self.position(places)
        return self.head(self.blocks(tokens).mean(1))


class CharacterModel(nn.Module):
    """Two causal blocks that predict each next character. The logits are (n, characters, time)."""

    def __init__(self, characters: int, length: int, width: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(characters, width), nn.Embedding(length, width)
        blocks = (Block(width, 2, causal=True) for _ in range(2))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, text: Tensor) -> Tensor:
        places = torch.arange(text.shape[1], device=text.device).repeat(len(text), 1)
        return self.blocks(self.token(text) + self.position(places)).mT


def vgg(width: int = 32, side: int = 32) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in [(3, width), (width, 2 * width), (2 * width, 2 * width)]:
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.GroupNorm(8, fan_out), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(2 * width * (side // 8) ** 2, 8 * width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(8 * width, 10))


class RowReader(nn.Module):
    """An LSTM that reads an MNIST image row by row."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTM(28, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        # oneDNN's LSTM has no forward-mode derivative, which curvlinops needs.
        fused = not torch._C._are_functorch_transforms_active()
        # And cuDNN's has no second derivative, nor a first in evaluation mode.
        with torch.backends.mkldnn.flags(enabled=fused), torch.backends.cudnn.flags(enabled=False):
            return self.head(self.cell(images[:, 0])[0].mean(1))


class Mixing(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.across, self.within = (
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
            for size in (tokens, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across(self.norms[0](x).mT).mT
        return x + self.within(self.norms[1](x))


class Mixer(nn.Module):
    """An MLP-Mixer of three blocks over a CIFAR-10 image's patches of 4 × 4."""

    def __init__(self, width: int = 96, side: int = 32) -> None:
        super().__init__()
        self.patch, self.head = nn.Conv2d(3, width, 4, stride=4), nn.Linear(width, 10)
        blocks = (Mixing((side // 4) ** 2, width) for _ in range(3))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patch(images).flatten(2).mT).mean(1))


def mobile(width: int = 32) -> nn.Module:
    """Depthwise and pointwise convolutions, with batch norm and SiLU."""

    def unit(fan_in: int, fan_out: int, size: int, **options: int) -> list[nn.Module]:
        convolution = nn.Conv2d(fan_in, fan_out, size, padding=size // 2, bias=False, **options)
        return [convolution, nn.BatchNorm2d(fan_out), nn.SiLU()]

    layers = unit(3, width, 3, stride=2)
    for narrow, wide, stride in [(1, 2, 1), (2, 4, 2), (4, 4, 1), (4, 8, 2)]:
        fan_in, fan_out = narrow * width, wide * width
        layers += unit(fan_in, fan_in, 3, stride=stride, groups=fan_in) + unit(fan_in, fan_out, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10))


def lenet() -> nn.Module:
    """LeNet-5 on MNIST, with tanh and max pooling."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in [(1, 6), (6, 16)]:
        layers += [nn.Conv2d(fan_in, fan_out, 5), nn.MaxPool2d(2), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 84), nn.Tanh(), nn.Linear(84, 10))


class Gated(nn.Module):
    """A residual network of three gated dense blocks, on a flattened image."""

    def __init__(self, features: int, width: int = 96) -> None:
        super().__init__()
        self.first, self.head = nn.Linear(features, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU(), nn.Linear(width, width)
            )
            for _ in range(3)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.first(images.flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)
