"""Knows the parameters that a DistributedDataParallel has too, as when a library wraps a model that is wrapped already.

Their gradients are left to autograd and to DDP. Once DDP has finished, they are bases like any other: if it has made
them equal, nothing travels, and if it has not taken part, they are averaged.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel.distributed import DistributedDataParallel

CANNOT_JOIN = "a model that DistributedDataParallel and DataParallel both wrap cannot join; drop one of the wrappers"


class StandIn:
    """Takes the place of PyTorch's reducer in a wrapper whose gradients Poseidon averages."""


def _is_pytorchs(module: nn.Module | None) -> bool:
    return isinstance(module, DistributedDataParallel) and not isinstance(vars(module).get("reducer"), StandIn)


_known: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
wrappers: dict[int, weakref.WeakSet[DistributedDataParallel]] = {}
"""By a parameter's identity."""


def _forget(identities: Iterable[int]) -> None:
    for identity in identities:
        if not list(wrappers.get(identity, ())):
            wrappers.pop(identity, None)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling():  # Dynamo cannot look at a module that is half made.
        return
    if isinstance(parent, DistributedDataParallel) and _is_pytorchs(parent) and name == "module" and child is not None:
        _known.add(parent)
        identities = list(map(id, child.parameters()))
        for identity in identities:
            wrappers.setdefault(identity, weakref.WeakSet()).add(parent)
        weakref.finalize(parent, _forget, identities).atexit = False


register_module_module_registration_hook(_on_child)


def notice(modules: Iterable[nn.Module | None]) -> list[DistributedDataParallel]:
    """For those that were copied, or made before this module was imported. Returns the ones among `modules`."""
    found = [each for each in modules if isinstance(each, DistributedDataParallel) and _is_pytorchs(each)]
    for each in found:
        if each not in _known:
            _on_child(each, "module", each.module)
    return found


def overlook(wrapper: DistributedDataParallel) -> None:
    """For one that has turned out to get a stand-in."""
    _known.discard(wrapper)
    identities = list(map(id, wrapper.parameters()))
    for identity in identities:
        wrappers.get(identity, weakref.WeakSet()).discard(wrapper)
    _forget(identities)


def notice_caller() -> None:
    notice([DistributedDataParallel._get_active_ddp_module()])  # type: ignore[no-untyped-call]


def is_in_use() -> bool:
    return bool(_known)


def wrappers_of(parameter: Tensor) -> list[DistributedDataParallel]:
    return list(wrappers.get(id(parameter), ()))


def is_joining(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)
