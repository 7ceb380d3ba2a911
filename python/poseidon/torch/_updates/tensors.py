"""The parameters whose updates travel, as the runtime takes them."""

import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from poseidon._updates import NO_ADAPTATION, Adaptation, Addresses
from poseidon.torch._base import cuda
from poseidon.torch._base.tensors import real, type_name

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"  # It is slow to import.
_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.complex64


def can_travel(parameter: Tensor) -> bool:
    """The runtime takes its memory as it lies, so that must have no gaps."""
    if not (parameter.is_cpu or parameter.is_cuda) or parameter.dtype not in _TYPES:
        return False
    if parameter.is_contiguous():
        return True
    return parameter.permute(sorted(range(parameter.dim()), key=parameter.stride, reverse=True)).is_contiguous()


def is_sharded(optimizer: object) -> bool:
    """Such a one updates each parameter from a single worker's gradient, so that must be the mean."""
    module = sys.modules.get(_ZERO)
    return module is not None and issubclass(type(optimizer), module.ZeroRedundancyOptimizer)


def has_made_sharded_optimizer() -> bool:
    return _ZERO in sys.modules and any(map(is_sharded, gc.get_objects()))


def adaptation_of(optimizer: Optimizer, group: dict[str, Any], steps: int) -> Adaptation:
    """One that divides by the gradients' size has an `eps`, and one that takes signs has only `betas`."""
    if "eps" not in group and "betas" not in group:
        return NO_ADAPTATION
    counts = (optimizer.state[each].get("step", steps) for each in group["params"] if each in optimizer.state)
    own_steps = float(next(counts, steps))
    momentum, kept = group.get("beta1"), group.get("alpha", group.get("rho", 1))
    if "betas" in group:
        momentum, kept = group["betas"][0] if "eps" in group else 0, group["betas"][-1]
    elif "alpha" in group:
        momentum = group.get("momentum", 0)
    return max(1 - float(kept), 1 / max(own_steps, 1)), float(momentum or 0)


def _form_of(parameter: Tensor) -> object:
    return parameter.dtype, parameter.shape, parameter.stride(), parameter.is_cpu


def _common_gpu(parameters: Iterable[Tensor]) -> int | None:
    gpus = set(map(cuda.index_of, parameters))
    return gpus.pop() if len(gpus) == 1 else None


class Tensors:
    """One that has been converted, moved or resized since counts as dropped.

    The runtime works on one device. If some models are on the CPU, that is the host, and a parameter on a GPU has a
    copy there. `wanted` holds identities, and the addresses of the other parameters are 0.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = dict(parameters)
        self._forms = {id(each): _form_of(each) for each in parameters.values()}
        self.gpu = _common_gpu(parameters.values())
        on_gpus = (each for each in parameters.values() if cuda.index_of(each) != self.gpu)
        self._copies = {
            id(each): torch.empty_like(each.data, device="cpu", pin_memory=each.is_cuda) for each in on_gpus
        }

    def __contains__(self, parameter: Tensor) -> bool:
        return self._forms.get(id(parameter)) == _form_of(parameter)

    def identities(self) -> KeysView[int]:
        return self._forms.keys()

    def _with_copies(self, wanted: Collection[int] | None) -> Iterator[tuple[Tensor, Tensor]]:
        for each in self._parameters.values() if self._copies else ():
            if id(each) in self._copies and (wanted is None or id(each) in wanted) and each in self:
                yield each.data, self._copies[id(each)]

    def _addresses(self, wanted: Collection[int] | None) -> Addresses:
        addresses = [
            self._copies.get(id(each), each).data_ptr()
            if (wanted is None or id(each) in wanted) and each in self
            else 0
            for each in self._parameters.values()
        ]
        return addresses, cuda.stream_handle(self.gpu)

    def read(self, wanted: Collection[int] | None = None) -> Addresses:
        """Returns the addresses of the parameters' values."""
        for parameter, copy in self._with_copies(wanted):
            copy.copy_(parameter)
        return self._addresses(wanted)

    def write(self, write: Callable[[Addresses], object], wanted: Collection[int] | None = None) -> None:
        """Gives the function the addresses, as `read` has left them. What it writes there reaches the parameters."""
        write(self._addresses(wanted))
        for parameter, copy in self._with_copies(wanted):
            parameter.copy_(copy)

    def rewrite(self, write: Callable[[Addresses], object]) -> None:
        self.read()
        self.write(write)

    def declarations(self) -> list[tuple[str, str, list[int]]]:
        values = ((name, real(each.data)) for name, each in self._parameters.items())
        return [(name, type_name(each.dtype), list(each.shape)) for name, each in values]
