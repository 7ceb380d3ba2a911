"""Follows the optimizers' steps: to count them, and under staleness to send their updates."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon._stores import Stored, stores_of
from poseidon.torch._base import engine
from poseidon.torch._base.copies import make_equal
from poseidon.torch._base.members import buffers_of, check_supported, parameters_of
from poseidon.torch._base.tensors import checksum, packed, real, sample_of


class StepCounter:
    """A step is an optimizer's first update after a forward."""

    def __init__(self, comm: Communicator) -> None:
        self.went_forward = False
        self._comm = comm
        if not comm.is_asynchronous:
            register_optimizer_step_post_hook(self.count)

    @engine.uncompiled
    def count(self, *_: object) -> None:
        if self.went_forward and self._comm.is_asynchronous:
            stores_of(self._comm).count_step()
        elif self.went_forward:
            self._comm.global_step += 1
        self.went_forward = False


step_counter = functools.cache(StepCounter)


class StoredModule(Stored):
    """Backward is left alone. Each optimizer's step is followed by an exchange with the servers."""

    def __init__(self, module: nn.Module, comm: Communicator, shares_buffers: bool) -> None:
        super().__init__(stores_of(comm))
        self._module = module
        self._comm = comm
        self._shares_buffers = shares_buffers
        self._is_updating = False
        self._waits_for_backward: Callable[[], bool] = lambda: False
        self._samples: set[int] | None = set()  # Of the weights, until an optimizer is seen.
        for name, parameter in self.parameters().items():
            check_supported(name, parameter)
        for name, layer in module.named_modules():
            if isinstance(layer, nn.SyncBatchNorm):
                raise Error(f"'{name}' is a SyncBatchNorm, but under 'staleness' no step is shared; use BatchNorm")
        _watch_optimizers()
        _modules[self.number] = self

    def parameters(self) -> dict[str, Tensor]:
        return parameters_of(self._module)

    def on_host(self, parameter: Tensor) -> Tensor:
        return real(packed(parameter).cpu())

    def assign(self, parameter: Tensor, values: Tensor) -> None:
        if values.data_ptr() != parameter.data_ptr():
            real(parameter.data).copy_(values)

    def share_the_rest(self) -> None:
        if self._shares_buffers:
            make_equal(self._comm, 0, buffers_of(self._module), "the buffers")

    def on_forward(self) -> None:
        if self._samples is not None:
            self._samples.add(
                checksum(sample_of([each for each in self.parameters().values() if each.requires_grad], -1))
            )
            if len(self._samples) > 3:
                raise Error("under 'staleness', the weights must be updated by a torch.optim.Optimizer")

    def before_update(self, updated: set[int]) -> None:
        if self._waits_for_backward():
            return
        trained = {name: each for name, each in self.parameters().items() if each.requires_grad}
        names = [name for name, each in trained.items() if id(each) in updated]
        if not names:
            return
        self._samples = None
        if engine.is_in_backward():  # Each parameter may have an optimizer, and backward still needs the weights.
            self.prepare(trained)
            self._waits_for_backward = engine.at_end_of_backward(self._send_update, comes_last=False)
        else:
            self.prepare(names)
            self._is_updating = True

    def after_update(self) -> None:
        if self._is_updating:
            self._send_update()

    def _send_update(self) -> None:
        self._is_updating, self._waits_for_backward = False, lambda: False
        values = self.read()
        self.exchange(values, values)
        self.write(values)
        step_counter(self._comm).count()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        yield
        stores_of(self._comm).finish()


_modules: weakref.WeakValueDictionary[int, StoredModule] = weakref.WeakValueDictionary()


@functools.cache
def _watch_optimizers() -> None:
    @engine.uncompiled
    def before(optimizer: Optimizer, *_: object) -> None:
        updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for module in list(_modules.values()):
            module.before_update(updated)

    @engine.uncompiled
    def after(*_: object) -> None:
        for module in list(_modules.values()):
            module.after_update()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
