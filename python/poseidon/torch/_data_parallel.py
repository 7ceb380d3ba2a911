"""The wrapper that users see."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel.distributed import DistributedDataParallel

from poseidon._fingerprints import differing
from poseidon._native import Error
from poseidon._samples import SampleCount
from poseidon.torch import _join
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.copies import copy_from, fingerprints_of
from poseidon.torch._base.members import buffers_of, parameters_of, weights_of
from poseidon.torch._base.parts import numbers_of
from poseidon.torch._gradients.syncing import SyncRule
from poseidon.torch._staleness import StoredModule, step_counter
from poseidon.torch._step.reducer import reducer
from poseidon.torch._step.replica import Replica
from poseidon.torch._step.stand_in import ReducerStandIn, say_stepping_aside
from poseidon.torch._wrapping import attach, open_gpus

_DDPS_PARAMETERS = inspect.signature(DistributedDataParallel.__init__).parameters
_LATER_ARGUMENTS = list(itertools.dropwhile(lambda name: name != "static_graph", _DDPS_PARAMETERS))[1:]
"""They differ between PyTorch's versions. If the script has patched the constructor, they are not known."""


class _Reducer(ReducerStandIn):
    def __init__(self, wrapper: "DataParallel") -> None:
        self._wrapper = weakref.proxy(wrapper)

    @engine.uncompiled
    def prepare_for_backward(self, outputs: object) -> None:
        self._wrapper._rule.prepare_for_backward()

    def step_aside(self, reason: str) -> Any:
        self._wrapper._step_aside(reason, init_sync=False)
        return self._wrapper


