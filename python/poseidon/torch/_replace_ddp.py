"""`psd_run --replace_ddp`: a DistributedDataParallel gets Poseidon in place of its reducer, and nothing else changes.

So its class, arguments, attributes, buffers, `no_sync` and `Join` are PyTorch's own, and only the gradients take
another way. poseidon_startup.py calls `take_over` where DDP would make its reducer.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel.distributed import DistributedDataParallel

from poseidon._native import Error
from poseidon.torch._base import ddp, engine
from poseidon.torch._base.members import check_layers, check_supported, parameters_of
from poseidon.torch._gradients.slot import Slot
from poseidon.torch._gradients.syncing import DdpRule
from poseidon.torch._staleness import step_counter
from poseidon.torch._step.reducer import reducer
from poseidon.torch._step.stand_in import ReducerStandIn, say_stepping_aside
from poseidon.torch._wrapping import attach, open_gpus

MakeReducer = Callable[[DistributedDataParallel], None]

_taken_over = itertools.count()


def _has_own_hook(slot: Slot) -> bool:
    """DDP runs such a hook before the mean, and Poseidon after it."""
    return bool(engine.accumulation_hooks(slot.parameter))


class _Reducer(ReducerStandIn):
    def __init__(self, wrapper: DistributedDataParallel, make_pytorchs: MakeReducer) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._make_pytorchs = make_pytorchs
        self._rule = DdpRule()
        self.replica = attach(self, wrapper.module, self._rule, shares_buffers=False)

    @engine.uncompiled
    def prepare_for_forward(self) -> None:
        super().prepare_for_forward()
        self._rule.is_in_forward = True

    @engine.uncompiled
    def _rebuild_buckets(self) -> bool:
        if self.replica.is_attached and any(map(_has_own_hook, self.replica.slots.values())):
            return bool(self.step_aside("a hook needs a worker's own `.grad`").reducer._rebuild_buckets())
        step_counter(reducer().comm).went_forward = True
        reducer().settle()
        self.replica.enter_forward()
        return False

    @engine.uncompiled
    def prepare_for_backward(self, outputs: object) -> None:
        self._rule.prepare_for_backward()

    def _remove_autograd_hooks(self) -> None:
        self.replica.detach()

    def _set_uneven_input_join(self) -> None:
        self.replica.enrol()  # This worker may have no batch at all.
        reducer().uses_pytorchs_join = True

    def step_aside(self, reason: str) -> DistributedDataParallel:
        wrapper = self._wrapper()
        assert wrapper is not None
        self.replica.detach()
        self._make_pytorchs(wrapper)
        if wrapper.static_graph:
            wrapper.reducer._set_static_graph()
        ddp.notice([wrapper])
        say_stepping_aside(reason, wrapper.process_group)
        return wrapper


def _obstacle(wrapper: Any) -> str | None:
    """It is found without a session, which would wait for workers that may never build this model."""
    workers, members = int(os.environ["_POSEIDON_REPLACE_DDP"]), wrapper.process_group.size()
    if members != workers:
        return f"its process group has the size {members}, and the job's is {workers}"
    if wrapper.mixed_precision is not None or wrapper._delay_all_reduce_params:
        return "it has `mixed_precision` or `delay_all_reduce_named_params`"
    if wrapper.is_multi_device_module:
        return "it is on several devices"
    if getattr(wrapper, "_use_python_reducer", False) or torch._dynamo.config.compiled_autograd:
        return "it uses compiled autograd"
    try:
        check_layers(wrapper.module)
        for name, parameter in parameters_of(wrapper.module).items():
            check_supported(name, parameter)
    except Error as error:
        return str(error).split(";")[0]
    return None


def take_over(wrapper: Any, make_pytorchs: MakeReducer) -> None:
    if isinstance(vars(wrapper).get("reducer"), ReducerStandIn):  # A `DataParallel` is stepping aside.
        return make_pytorchs(wrapper)
    if obstacle := _obstacle(wrapper):
        say_stepping_aside(obstacle, wrapper.process_group)
    if obstacle or not (reducer().comm.exchanges and reducer().comm.can_talk):
        return make_pytorchs(wrapper)
    reducer().comm.native.allow_late_finish()
    ddp.overlook(wrapper)
    wrapper.reducer = wrapper.logger = _Reducer(wrapper, make_pytorchs)
    if next(_taken_over) == 0:  # A later one may be one worker's own copy.
        open_gpus(wrapper.reducer.replica)
    return None


def _unless_replaced(name: str, instead: Callable[[Any], None]) -> None:
    pytorchs = getattr(DistributedDataParallel, name)
    setattr(
        DistributedDataParallel, name, lambda self: (instead if isinstance(self.reducer, _Reducer) else pytorchs)(self)
    )


def _shadow_backward(wrapper: Any) -> None:
    reducer().shadow_iteration_of(wrapper.reducer.replica, wrapper._divide_by_initial_world_size)


# In `Join`, these two stand for the collectives of the others' backward.
_unless_replaced("_match_all_reduce_for_bwd_pass", _shadow_backward)
_unless_replaced("_match_unused_params_allreduce", lambda self: None)
