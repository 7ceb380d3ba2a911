"""States that may differ between workers: what a worker saves, and what it gets when the workers are not the same."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from poseidon._communicator import Communicator
from poseidon._native import Error, Saved
from poseidon.torch._base.state import decode
from poseidon.torch._checkpoint.sampler import ElasticSampler
from poseidon.torch._updates.tensors import is_sharded


def path_of(number: int, owner: object) -> str:
    """What the names of its tensors start with."""
    return f"{number}.{type(owner).__name__}"


def state_of(owner: Any) -> Any:
    """A sharded optimizer gives this worker's shard, in the layout of its consolidated state."""
    if not is_sharded(owner):
        return owner.state_dict()
    parameters = (each for group in owner.param_groups for each in group["params"])
    shard = {index: owner.optim.state[each] for index, each in enumerate(parameters) if each in owner.optim.state}
    return Optimizer.state_dict(owner) | {"state": shard}


def is_place_in_data(owner: object) -> bool:
    """For one number of workers."""
    return isinstance(owner, DataLoader | Dataset | Sampler) and not isinstance(owner, ElasticSampler)


class _Part(NamedTuple):
    """What one worker saved. The first tree is the model's."""

    trees: list[Any]
    tensors: dict[str, bytearray]
    own_names: Collection[str] = ()

    def state(self, number: int) -> Any:
        return decode(self.trees[1 + number], self.tensors)


class SavedStates:
    def __init__(self, saved: Saved, comm: Communicator) -> None:
        self._saved = saved
        self._comm = comm
        self._mine = _Part(json.loads(saved.notes["state"]), saved.state())
        self._parts: list[_Part] = []
        for difference in () if saved.is_own else saved.differences:
            trees, own = json.loads(difference.notes.get("state", saved.notes["state"])), difference.state()
            self._parts.append(_Part(trees, self._mine.tensors | own, own.keys()))

    def of_model(self, model: nn.Module) -> dict[str, Any]:
        """What its `state_dict` has beside dense tensors."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for difference in () if self._saved.is_own else self._saved.differences:
            if own := sorted(difference.model().keys() & parameters.keys()):
                raise self._refusal(f"each had its own values of the parameter '{own[0]}'", "")
        rest: dict[str, Any] = decode(self._mine.trees[0], self._mine.tensors)
        return rest

    def of(self, owners: Sequence[Any], may_restart: Collection[Any]) -> list[tuple[Any, Any]]:
        """Each owner with its state, but for those that start anew. It raises if a state cannot be given to anyone."""
        found = []
        for number, owner in enumerate(owners):
            if self._parts and is_sharded(owner):
                shards = {index: each for part in self._parts for index, each in part.state(number)["state"].items()}
                found.append((owner, self._mine.state(number) | {"state": shards}))
            elif not self._parts or self._serves_all(number, owner):
                found.append((owner, self._mine.state(number)))
            elif len(self._parts) == self._comm.size:
                found.append((owner, self._parts[self._comm.rank].state(number)))
            elif not any(owner is each for each in may_restart):
                remedy = ", or name that object in `may_restart=[...]` to let it start anew"
                raise self._refusal(f"each had its own state of the {type(owner).__name__}", remedy)
        return found

    def _serves_all(self, number: int, owner: object) -> bool:
        """Whether the chief's state is right for every worker."""
        if is_place_in_data(owner):
            return False  # An equal count of batches is another place in the data, once the shards are others.
        if isinstance(owner, LRScheduler | torch.amp.GradScaler):
            return True
        if isinstance(owner, Optimizer | nn.Module) and "asynchronous" in self._saved.notes:
            return True  # Each worker's is as good as any other's.
        path = path_of(number, owner)
        if isinstance(owner, nn.Module):
            names = {f"{path}/{name}" for name, _ in owner.named_parameters(remove_duplicate=False)}
            return all(names.isdisjoint(part.own_names) for part in self._parts)
        return all(
            part.trees[1 + number] == self._mine.trees[1 + number]
            and not any(name.startswith(path) for name in part.own_names)
            for part in self._parts
        )

    def _refusal(self, cause: str, remedy: str) -> Error:
        workers = len(self._parts)
        return Error(
            f"cannot resume step {self._saved.step} on {self._comm.size} workers: {workers} saved it, and {cause}. "
            f"Resume on {workers}{remedy}"
        )
