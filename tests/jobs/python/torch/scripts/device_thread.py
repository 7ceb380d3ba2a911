"""Backward raises on one worker, on the thread that autograd has for a device. One made in Python stands for a GPU."""

import os

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import poseidon
from poseidon.torch import DataParallel

_setup_privateuseone_for_python_backend(rename="other")


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="other:0")
        tensor.values_here = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        options = {key: value for key, value in (kwargs or {}).items() if key != "device"}
        return tree_map_only(torch.Tensor, cls, function(*tree_map_only(cls, lambda t: t.values_here, args), **options))


class ToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.values_here.clone()

    @staticmethod
    def backward(ctx, dy):
        return Elsewhere(dy)


session = poseidon.init()
model = DataParallel(torch.nn.Linear(4, 4))
failures = 0
for step in range(200):
    x = Elsewhere(torch.ones(2, 4)).requires_grad_().exp()
    loss = model(ToHost.apply(x)).sum()
    if session.is_chief and step % 2:
        torch.autograd.graph.increment_version(x)
    try:
        loss.backward()
    except RuntimeError:
        failures += 1
    total = session.allreduce(failures)
print(total, "failures")
session.close()
os._exit(0)  # PyTorch cannot take such a device down.
