"""Compares DataParallel with plain autograd, which each worker runs by itself for all workers."""

import contextlib
import copy

import torch
from torch import nn

import poseidon
from poseidon.torch import DataParallel

WIDTH = 48


class Plain(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        self.no_sync = contextlib.nullcontext

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


class Net(nn.Module):
    """The given layers, with `forward(net, *inputs)`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def mlp():
    return nn.Sequential(linear(bias=False), nn.Tanh(), linear(), nn.Tanh(), linear())


def batch(rank, *shape):
    """Workers differ in their values, by their seeds, and in their row counts."""
    return torch.randn(2 + rank, *shape, WIDTH)


def simple(model, rank, step):
    model(batch(rank)).square().mean().backward()


def seed(*keys):
    torch.manual_seed(hash(keys) % 2**32)


def assert_equal_on_all_workers(tensors):
    for tensor in tensors:
        everyones = poseidon.init().allgather(tensor.to_dense())
        assert all(torch.equal(theirs, everyones[0]) for theirs in everyones)


def assert_close(found, expected, tolerance=1e-5, what=""):
    """Relative to the largest value, since small ones are differences of large ones."""
    assert (found is None) == (expected is None), what
    if expected is not None:
        assert (found.layout, found.dtype) == (expected.layout, expected.dtype), what
        found, expected = found.detach().to_dense(), expected.detach().to_dense()
        error = ((found - expected).abs().max() / expected.abs().max().clamp(min=1e-3)).item()
        assert error <= tolerance, f"{what} is off by {error:.2g}"


def mean_of(gradients):
    present = [gradient.detach() for gradient in gradients if gradient is not None]
    present.sort(key=lambda gradient: gradient.is_sparse)
    return sum(present[1:], present[0]) / len(gradients) if present else None


def compare(build, backward=simple, steps=3, tolerance=1e-5, clear=nn.Module.zero_grad):
    """After each `backward(model, rank, step)`, .grad must be the mean of what plain autograd gives each worker.

    The first step comes before the plan, so it takes another path than the later ones.
    """
    session = poseidon.init()

    def made():
        seed(0)
        return build()

    model = DataParallel(made())
    plains = [Plain(made()) for _ in range(session.size)]
    for step in range(steps):
        for rank, each in [*enumerate(plains), (session.rank, model)]:
            clear(each)
            seed(rank, step)
            backward(each, rank, step)
        for (name, mine), *theirs in zip(model.named_parameters(), *(p.parameters() for p in plains), strict=True):
            expected = mean_of([each.grad for each in theirs])
            assert_close(mine.grad, expected, tolerance, f"{name} in step {step}")
            if expected is None:
                continue
            assert mine.grad.is_sparse or mine.grad.stride() == mine.stride() or mine.grad.requires_grad
            assert_equal_on_all_workers([mine.grad])
            mine.data.sub_(mine.grad.detach().to_dense(), alpha=0.05)
            for each in theirs:
                each.data.copy_(mine)
                each.grad = copy.deepcopy(expected)
    return model


def scheme_of(model, name):
    return model._replica.slots[name].scheme


def bytes_sent(model, name):
    return model._replica.bytes_sent(model._replica.slots[name].key)
