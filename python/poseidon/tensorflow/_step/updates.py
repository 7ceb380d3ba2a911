"""Follows one `fit` for runtime/updates/exchange.h, which explains the words.

Only `fit` exchanges updates, since only there is it known when a step begins, and when training ends. Its *own steps*
apply the worker's own gradients, and the exchange happens between them, outside of any graph.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from poseidon import _native
from poseidon._start import communicator
from poseidon._updates import NO_ADAPTATION, Adaptation, Addresses
from poseidon.tensorflow._base import meeting
from poseidon.tensorflow._base.meeting import UNEVEN, Stage, meet
from poseidon.tensorflow._base.models import inner_of, layers_in, optimizers_of
from poseidon.tensorflow._base.variables import Variable, dtype_of, plain, write
from poseidon.tensorflow._step.distribution import DistributedApply, distributions_of

_TYPES = "float32", "float16", "bfloat16"
# The first two draw the weights to a state of their own, and the last hides which rule a variable follows.
_NEED_GRADIENTS = tuple(
    getattr(keras.optimizers, name)
    for name in ("Ftrl", "ScheduleFreeAdamW", "MultiOptimizer")
    if hasattr(keras.optimizers, name)
)


def _adaptation_of(optimizer: Any) -> Adaptation:
    """One that divides by the gradients' size has an epsilon, and one that takes signs has only its betas."""

    def first_of(*names: str) -> float | None:
        return next((float(value) for name in names if (value := getattr(optimizer, name, None)) is not None), None)

    divides = hasattr(optimizer, "epsilon") or hasattr(optimizer, "epsilon_1")
    kept = first_of("beta_2", "adam_beta_2", "rho")
    if kept is None and not divides:
        return NO_ADAPTATION
    momentum = first_of("beta_1", "momentum") if divides and not hasattr(optimizer, "adam_beta_1") else 0
    return max(0 if kept is None else 1 - kept, 1 / max(int(optimizer.iterations), 1)), momentum or 0


def _can_follow(optimizer: Any) -> bool:
    """An average that overwrites the weights is no update, and a code would break a constraint."""
    if not (isinstance(optimizer, keras.Optimizer) and optimizer.built) or optimizer.ema_overwrite_frequency:
        return False
    return not isinstance(optimizer, _NEED_GRADIENTS) and all(
        dtype_of(each).name in _TYPES
        and getattr(each, "constraint", None) is None
        and not getattr(each, "overwrite_with_gradient", False)
        for each in optimizer._trainable_variables
    )


def _addresses_of(arrays: list[np.ndarray[Any, Any]]) -> Addresses:
    return [each.ctypes.data for each in arrays], None


