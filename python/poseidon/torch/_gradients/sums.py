"""Adds up the parts of one parameter's gradient, in memory that is used again in every step."""

import torch
from torch import Tensor

from poseidon._lease import Reusable
from poseidon.torch._base import cuda
from poseidon.torch._base.tensors import gradient_type
from poseidon.torch._gradients.uses import product_of

_SMALL_BYTES = 32 << 10


def plus(total: Tensor | None, more: Tensor) -> Tensor:
    """`total` must be ours to change."""
    return more if total is None else total.add_(more)


class DenseSums:
    """A `total` is None, or what one of these calls has returned."""

    def __init__(self, parameter: Tensor) -> None:
        self.shape, self.dtype, self.device = parameter.shape, gradient_type(parameter), parameter.device
        self._form = Tensor, self.dtype, self.shape, self.device
        self._is_on_host = cuda.index_of(parameter) is None
        # PyTorch keeps a GPU's memory itself, and malloc keeps small blocks.
        size_bytes = parameter.numel() * self.dtype.itemsize
        self._memory = Reusable(size_bytes) if self._is_on_host and size_bytes > _SMALL_BYTES else None

    def lease(self) -> Tensor:
        if self._memory is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.from_numpy(self._memory.lease()).view(self.dtype).view(self.shape).data

    def add(self, total: Tensor | None, more: Tensor) -> Tensor:
        """`more` needs no gradient."""
        if total is not None:
            return total.add_(more)
        if self._memory is None and (type(more), more.dtype, more.shape, more.device) == self._form:
            return more.clone(memory_format=torch.contiguous_format)
        return self.lease().copy_(more)

    def add_product(self, total: Tensor | None, x: Tensor, dy: Tensor) -> Tensor:
        """Autograd's own product is in fresh memory, and has to be copied. It is used only where ours would differ."""
        is_wide = dy.dtype == self.dtype and self.dtype in (torch.float32, torch.float64)
        if not (is_wide and self._is_on_host) or torch.is_autocast_enabled("cpu"):
            return self.add(total, product_of(x, dy, self.shape[0]))
        if not x.is_floating_point():
            return (self.lease().zero_() if total is None else total).index_add_(0, x, dy)
        return torch.mm(dy.t(), x, out=self.lease()) if total is None else total.addmm_(dy.t(), x)
