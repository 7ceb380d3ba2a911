"""Random small models in random loops. A failure names its seed."""

import contextlib
import os
import random

import pytest
import torch
from reference import WIDTH, Net, compare, linear
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

LAYERS = [
    linear,
    lambda: linear(bias=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.utils.parametrizations.weight_norm(linear()),
    lambda: Net(lambda net, x: net.a(x, x, x)[0], a=nn.MultiheadAttention(WIDTH, 2)),
    lambda: Net(lambda net, x: x + functional.linear(net.a(x), net.a.weight), a=linear()),
]
CALLS = [
    lambda layer, x: layer(x),
    lambda layer, x: layer(x) + x,
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    lambda layer, x: checkpoint(layer, x, use_reentrant=False),
]
CLEARS = [nn.Module.zero_grad, lambda model: model.zero_grad(set_to_none=False), lambda model: None]


def forward(net, tokens, choices):
    x = net.table(tokens) + net.offset
    for _ in range(choices.randint(1, 4)):
        x = choices.choice(CALLS)(choices.choice(net.layers), x).tanh()
    return x


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LOOPS", "12"))))
def test_a_random_loop(seed):
    def build():
        choices = random.Random(seed)
        table = nn.Embedding(WIDTH, WIDTH, sparse=choices.random() < 0.3, padding_idx=choices.choice([None, 3]))
        layers = nn.ModuleList([linear(), linear(), *(choices.choice(LAYERS)() for _ in range(3))])
        layers[0].weight = choices.choice([layers[0].weight, layers[1].weight, table.weight])
        return Net(forward, table=table, layers=layers, offset=nn.Parameter(torch.zeros(WIDTH))).double()

    def backward(model, rank, step):
        common, own = random.Random(f"{seed} {step}"), random.Random(f"{seed} {step} {rank}")
        common.choice(CLEARS)(model)
        for layer in [model.module.table, *model.module.layers]:
            layer.requires_grad_(own.random() < 0.85)
        for remaining in reversed(range(own.randint(1, 3))):
            with model.no_sync() if remaining else contextlib.nullcontext():
                loss = model(torch.randint(WIDTH, (own.randint(1, 3), 2)), own).square().sum()
                if own.random() < 0.2:
                    loss = loss + model.module.layers[1].weight.square().sum()
                loss.backward()
            if remaining and own.random() < 0.2:
                own.choice(CLEARS)(model)

    compare(build, backward, steps=6, tolerance=1e-9, clear=CLEARS[2])
