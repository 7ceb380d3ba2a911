"""The PyTorch models that the benchmarks train. `tiny` is for `--quick`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from bench.workers.real_models import Gpt2, resnet50


class Workload(NamedTuple):
    layers: Callable[[], list[nn.Module]]
    batch: Callable[[], torch.Tensor]
    labels: int = 256
    """At least as many as the model gives rows."""
    autocast: bool = False


def head(inputs: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 10)]


def convolutions(widths: list[int], pooled: set[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for stage, outputs in enumerate(widths):
        inputs = widths[stage - 1] if stage else 1
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * (stage in pooled)]
    return layers


def conv() -> list[nn.Module]:
    body = convolutions([64, 128, 256, 256, 512, 512], {0, 1, 3})
    return [*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]


def recsys() -> list[nn.Module]:
    return [nn.Embedding(300_000, 64), nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)]


def transformer() -> list[nn.Module]:
    blocks = [nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0.0, batch_first=True) for _ in range(2)]
    return [nn.Embedding(8192, 1024), *blocks, nn.Linear(1024, 10), nn.Flatten(0, 1)]


class SmallTensors(nn.Module):
    """2,000 parameters of a few values each, so that a step is all bookkeeping."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 10) for _ in range(1000))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(x) for layer in self.layers]).mean(0)


def images(count: int) -> torch.Tensor:
    return torch.randn(count, 3, 224, 224).contiguous(memory_format=torch.channels_last)


WORKLOADS = {
    "mlp": Workload(lambda: head(784), lambda: torch.randn(64, 1, 28, 28)),
    "vgg": Workload(lambda: convolutions([32, 64, 128], {0, 2}) + head(6272), lambda: torch.randn(32, 1, 28, 28)),
    "conv": Workload(conv, lambda: torch.randn(64, 1, 28, 28)),
    "recsys": Workload(recsys, lambda: torch.randint(300_000, (256, 16))),
    "transformer": Workload(transformer, lambda: torch.randint(8192, (2, 64))),
    "resnet50": Workload(resnet50, lambda: images(256), autocast=True),
    "resnet50-batch64": Workload(resnet50, lambda: images(64), autocast=True),
    "gpt2": Workload(lambda: [Gpt2()], lambda: torch.randint(Gpt2.WORDS, (8, Gpt2.CONTEXT)), 8192, autocast=True),
    "small-tensors": Workload(lambda: [SmallTensors()], lambda: torch.randn(2, 8)),
    "tiny": Workload(
        lambda: [nn.Embedding(20_000, 16), nn.Flatten(), nn.Linear(256, 512)], lambda: torch.randint(9, (8, 16))
    ),
}