class DataParallel(DistributedDataParallel):
    """When `backward()` returns, every `.grad` of `module` holds the mean over the workers.

    Every worker wraps the same models in the same order, and starts from the chief's weights. The session starts here
    if `poseidon.init` has not been called. No process group is needed.

    The arguments are DistributedDataParallel's. With `broadcast_buffers`, a forward starts from the chief's buffers.
    With `device_ids`, the inputs of a model on a GPU are moved there. Those that tune DDP's buckets are not needed.
    With a group of only some workers, `mixed_precision` or a communication hook, DDP itself does the work.

    Under staleness, `.grad` is this worker's own, and each `optimizer.step()` ends with fresh weights from the servers.
    """

    _replica: Replica | None
    _stored: StoredModule | None

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *later_values: Any,
        **later: Any,
    ) -> None:
        later |= dict(zip(_LATER_ARGUMENTS, later_values, strict=False))
        if _LATER_ARGUMENTS and (unknown := later.keys() - _LATER_ARGUMENTS):
            raise TypeError(f"DataParallel got an unexpected keyword argument '{min(unknown)}'")
        nn.Module.__init__(self)
        self._start_afresh()
        self.module = module
        self.device_ids, self.output_device, self.dim = device_ids, output_device, dim  # type: ignore[assignment]
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        starts_with_buffers = broadcast_buffers is not False or later.get("forward_sync_buffers") is not None
        self.broadcast_buffers = starts_with_buffers and later.get("forward_sync_buffers") is not False
        self._ddps_arguments = {"bucket_cap_mb": bucket_cap_mb, "process_group": process_group, **later}
        if obstacle := _obstacle(self._ddps_arguments):
            self._step_aside(obstacle, init_sync)
            return
        self._ddps_arguments |= {"process_group": None, "device_mesh": None}  # They are the whole job.
        comm = reducer().comm
        _check_default_group(comm.size)
        if comm.is_asynchronous:
            self._stored = StoredModule(module, comm, self.broadcast_buffers)
            self._start_from_chief(init_sync, starts_with_buffers)
            return
        step_counter(comm)
        if comm.exchanges and comm.can_talk:
            comm.settled()
            replica = self._attach()
            self._start_from_chief(init_sync, starts_with_buffers)
            open_gpus(replica)
            replica.enrol()

    def _start_afresh(self) -> None:
        """Sets what a copy does not take over, and DDP's attributes that libraries read."""
        Joinable.__init__(self)
        self._replica = self._stored = None
        self._rule = SyncRule()
        self.reducer = self.logger = _Reducer(self)  # type: ignore[assignment]
        self.require_forward_param_sync = True
        self._comm_hooks = []
        defaults = {"static_graph": False, "find_unused_parameters": False, "gradient_as_bucket_view": False}
        self.__dict__ = defaults | {"output_device": None, "dim": 0, "_ddps_arguments": {}} | vars(self)

    @property
    def _has_stepped_aside(self) -> bool:
        return not isinstance(self.reducer, _Reducer)

    def _step_aside(self, reason: str, init_sync: bool) -> None:
        """From now on, this is an ordinary DistributedDataParallel."""
        if not distributed.is_initialized() or self._stored is not None:
            raise Error(f"only DDP can train this model, since {reason}. That needs a process group, and no staleness")
        if self._replica is not None:
            self._replica.detach()
            self._replica = None
        names = (
            "device_ids",
            "output_device",
            "dim",
            "find_unused_parameters",
            "gradient_as_bucket_view",
            "static_graph",
        )
        arguments = {name: getattr(self, name) for name in names} | self._ddps_arguments
        arguments |= {"init_sync": init_sync} if "init_sync" in _DDPS_PARAMETERS else {}
        arguments |= (
            {} if self.broadcast_buffers or "forward_sync_buffers" in arguments else {"broadcast_buffers": False}
        )
        modules_own = {name: vars(self)[name] for name in vars(nn.Module())}  # Its hooks, and whether it trains.
        self._ddps_arguments = {}
        DistributedDataParallel.__init__(self, self.module, **arguments)
        vars(self).update(modules_own)
        ddp.notice([self])
        say_stepping_aside(reason, self.process_group)

    def __getattr__(self, name: str) -> Any:
        """DDP fixes these three at the start. Here the model may move, and the process group may come later."""
        if name == "process_group":
            return distributed.group.WORLD
        if name in ("device", "device_type"):
            device = next(self.parameters()).device
            return device if name == "device" else device.type
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_stepped_aside:
            return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._join_config.enable:
            self._notify_join()
        if torch.is_grad_enabled():
            self._prepare()
        elif self._replica is not None and self._replica.buffers.has_kept:
            self._prepare_evaluation()
        if self.device_ids and (on_gpu := next((each for each in self.parameters() if each.is_cuda), None)) is not None:
            args, kwargs = cuda.moved((args, kwargs), on_gpu.device)
        output = self.module(*args, **kwargs)
        if self._replica is not None and torch.is_grad_enabled():
            self._hold_until_backward(output)
        if self._join_config.enable:
            self._end_forward_in_join()
        return output

    @property
    def require_backward_grad_sync(self) -> bool:
        """False under `no_sync`. Some loops set it themselves."""
        return self._rule.is_enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._rule.is_enabled = syncs
        for each in ddp.notice(self.module.modules()) if ddp.is_in_use() else ():
            each.require_backward_grad_sync = syncs

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The backward of a forward in here adds to this worker's `.grad` only. The next other one averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @engine.uncompiled
    def set_samples(self, count: int | None) -> None:
        """States how many samples this worker's loss is the mean of, so that unequal batches weigh as they should.

        It comes before the step's first backward, and counts all batches that the step accumulates. It holds for all
        of the worker's models until it is stated again. With 0, this worker's gradients are ignored, even if they are
        NaN. With None, as at the start, all workers weigh the same.
        """
        if self._has_stepped_aside:
            raise Error("DDP itself averages this model's gradients, and would ignore set_samples")
        comm = reducer().comm
        reducer().settle()
        slots = (slot for replica in reducer().replicas() for slot in replica.slots.values())
        comm.samples.state(
            count, id(self), any(each.base_is_local and each.parameter.grad is not None for each in slots)
        )
        if comm.is_asynchronous or not comm.exchanges:
            comm.samples = SampleCount()  # No mean is taken.

    def join(  # type: ignore[override]
        self,
        *states: _join.Stateful,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Goes round an epoch in which the workers have different numbers of batches.

        A worker that has run out counts in the mean with a gradient of zero, unless `divide_by_initial_world_size` is
        off or the others state their samples. At the end, it catches up: in weights, gradients and buffers, in the
        optimizers that have stepped, and in the given `states`, such as a scheduler or a scaler.
        Under staleness, all get the final parameters and the chief's buffers, and keep their own states.
        """
        if not all(hasattr(each, "load_state_dict") for each in states):
            raise TypeError("join takes objects that have a state_dict; give its options by name")
        if self._has_stepped_aside:
            return super().join(divide_by_initial_world_size, enable, throw_on_early_termination)  # type: ignore[no-any-return]
        if not enable or reducer().comm.size == 1:
            return contextlib.nullcontext()
        if self._stored is not None:
            return self._stored.join()
        if any(replica.is_under_ddp for replica in reducer().replicas()):
            raise Error(ddp.CANNOT_JOIN)
        return _join.join(reducer(), states, divide_by_initial_world_size, throw_on_early_termination)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `torch.distributed.algorithms.Join`."""
        if self._has_stepped_aside:
            return super().join_hook(**kwargs)  # type: ignore[no-any-return, no-untyped-call]
        comm = reducer().comm
        if comm.is_asynchronous:
            raise Error("PyTorch's Join makes the workers meet in every step; under staleness, use `model.join()`")
        if not comm.exchanges:
            return JoinHook()
        replica = self._replica or self._attach()
        if replica.is_under_ddp:
            raise Error(ddp.CANNOT_JOIN)
        replica.enrol()
        return _join.ShadowHook(reducer(), replica, kwargs.get("divide_by_initial_world_size", True))

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_stepped_aside:
            self._step_aside("it has a hook for its buffers", init_sync=False)
        super()._register_buffer_comm_hook(*args, **kwargs)

    @engine.uncompiled
    def _notify_join(self) -> None:
        Join.notify_join_context(self)

    @engine.uncompiled
    def _end_forward_in_join(self) -> None:
        if self._replica is not None and not (torch.is_grad_enabled() and self._rule.is_enabled):
            reducer().end_lone_forward()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a model of its own, which attaches itself if it is ever trained."""
        if self._has_stepped_aside:
            return super().__getstate__() | {"reducer": None}  # type: ignore[no-any-return, no-untyped-call]
        state: dict[str, Any] = nn.Module.__getstate__(self)  # type: ignore[no-untyped-call]
        return {name: each for name, each in state.items() if name not in ("_replica", "_stored", "reducer", "logger")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "reducer" in state:  # It has stepped aside.
            return super().__setstate__(state | {"reducer": _Reducer(self)})  # type: ignore[no-any-return, no-untyped-call]
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        if "broadcast_buffers" in state:
            self.broadcast_buffers = state["broadcast_buffers"]  # In later versions of PyTorch, it is a property.
        return self._start_afresh()

    def _start_from_chief(self, copies: bool, with_buffers: bool) -> None:
        comm = reducer().comm
        parameters, buffers = weights_of(self.module), buffers_of(self.module) if with_buffers else {}
        fingerprints = fingerprints_of(parameters)
        forms = [f"'{name}' {form}" for name, (form, _) in fingerprints.items()]
        forms += [f"'{name}' {each}" for name, each in numbers_of(parameters_of(self.module)).items()]
        everyones = comm.allgather("DataParallel()", fingerprints | fingerprints_of(buffers))
        comm.require_same_parameters(forms)
        if copies:
            tensors = parameters | buffers
            copy_from(comm, 0, [tensors[name] for name in differing(everyones)])

    def _attach(self) -> Replica:
        self._replica = attach(self, self.module, self._rule, self.broadcast_buffers)
        return self._replica

    @engine.uncompiled
    def _prepare(self) -> None:
        if engine.is_recording():
            return None
        comm = reducer().comm
        step_counter(comm).went_forward = True
        if comm.is_asynchronous:
            self._stored = self._stored or StoredModule(self.module, comm, self.broadcast_buffers)
            return self._stored.on_forward()
        if comm.exchanges:
            reducer().settle()
            with engine.outside_torch_func():
                replica = self._replica or self._attach()
            replica.buffers.are_shared = self.broadcast_buffers
            if replica.enter_forward():
                reducer().start_forward(replica)

    @engine.uncompiled
    def _hold_until_backward(self, output: object) -> None:
        if self._replica is not None and not engine.is_recording():
            self._replica.holds.add(self, output)

    @engine.uncompiled
    def _prepare_evaluation(self) -> None:
        if self._replica is not None and engine.is_plain_forward():
            self._replica.buffers.take_kept()


def _obstacle(arguments: dict[str, Any]) -> str | None:
    """Why DDP itself must do the work, if it must."""
    group, mesh = arguments["process_group"], arguments.get("device_mesh")
    group = group if mesh is None else mesh.get_group(0)
    if (
        group is not None
        and distributed.is_initialized()
        and distributed.get_world_size(group) != distributed.get_world_size()
    ):
        return "its process group has only some of the workers"
    names = [name for name in ("mixed_precision", "delay_all_reduce_named_params") if arguments.get(name) is not None]
    return f"it has `{names[0]}`" if names else None


def _check_default_group(workers: int) -> None:
    if not distributed.is_initialized():
        return
    if distributed.get_world_size() != workers:
        raise Error(
            f"torch.distributed has {distributed.get_world_size()} processes, but Poseidon has {workers} "
            f"worker{'s' * (workers != 1)}. Start the job with psd_run, or under mpirun set POSEIDON_SERVERS=0"
        )
