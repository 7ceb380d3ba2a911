"""Tensors as the runtime takes them."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from poseidon import _native


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def export(tensor: Tensor) -> object:
    """A contiguous tensor's own memory. A capsule takes a tenth of the time of `__dlpack__`."""
    return to_dlpack(real(tensor))


def packed(tensor: Tensor) -> Tensor:
    """The values, contiguous and out of autograd's sight. Writing to it does not count as a change of `tensor`."""
    return tensor.data.resolve_conj().resolve_neg().contiguous()


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    return _native.checksum(export(as_bytes(packed(tensor))))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
