"""Follows forward, backward and the optimizers for runtime/updates/exchange.h, which explains the words.

A round is *due* from the end of a backward that DDP would synchronise. It leaves after the optimizers' steps, or, if
the script has skipped those, at the next forward.
"""

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from poseidon import _native
from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon._updates import NO_ADAPTATION, Adaptation, Addresses
from poseidon.torch._base import engine
from poseidon.torch._base.copies import make_equal
from poseidon.torch._step.replica import Replica
from poseidon.torch._updates import occasions
from poseidon.torch._updates.buffers import ChiefsBuffers
from poseidon.torch._updates.tensors import Tensors, adaptation_of, can_travel, has_made_sharded_optimizer, is_sharded

_UNEVEN = "If the workers' data is uneven, train under `with model.join():`"
_MILDER = "Set 'compression' to 8 or less, so that gradients travel"


class Updater:
    """For all of a process's wrapped models."""

    def __init__(self, comm: Communicator, replicas: Callable[[], Sequence[Replica]]) -> None:
        self._comm = comm
        self._replicas = replicas
        self._pid = os.getpid()
        self._has_sharded_optimizer = False

        self._exchange: _native.UpdateExchange | None = None
        self._tensors = Tensors({})
        self._buffers = ChiefsBuffers({})
        self._models: weakref.WeakSet[Replica] = weakref.WeakSet()  # Those that the exchange was made for.
        self._called: weakref.WeakSet[Replica] = weakref.WeakSet()
        self._layers: set[int] = set()
        self._has_met = False  # Whether the workers have agreed on the exchange.

        self._is_due = self._is_shown = self._is_saving = self._awaits_backward = False
        self._updates = self._last_updates = 0  # The optimizers' steps since the last backward, and before it.
        comm.equalisers.append(self.finish)

    @property
    def is_on(self) -> bool:
        return self._comm.compresses and self._comm.native.exchanges_updates

    @property
    def _is_in_use(self) -> bool:
        return any(model.is_attached for model in self._models)

    def could_begin(self) -> bool:
        if self._comm.compresses and self._comm.ended_steps == 1:  # It may not have stepped yet.
            self._has_sharded_optimizer |= has_made_sharded_optimizer()
        if not self._comm.compresses or self._has_sharded_optimizer:
            return False
        slots = [
            slot for replica in self._replicas() for slot in replica.slots.values() if slot.parameter.requires_grad
        ]
        return all(can_travel(slot.parameter) and not slot.is_under_ddp for slot in slots)

    # The models

    def _named(self, members: Callable[[Replica], dict[str, Tensor]]) -> dict[str, Tensor]:
        models = self._replicas()
        prefixes = (f"{k}/" if len(models) > 1 else "" for k in range(len(models)))
        return {
            prefix + name: each
            for prefix, model in zip(prefixes, models, strict=True)
            for name, each in members(model).items()
        }

    def _trained(self) -> dict[str, Tensor]:
        """One that has been frozen stays, as it may soon thaw."""
        found = self._named(lambda model: {name: slot.parameter for name, slot in model.slots.items()})
        return {name: each for name, each in found.items() if each.requires_grad or each in self._tensors}

    def _shared_buffers(self) -> dict[str, Tensor]:
        return self._named(lambda model: model.buffers.tensors())

    def _begin(self) -> _native.UpdateExchange:
        parameters = self._trained()
        for name, parameter in parameters.items():
            if not can_travel(parameter):
                raise Error(
                    f"the workers exchange updates, and '{name}' is not of 32 or 16 bits without gaps. {_MILDER}"
                )
        self._watch()
        self._models = weakref.WeakSet(self._replicas())
        for replica in self._replicas():
            replica.keep_gradients()
        self._layers = {id(layer) for replica in self._replicas() for layer in replica.module.modules()}
        self._tensors, self._buffers = Tensors(parameters), ChiefsBuffers(self._shared_buffers())
        self._exchange = None  # Or two would have their memory at once.
        tensors, self._has_met = self._tensors, False
        self._exchange = self._comm.native.exchange_updates(tensors.declarations(), tensors.read(), tensors.gpu)
        self._tensors.write(self._exchange.note_writes)
        return self._exchange

    @functools.cache  # noqa: B019 - There is one, for as long as the process.
    def _watch(self) -> None:
        occasions.watch(
            self.show,
            is_model=lambda module: any(module is replica.module for replica in self._replicas()),
            is_layer=lambda module: id(module) in self._layers,
        )

    def _current(self) -> _native.UpdateExchange:
        """A collective, if the models have new parameters."""
        if self._exchange is not None and all(each in self._tensors for each in self._trained().values()):
            return self._exchange
        self._drop_if_unused()
        if self._exchange is not None and self._has_met:
            self._tensors.rewrite(self._exchange.finish)
        elif self._exchange is not None:
            self._tensors.rewrite(self._exchange.show)  # As a checkpoint has left them.
        return self._begin()

    def _drop_if_unused(self) -> None:
        gc.collect()  # A model that the script has dropped must be gone on every worker.
        if not self._is_in_use:
            self._send_if_due()
            self._exchange, self._tensors, self._is_shown = None, Tensors({}), False

    # A step

    def on_forward(self, replica: Replica) -> None:
        if os.getpid() != self._pid or not engine.is_plain_forward():
            return
        if not occasions.BeforeForward.is_on(replica.module):
            occasions.BeforeForward(replica.module, self._before_call)
        if replica not in self._called:
            self._called.add(replica)
            self._drop_if_unused()
        if self._exchange is None and self._replicas():
            self._begin()
        if torch.is_grad_enabled() and not replica.evaluates:
            self.resume_training()
            self._send_if_due()
            self._awaits_backward = True
        elif not self._awaits_backward:  # Otherwise it belongs to the step, as a teacher's does.
            self.show()

    def _before_call(self, module: nn.Module) -> None:
        """The module may have outlived its wrapper, or have a new one."""
        if (replica := next((each for each in self._replicas() if each.module is module), None)) is not None:
            self.on_forward(replica)
        elif id(module) in self._layers and not (torch.is_grad_enabled() or self._awaits_backward):
            self.show()

    def resume_training(self) -> None:
        if self._is_shown and self._exchange is not None:
            self._is_shown = False
            self._tensors.rewrite(self._exchange.note_writes)
            self._buffers.hide()

    def end_step(self, samples: int) -> None:
        """At the end of a backward that DDP would synchronise, or in its place on a worker without data."""
        self.resume_training()
        self._send_if_due()
        with self._comm.all_or_nothing(_UNEVEN):
            exchange = self._current()

            def end(addresses: Addresses) -> None:
                self._is_due, self._has_met = exchange.end_step(addresses, samples), True

            self._tensors.rewrite(end) if exchange.may_settle else end(([], None))
        self._buffers.note_backward(self._shared_buffers())
        self._awaits_backward = False
        self._last_updates, self._updates = self._updates, 0

    def shadow_step(self, counts: bool) -> None:
        self.end_step(samples=int(counts))
        self._send_if_due()

    def before_update(self, optimizer: Optimizer) -> None:
        self._has_sharded_optimizer |= is_sharded(optimizer)
        if self._exchange is None or not (updated := self._adaptations(optimizer)):
            return
        if self._has_sharded_optimizer:
            raise Error(f"the workers exchange updates, but a sharded optimizer needs the mean gradient. {_MILDER}")
        self.resume_training()
        self._exchange.note_writes(self._tensors.read(updated))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._exchange is None or not (updated := self._adaptations(optimizer)):
            return
        adaptations = [updated.get(each, NO_ADAPTATION) for each in self._tensors.identities()]
        self._exchange.note_updates(self._tensors.read(updated), adaptations)
        self._updates += not engine.is_in_backward()
        if self._is_due and self._updates >= max(self._last_updates, 1):
            self._send_if_due(updated)
        else:
            self._tensors.write(self._exchange.write, updated)

    def _adaptations(self, optimizer: Optimizer) -> dict[int, Adaptation]:
        """By the identities of the optimizer's parameters."""
        found: dict[int, Adaptation] = {}
        for group in optimizer.param_groups if self._is_in_use else ():
            if ours := self._tensors.identities() & set(map(id, group["params"])):
                found |= dict.fromkeys(ours, adaptation_of(optimizer, group, self._comm.global_step))
        return found

    def _send_if_due(self, just_updated: Collection[int] = ()) -> None:
        if not self._is_due or self._exchange is None:
            return
        self._is_due = False
        self._exchange.note_writes(self._tensors.read(self._tensors.identities() - set(just_updated)))
        news = self._buffers.news(self._shared_buffers()) if self._comm.rank == 0 else ""
        with self._comm.all_or_nothing(_UNEVEN):
            self._buffers.take(self._exchange.send(news))
        self._tensors.write(self._exchange.write)

    # Equal replicas

    def show(self) -> None:
        """Gives the models the shared weights and the chief's buffers, until they train again."""
        if self._exchange is None or os.getpid() != self._pid or self._is_saving:
            return
        if not self._is_shown:
            self._send_if_due()
            self._tensors.rewrite(self._exchange.show)
            self._is_shown = True
        self._buffers.show(self._shared_buffers())

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A checkpoint has the shared weights, and the buffers that training will go on with."""
        self.resume_training()
        if self._exchange is not None:
            self._tensors.rewrite(self._exchange.note_writes)  # Or a clipped weight would be saved as it is.
        self.show()
        self._buffers.hide()
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def finish(self) -> None:
        """A collective. Every worker gets the mean of all replicas, and the chief's buffers and frozen weights."""
        if not self.is_on:
            return
        gc.collect()
        if not (self._replicas() or (self._exchange is not None and self._has_met)):
            return
        self.resume_training()
        self._send_if_due()
        with self._comm.all_or_nothing(_UNEVEN):
            exchange = self._current()
            self._tensors.rewrite(exchange.finish)
            self._has_met = True
            frozen = {name: each for name, each in self._named(Replica.weights).items() if not each.requires_grad}
            make_equal(self._comm, 0, frozen | self._shared_buffers(), "the buffers and the frozen weights")
        self._buffers = ChiefsBuffers(self._shared_buffers())