class Updates(keras.callbacks.Callback):  # type: ignore[misc]
    """It comes after the callbacks that may change the weights."""

    def __init__(self, epochs: int) -> None:
        super().__init__()
        self.is_in_own_step = False
        self.is_resumed = False
        """Whether a checkpoint may have left updates that have not been sent."""
        self._epochs = epochs
        self._thread = threading.get_ident()
        self._exchange: _native.UpdateExchange | None = None
        self._variables: list[tuple[Variable, Any]] = []  # Each with its optimizer.
        self._has_met = self._is_shown = self._is_last_epoch = False

    def _optimizers(self) -> list[Any]:
        return [inner_of(each) for each in optimizers_of(self.model) if DistributedApply.of(each)]

    @property
    def could_begin(self) -> bool:
        if not communicator().compresses or self.model.steps_per_execution != 1:
            return False
        if any(each.has_nested_trace for each in distributions_of(self.model)):
            return False
        return all(map(_can_follow, self._optimizers()))

    @property
    def is_on(self) -> bool:
        return self._exchange is not None or (communicator().native.exchanges_updates and self.could_begin)

    def _copies(self) -> list[np.ndarray[Any, Any]]:
        """Between two steps, they take the gradients' memory."""
        return [np.array(plain(variable).value(), order="C") for variable, _ in self._variables]

    def _write_back(self, copies: list[np.ndarray[Any, Any]]) -> None:
        for variable, _ in self._variables:
            write(variable, copies.pop(0))

    @contextlib.contextmanager
    def _on_host(self) -> Iterator[Addresses]:
        copies = self._copies()
        yield _addresses_of(copies)
        self._write_back(copies)

    def _current(self) -> _native.UpdateExchange:
        if self._exchange is None:
            found = {id(each): (each, owner) for owner in self._optimizers() for each in owner._trainable_variables}
            self._variables = list(found.values())
            copies = self._copies()
            forms = [(f"variable {k}", each.dtype.name, list(each.shape)) for k, each in enumerate(copies)]
            self._exchange = communicator().native.exchange_updates(forms, _addresses_of(copies), gpu=None)
            self._is_shown = True  # As a checkpoint may have left them.
        return self._exchange

    def _note_writes(self) -> None:
        """Takes what callbacks have done to the weights, and ends `show`."""
        exchange, copies = self._current(), self._copies()
        if exchange.note_writes(_addresses_of(copies)):
            self._write_back(copies)
        self._is_shown = False

    # A step

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_last_epoch = epoch + 1 == self._epochs

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.is_in_own_step = self.is_on
        if self.is_in_own_step:
            self._note_writes()

    def end_own_step(self, samples: int) -> None:
        if not (self._has_met or self.could_begin):  # Its trace has turned out to average the gradients.
            self._exchange = None
            return
        # A callback may set the rate for each batch on the chief alone.
        rates = [each._learning_rate for each in self._optimizers() if isinstance(each._learning_rate, keras.Variable)]
        everyones = meet(Stage.own_step, [float(each.numpy()) for each in rates])
        for rate, chiefs in zip(rates, everyones.get(0, ()), strict=False):
            rate.assign(chiefs)
        self._send(samples)

    def stand_by(self) -> None:
        """In the place of a step, on a worker that has run out of batches."""
        self._note_writes()
        self._send(samples=0)

    def _send(self, samples: int) -> None:
        exchange, comm = self._current(), communicator()
        adaptations = {id(each): _adaptation_of(each) for each in self._optimizers()}
        with comm.all_or_nothing(UNEVEN), self._on_host() as addresses:
            exchange.set_samples(samples)
            exchange.note_updates(addresses, [adaptations[id(owner)] for _, owner in self._variables])
            if exchange.may_settle:
                exchange.write(addresses)
            is_due, self._has_met = exchange.end_step(addresses, samples), True
            if is_due:
                exchange.send("")
            exchange.write(addresses)
        comm.ended_steps += 1

    # Equal replicas

    def show(self) -> None:
        """Gives the model the shared weights, until its next step."""
        if self._exchange is not None and not self._is_shown:
            with self._on_host() as addresses:
                self._exchange.show(addresses)
            self._is_shown = True

    def show_all(self) -> None:
        """Also in the place of the weights that a callback has clipped, which `show` leaves as they are."""
        if self._exchange is not None or (self.is_resumed and self.is_on):
            self._note_writes()
            self.show()

    def show_for(self, model: Any) -> None:
        """For a callback that evaluates or saves the model, or a part of it. A loader's thread gets what there is."""
        is_between_steps = threading.get_ident() == self._thread and not self.is_in_own_step
        if self._exchange is not None and is_between_steps and model in layers_in(self.model, keras.Model):
            self.show()

    def end_epoch(self) -> None:
        """A collective, once all workers have ended their steps."""
        self.settle() if self._is_last_epoch else self.show_all()

    def settle(self) -> None:
        """A collective. Every worker gets the mean of all replicas."""
        if self._has_met or (self.is_resumed and self.is_on):
            exchange = self._current()
            with communicator().all_or_nothing(UNEVEN), self._on_host() as addresses:
                exchange.finish(addresses)
        else:
            self.show()
        self._exchange, self._has_met, self.is_resumed = None, False, False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Round `fit`. If that raises, the model is left with the shared weights."""
        outer, meeting.stand_by = meeting.stand_by, self.stand_by
        communicator().equalisers.append(self.settle)
        try:
            yield
        finally:
            meeting.stand_by = outer
            communicator().equalisers.remove(self.settle)
            self.show()
            self._exchange = None
