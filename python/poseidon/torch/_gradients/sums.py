"""Adds up the parts of one parameter's gradient, in memory that is used again in every step."""

import torch
from torch import Tensor

from poseidon._lease import Reusable
from poseidon._native import FactorKind
from poseidon.torch._base import cuda
from poseidon.torch._base.tensors import gradient_type


def plus(total: Tensor | None, more: Tensor) -> Tensor:
    """`total` must be ours to change."""
    return more if total is None else total.add_(more)


class DenseSums:
    """A `total` is None, or what one of these calls has returned."""

    def __init__(self, parameter: Tensor) -> None:
        self._shape, self._dtype, self._device = parameter.shape, gradient_type(parameter), parameter.device
        # PyTorch keeps a GPU's memory itself.
        is_needed = cuda.index_of(parameter) is None and parameter.numel() > 0
        self._memory = Reusable(parameter.numel() * self._dtype.itemsize) if is_needed else None

    def lease(self) -> Tensor:
        if self._memory is None:
            return torch.empty(self._shape, dtype=self._dtype, device=self._device)
        return torch.from_numpy(self._memory.lease()).view(self._dtype).view(self._shape).data

    def add(self, total: Tensor | None, more: Tensor) -> Tensor:
        return self.lease().copy_(more.detach()) if total is None else total.add_(more.detach())

    def can_multiply(self, dy: Tensor) -> bool:
        """In other types, autograd's product would round otherwise."""
        is_wide = dy.dtype == self._dtype and self._dtype in (torch.float32, torch.float64)
        return is_wide and self._memory is not None and not torch.is_autocast_enabled("cpu")

    def add_product(self, total: Tensor | None, kind: FactorKind, x: Tensor, dy: Tensor) -> Tensor:
        """Autograd's own product would be in fresh memory, and have to be copied."""
        if kind == FactorKind.embedding:
            return (self.lease().zero_() if total is None else total).index_add_(0, x, dy)
        return torch.mm(dy.t(), x, out=self.lease()) if total is None else total.addmm_(dy.t(), x)
