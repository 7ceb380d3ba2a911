"""The wrapper that users see."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed, nn

from poseidon._fingerprints import differing
from poseidon._native import Error
from poseidon._samples import SampleCount
from poseidon.torch import _batch_norm, _join
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.copies import copy_from, fingerprints_of
from poseidon.torch._base.members import buffers_of, parameters_of, weights_of
from poseidon.torch._base.parts import numbers_of
from poseidon.torch._staleness import StoredModule, step_counter
from poseidon.torch._step import updates
from poseidon.torch._step.reducer import reducer
from poseidon.torch._step.replica import Replica


class DataParallel(nn.Module):
    """When `backward()` returns, every `.grad` of `module` holds the mean over the workers.

    Every worker wraps the same models in the same order, and starts from the chief's weights. The session starts here
    if `poseidon.init` has not been called.

    The arguments are DistributedDataParallel's. With `broadcast_buffers`, a forward starts from the chief's buffers.
    With `device_ids`, the inputs of a model on a GPU are moved there. `process_group` can only be the default one. The
    others are accepted, and not needed.

    Under staleness, `.grad` is this worker's own, and each `optimizer.step()` ends with fresh weights from the servers.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: object = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        self.module = module
        self.device_ids = device_ids
        self.broadcast_buffers = broadcast_buffers
        self._syncs = True
        self._replica: Replica | None = None
        self._stored: StoredModule | None = None
        comm = reducer().comm
        _check_process_group(process_group, comm.size)
        if comm.is_asynchronous:
            self._stored = StoredModule(module, comm, broadcast_buffers)
            self._start_from_chief(init_sync)
            return
        step_counter(comm)
        if comm.exchanges and comm.can_talk:
            comm.settled()
            replica = self._attach()
            self._start_from_chief(init_sync)
            replica.enrol()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._prepare()
        elif self._replica is not None and self._replica.buffers.has_kept:
            self._prepare_evaluation()
        if self.device_ids and (on_gpu := next((each for each in self.parameters() if each.is_cuda), None)) is not None:
            args, kwargs = cuda.moved((args, kwargs), on_gpu.device)
        output = self.module(*args, **kwargs)
        if self._replica is not None and torch.is_grad_enabled():
            self._hold_until_backward(output)
        return output

    @property
    def require_backward_grad_sync(self) -> bool:
        """False under `no_sync`. Some loops set it themselves."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._syncs = syncs
        if self._replica is not None:
            self._replica.rule.is_enabled = syncs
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
        comm = reducer().comm
        reducer().settle()
        slots = (slot for replica in reducer().replicas() for slot in replica.slots.values())
        comm.samples.state(
            count, id(self), any(each.base_is_local and each.parameter.grad is not None for each in slots)
        )
        if comm.is_asynchronous or not comm.exchanges:
            comm.samples = SampleCount()  # No mean is taken.

    def join(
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
        if not enable or reducer().comm.size == 1:
            return contextlib.nullcontext()
        if self._stored is not None:
            return self._stored.join()
        if any(replica.is_under_ddp for replica in reducer().replicas()):
            raise Error(ddp.CANNOT_JOIN)
        return _join.join(reducer(), states, divide_by_initial_world_size, throw_on_early_termination)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a model of its own, which attaches itself if it is ever trained."""
        return super().__getstate__() | {"_replica": None, "_stored": None, "_syncs": True}  # type: ignore[no-any-return, no-untyped-call]

    def _start_from_chief(self, copies: bool) -> None:
        comm = reducer().comm
        parameters, buffers = weights_of(self.module), buffers_of(self.module) if self.broadcast_buffers else {}
        fingerprints = fingerprints_of(parameters)
        forms = [f"'{name}' {form}" for name, (form, _) in fingerprints.items()]
        forms += [f"'{name}' {each}" for name, each in numbers_of(parameters_of(self.module)).items()]
        everyones = comm.allgather("DataParallel()", fingerprints | fingerprints_of(buffers))
        comm.require_same_parameters(forms)
        if copies:
            tensors = parameters | buffers
            copy_from(comm, 0, [tensors[name] for name in differing(everyones)])

    def _attach(self) -> Replica:
        ddp.notice(self.module.modules())
        if reducer().comm.size > 1:
            _batch_norm.take_over()
            updates.watch()
        self._replica = Replica(self.module, reducer().comm, reducer().on_backward, self.broadcast_buffers)
        self._replica.rule.is_enabled = self._syncs
        weakref.finalize(self, self._replica.detach).atexit = False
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


def _check_process_group(group: object, workers: int) -> None:
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    if group is not None and group is not distributed.group.WORLD:
        raise Error("DataParallel averages over all workers, so it takes no process_group but the default one")
    if distributed.get_world_size() != workers:
        raise Error(
            f"torch.distributed has {distributed.get_world_size()} processes, but Poseidon has {workers} "
            f"worker{'s' * (workers != 1)}. Start the job with psd_run, or under mpirun set POSEIDON_SERVERS=0"
        )
