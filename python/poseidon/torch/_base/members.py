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


def _not_ignored(module: nn.Module, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return {name: each for name, each in named if name not in ignored}


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    return _not_ignored(module, module.named_parameters())


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters as ordinary tensors."""
    return parts_of(parameters_of(module))


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """As ordinary tensors."""
    return parts_of(_not_ignored(module, (pair for pair in module.named_buffers() if pair[1].layout == torch.strided)))
