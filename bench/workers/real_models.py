"""Two well-known networks at their real sizes, for the benchmarks on GPUs."""

import torch
from torch import nn
from torch.nn import functional


def _normed(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_normed(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_normed(width, width, 3, stride), nn.ReLU(inplace=True)),
            _normed(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet50() -> list[nn.Module]:
    """25.6 million values in 161 parameters, and 159 buffers."""
    layers, inputs = [_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, stride=2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return [each.to(memory_format=torch.channels_last) for each in layers]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.to_attention(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_attention(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Gpt2(nn.Module):
    """124 million values. The vocabulary is padded to a multiple of 64, as is usual, and the head shares its table."""

    WORDS, CONTEXT = 50_304, 1024

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(self.WORDS, width), nn.Embedding(self.CONTEXT, width)
        self.body = nn.Sequential(*(_Block(width, heads=12) for _ in range(12)), nn.LayerNorm(width))
        self.head = nn.Linear(width, self.WORDS, bias=False)
        self.head.weight = self.words.weight
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.body(x)).flatten(0, 1)  # type: ignore[no-any-return]
