"""The parameters whose updates travel, as the runtime takes them."""

import gc
import sys
from collections.abc import Callable, Collection, Iterator, KeysView, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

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


def forgetting_of(optimizer: Optimizer, group: dict[str, Any], steps: int) -> float:
    """The share of its estimate of the gradients' size that the optimizer replaces in a step, or 0 if it has none.

    One that divides by that size has an `eps`, and one that takes signs has `betas`.
    """
    if "eps" not in group and "betas" not in group:
        return 0
    counts = (optimizer.state[each].get("step", steps) for each in group["params"] if each in optimizer.state)
    own_steps = float(next(counts, steps))
    kept = group["betas"][-1] if "betas" in group else group.get("alpha", group.get("rho", 1))
    return max(1 - float(kept), 1 / max(own_steps, 1))


def _form_of(parameter: Tensor) -> object:
    return parameter.dtype, parameter.shape, parameter.stride(), parameter.is_cpu


def _needs_host_copy(parameter: Tensor) -> bool:
    return cuda.index_of(parameter) is not None


class Tensors:
    """One that has been converted, moved or resized since counts as dropped.

    The runtime works in host memory, so a parameter on a GPU has a copy there. `wanted` holds identities, and the
    addresses of the other parameters are 0.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = dict(parameters)
        self._forms = {id(each): _form_of(each) for each in parameters.values()}
        on_gpus = filter(_needs_host_copy, parameters.values())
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

    def _addresses(self, wanted: Collection[int] | None) -> list[int]:
        return [
            self._copies.get(id(each), each).data_ptr()
            if (wanted is None or id(each) in wanted) and each in self
            else 0
            for each in self._parameters.values()
        ]

    def read(self, wanted: Collection[int] | None = None) -> list[int]:
        """Returns the addresses of the parameters' values."""
        for parameter, copy in self._with_copies(wanted):
            copy.copy_(parameter)
        return self._addresses(wanted)

    def write(self, write: Callable[[list[int]], object], wanted: Collection[int] | None = None) -> None:
        """Gives the function the addresses, as `read` has left them. What it writes there reaches the parameters."""
        write(self._addresses(wanted))
        for parameter, copy in self._with_copies(wanted):
            parameter.copy_(copy)

    def rewrite(self, write: Callable[[list[int]], object]) -> None:
        self.read()
        self.write(write)

    def declarations(self) -> list[tuple[str, str, list[int], int]]:
        values = ((name, real(each.data)) for name, each in self._parameters.items())
        places = zip(values, self.read(), strict=True)
        return [(name, type_name(each.dtype), list(each.shape), address) for (name, each), address in places]
