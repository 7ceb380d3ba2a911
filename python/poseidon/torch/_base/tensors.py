"""Tensors as the runtime takes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from poseidon import _native
from poseidon._start import communicator
from poseidon.torch._base import cuda

_SAMPLE_VALUES = 4096
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def export(tensor: Tensor) -> Any:
    """A contiguous tensor's own memory. A capsule takes a tenth of the time of `__dlpack__`."""
    return to_dlpack(real(tensor))


def packed(tensor: Tensor) -> Tensor:
    """The values, contiguous and out of autograd's sight. Writing to it does not count as a change of `tensor`."""
    return tensor.data.resolve_conj().resolve_neg().contiguous()


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, in order. Autograd also has lazy zeros and lazy negations."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor._is_zerotensor()


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Those on a GPU are summed there, in one wait for the current stream."""
    results = [0] * len(tensors)
    on_gpus: dict[int, dict[int, Any]] = {}
    for place, tensor in enumerate(tensors):
        values = export(tensor if tensor.dtype in _FLOATS and is_plain(tensor) else as_bytes(packed(tensor)))
        if (gpu := cuda.index_of(tensor)) is None:
            results[place] = _native.checksum(values)
        else:
            on_gpus.setdefault(gpu, {})[place] = values
    for gpu, arrays in on_gpus.items():
        found = communicator().native.gpu_checksums(list(arrays.values()), gpu, cuda.stream_handle(gpu))
        for place, value in zip(arrays, found, strict=True):
            results[place] = value
    return results


def checksum(tensor: Tensor) -> int:
    return checksums([tensor])[0]


def sample_of(tensors: Sequence[Tensor], turn: int) -> Tensor:
    """The first values of the one whose turn it is."""
    values = tensors[turn % len(tensors)].detach() if tensors else torch.empty(0, device="cpu")
    while values.numel() > _SAMPLE_VALUES:
        values = values[0] if values.dim() > 1 else values[:_SAMPLE_VALUES]
    return values


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
