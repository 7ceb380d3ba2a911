"""Finds the ordinary tensors that hold the values of others, such as the codes and scales of a quantised weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from poseidon._native import Error

_DEEPEST = 4


def is_ordinary(tensor: Tensor) -> bool:
    is_plain_class = type(tensor) in (Tensor, nn.Parameter) or type(tensor.data) is Tensor
    return is_plain_class and tensor.layout == torch.strided and not tensor.is_quantized


def parts_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Writing to a part changes its tensor. An ordinary tensor is its own part."""
    parts = {}
    for name, tensor in tensors.items():
        if is_ordinary(tensor):
            parts[name] = tensor
        else:
            parts |= parts_of(dict(_held_by(name, tensor)))
    return parts


def numbers_of(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The scales that are no tensors. They cannot be copied, so the workers must have the same."""
    numbers: dict[str, float] = {}
    for name, tensor in tensors.items():
        if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
            numbers |= {f"{name}.scale": tensor.q_scale(), f"{name}.zero_point": tensor.q_zero_point()}
        elif not is_ordinary(tensor):
            numbers |= {path: each for path, each in _attributes(name, tensor) if isinstance(each, float)}
    return numbers


def _held_by(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if tensor.layout != torch.strided or type(tensor).__module__.startswith("torch.distributed"):
        raise Error(f"'{name}' is sparse or sharded, so the workers cannot share it. {_remedy(name)}")
    if tensor.is_quantized:
        yield name, torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        if tensor.qscheme() != torch.per_tensor_affine:
            yield f"{name}.scales", tensor.q_per_channel_scales()
            yield f"{name}.zero_points", tensor.q_per_channel_zero_points()
        return
    held = [(path, each) for path, each in _attributes(name, tensor) if isinstance(each, Tensor) and each is not tensor]
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:  # It has memory of its own.
        with torch._C.DisableTorchFunctionSubclass():
            held.insert(0, (name, tensor.detach().as_subclass(Tensor)))
    if not held:
        raise Error(f"'{name}' is a {type(tensor).__name__} that has no tensor among its attributes. {_remedy(name)}")
    yield from held


def _remedy(name: str) -> str:
    return f"Load it on every worker, and list '{name}' in the module's `_ddp_params_and_buffers_to_ignore`"


def _attributes(path: str, owner: Any, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Also those within collections and other objects."""
    found: Mapping[Any, object]
    if isinstance(owner, Mapping | list | tuple):
        found = owner if isinstance(owner, Mapping) else dict(enumerate(owner))
    else:
        slots = (each for kind in type(owner).__mro__ for each in vars(kind).get("__slots__", ()))
        found = getattr(owner, "__dict__", {}) | {each: getattr(owner, each, None) for each in slots}
    for key, value in found.items():
        if isinstance(value, Tensor | float):
            yield f"{path}.{key}", value
        elif depth < _DEEPEST and not callable(value):
            yield from _attributes(f"{path}.{key}", value, depth + 1)
