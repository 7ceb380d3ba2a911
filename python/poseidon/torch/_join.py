"""Lets workers with uneven data finish an epoch together."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.algorithms.join import JoinHook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon.torch._base.copies import copy_from, make_equal
from poseidon.torch._base.state import decode, encode
from poseidon.torch._gradients.slot import slot_of
from poseidon.torch._step.reducer import Reducer
from poseidon.torch._step.replica import Replica


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


@contextlib.contextmanager
def join(reducer: Reducer, named: Sequence[Stateful], counts: bool, refuses_uneven: bool) -> Iterator[None]:
    """A worker without data misses the others' updates. At the end, it takes the state of one that did not."""
    optimizers: dict[Optimizer, None] = {}
    behind: dict[Replica, None] = {}
    leader = 0

    def on_update(optimizer: Optimizer, *_: object) -> None:
        optimizers.setdefault(optimizer)

    def on_uneven_step(trainer: int, replicas: Sequence[Replica]) -> None:
        nonlocal leader
        if refuses_uneven:
            raise Error("a worker has run out of data ('throw_on_early_termination')")
        leader = trainer
        behind.update(dict.fromkeys(replicas))

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(register_optimizer_step_post_hook(on_update).remove)
        reducer.on_uneven_step.append(on_uneven_step)
        cleanup.callback(reducer.on_uneven_step.remove, on_uneven_step)
        yield
        reducer.shadow(counts)
    reducer.updater.finish()
    if not behind:
        return
    reducer.comm.global_step = max(reducer.comm.allgather("the steps at the end of join()", reducer.comm.global_step))
    for replica in behind:
        make_equal(reducer.comm, leader, replica.weights() | replica.buffers.tensors(), "the end of join()")
        _copy_gradients(reducer.comm, leader, replica)
    found = [each for each in optimizers if each not in named and _first_shared(each) is not None]
    _copy_states(reducer.comm, leader, [*named, *sorted(found, key=lambda each: _first_shared(each) or ())])


class ShadowHook(JoinHook):
    """For PyTorch's `Join`. As under DDP, it hands on the weights and the buffers, and no optimizer's state."""

    def __init__(self, reducer: Reducer, replica: Replica, counts: bool) -> None:
        self._reducer, self._replica, self._counts = reducer, replica, counts
        reducer.uses_pytorchs_join = True

    def main_hook(self) -> None:
        self._reducer.shadow_iteration_of(self._replica, self._counts)

    def post_hook(self, is_last_joiner: bool) -> None:
        comm, replica = self._reducer.comm, self._replica
        self._reducer.updater.finish()
        everyones = comm.allgather("the end of Join", (is_last_joiner, comm.global_step))
        leader = max(worker for worker, (is_last, _) in enumerate(everyones) if is_last)
        comm.global_step = everyones[leader][1]
        make_equal(comm, leader, replica.weights() | replica.buffers.tensors(), "the weights at the end of Join")


def _copy_gradients(comm: Communicator, leader: int, replica: Replica) -> None:
    """For an update that follows the block. What a worker has accumulated under `no_sync` stays its own."""
    mine = {name: slot.parameter for name, slot in replica.slots.items() if not slot.base_is_local}
    layouts = {name: None if each.grad is None else each.grad.is_sparse for name, each in mine.items()}
    leaders = comm.allgather("the gradients at the end of join()", layouts)[leader]
    dense = {}
    for name, is_sparse in leaders.items():
        parameter = replica.slots[name].parameter
        if is_sparse is None and name in mine:
            parameter.grad = None
        elif is_sparse is False:
            if name in mine and layouts[name] is not False:
                parameter.grad = torch.zeros_like(parameter)
            dense[name] = parameter.grad if name in mine and parameter.grad is not None else torch.zeros_like(parameter)
    make_equal(comm, leader, dense, "the gradients at the end of join()")


def _first_shared(optimizer: Optimizer) -> tuple[int, int] | None:
    """Where the first of its parameters that is wrapped stands, which is the same on every worker."""
    for group in optimizer.param_groups:
        for slot in filter(None, map(slot_of, group["params"])):
            if isinstance(slot.owner, Replica):
                return slot.owner.number or 0, list(slot.owner.slots.values()).index(slot)
    return None


def _copy_states(comm: Communicator, leader: int, owners: Sequence[Stateful]) -> None:
    kinds = [type(owner).__name__ for owner in owners]
    tensors: dict[str, torch.Tensor] = {}
    trees, refusal = [], None
    if comm.rank == leader:
        try:
            trees = [encode(owner.state_dict(), kind, tensors) for owner, kind in zip(owners, kinds, strict=True)]
        except Error as error:
            refusal = f"join() hands on what a checkpoint would: {error}"
    mine = (kinds, refusal, trees, {name: each.nbytes for name, each in tensors.items()})
    everyones = comm.allgather("the optimizers' states at the end of join()", mine)
    kinds, refusal, trees, sizes_bytes = everyones[leader]
    if refusal is not None:
        raise Error(refusal)
    for worker, (theirs, *_) in enumerate(everyones):
        if theirs != kinds:
            raise Error(
                f"{comm.native.worker_name(worker)} must take the state of {kinds}, but has used {theirs}; "
                "name them, as in `model.join(optimizer)`"
            )
    if comm.rank == leader:
        return copy_from(comm, leader, [each for each in tensors.values() if each.nbytes])
    memory = {name: bytearray(size_bytes) for name, size_bytes in sizes_bytes.items()}
    copy_from(comm, leader, [torch.frombuffer(each, dtype=torch.uint8) for each in memory.values() if each])
    for owner, tree in zip(owners, trees, strict=True):
        owner.load_state_dict(decode(tree, memory))
