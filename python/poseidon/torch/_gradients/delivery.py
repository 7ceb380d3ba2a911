"""Puts a mean into `.grad`, in the form that autograd would have given it."""

from typing import Any

import torch
from torch import Tensor

from poseidon.torch._base.tensors import gradient_type


class _WithValue(torch.autograd.Function):
    """After `backward(create_graph=True)`, `.grad` has the mean's value, and the graph of this worker's part."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return dy, None


def put_mean(parameter: Tensor, mean: Tensor, graph: Tensor | None, includes_base: bool) -> None:
    """The base is what `.grad` holds now. `graph` is this worker's part, if that has a graph."""
    base = parameter.grad
    if not mean.is_sparse and not parameter.is_contiguous():
        mean = torch.empty_like(parameter, dtype=gradient_type(parameter)).copy_(mean)
    if graph is not None:
        value = mean if base is None or includes_base else base + mean
        with torch.enable_grad():
            parameter.grad = _WithValue.apply(graph + base if base is not None and base.requires_grad else graph, value)
    elif base is None or base.is_sparse or (includes_base and mean.is_sparse):
        parameter.grad = mean
    elif includes_base:
        base.copy_(mean)
    else:
        base.add_(mean)
