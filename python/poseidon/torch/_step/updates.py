"""Follows the optimizers of a synchronous job: none may apply a gradient that is one worker's own by accident."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from poseidon._native import Error
from poseidon.torch._base import engine
from poseidon.torch._gradients.slot import Slot, slot_of
from poseidon.torch._step.reducer import reducer
from poseidon.torch._step.replica import Replica


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _check_within_backward(slots: list[Slot]) -> None:
    if any(slot.awaits_mean for slot in slots):
        raise Error(
            "an optimizer steps inside backward, before its gradients have been averaged. Step it from a hook of "
            "`register_post_accumulate_grad_hook`, which waits for the mean"
        )
    if any(slot.base_is_local and slot.parameter.grad is not None for slot in slots):
        raise Error(
            "an optimizer steps inside a backward under no_sync(), where the gradient is this worker's own. "
            "Let its hook step only if `model.require_backward_grad_sync`"
        )


def _check_followed(parameters: list[Tensor]) -> None:
    slots = ((each, slot_of(each)) for each in parameters if each.grad is not None)
    if unreached := {id(each) for each, slot in slots if slot is None or not slot.was_reached}:
        for replica in reducer().replicas():
            replica.check_follows(unreached)


def _checked(closure: Callable[..., Any], parameters: list[Tensor]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _check_followed(parameters)
        return loss

    return run


@engine.uncompiled
def _before(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if reducer().comm.compresses:
        reducer().updater.before_update(optimizer)
    if reducer().updater.is_on:
        return None
    parameters = _parameters_of(optimizer)
    if engine.is_in_backward():
        _check_within_backward(list(filter(None, map(slot_of, parameters))))
        return None
    try:
        _check_followed(parameters)
    except Error:
        # These gradients are an earlier step's if a closure is still to compute this one's.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _checked(kwargs["closure"], parameters)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _checked(args[1], parameters), *args[2:]), kwargs
        raise
    return None


@engine.uncompiled
def _after(optimizer: Optimizer, *_: object) -> None:
    if reducer().updater.is_on:
        reducer().updater.after_update(optimizer)
        return
    updated: dict[object, set[Slot]] = {}
    for slot in filter(None, map(slot_of, _parameters_of(optimizer))):
        with_mean = updated.setdefault(slot.owner, set())
        # A step along the worker's own gradient, as in SAM or an inner loop, is meant to differ.
        if slot.was_reached and not slot.base_is_local:
            with_mean.add(slot)
        slot.updated_at = slot.owner.backwards
    for replica, slots in updated.items():
        assert isinstance(replica, Replica)
        replica.note_update(optimizer, slots)


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)
