"""The parameters and buffers that a wrapper looks after."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from poseidon._native import Error
from poseidon.torch._base.parts import is_ordinary, parts_of


def check_supported(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Error(f"'{name}' has no shape yet; run one forward before DataParallel")
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        raise Error(f"'{name}' is on {tensor.device}, but Poseidon takes models on the CPU or on NVIDIA's GPUs")
    if tensor.requires_grad and not is_ordinary(tensor):
        raise Error(
            f"'{name}' is not an ordinary dense tensor, so Poseidon cannot average its gradient; "
            "freeze it with `requires_grad_(False)`"
        )


def check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise Error(
                f"'{name}' has max_norm, which rescales other rows on each worker; "
                "use `weight.data.renorm_(2, 0, max_norm)` after each step instead"
            )


def _unless_ignored(module: nn.Module, members: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    found = dict(members)
    for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ()):
        found.pop(name, None)
    return found


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    return _unless_ignored(module, module.named_parameters())


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters as ordinary tensors."""
    return parts_of(parameters_of(module))


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """As ordinary tensors."""
    strided = ((name, each) for name, each in module.named_buffers() if each.layout == torch.strided)
    return parts_of(_unless_ignored(module, strided))
