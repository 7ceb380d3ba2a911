"""Keeps the workers' weights equal through a `fit`, though callbacks change them and some workers miss steps."""

from collections.abc import Iterable
from typing import Any

import keras

from poseidon._start import communicator, init
from poseidon.tensorflow._base import meeting
from poseidon.tensorflow._base.context import exchanges_updates, has_own_optimizers
from poseidon.tensorflow._base.models import layers_in, optimizers_of, variables_of
from poseidon.tensorflow._base.variables import Variable, form_of, numbered
from poseidon.tensorflow._step.distribution import DistributedApply
from poseidon.tensorflow._weights import first_call, preprocessing
from poseidon.tensorflow._weights.broadcast import broadcast, try_broadcast


def _optimizer_state(model: Any) -> dict[str, Variable]:
    state: dict[str, Variable] = {}
    for index, optimizer in enumerate(filter(DistributedApply.of, optimizers_of(model))):
        state |= numbered(f"optimizer {index}, state", variables_of(optimizer))
    return state


def _whole_state(model: Any) -> dict[str, Variable]:
    return numbered("weight", model.weights) | _optimizer_state(model)


def shared_weights(model: Any, weights: Iterable[Variable]) -> dict[str, Variable]:
    """Without the states of a stateful RNN, which remember their own worker's sequences while `fit` lasts."""
    own = {id(state) for layer in layers_in(model, keras.layers.RNN) for state in keras.tree.flatten(layer.states)}
    return {name: each for name, each in numbered("weight", weights).items() if id(each) not in own}


def catch_up(model: Any) -> None:
    """A collective. Workers that have missed steps get the state of a worker that has not."""
    leader, meeting.last_trainer = meeting.last_trainer, None
    if leader is None:
        return
    if exchanges_updates():  # Those have reached them all the while, and the optimizers' moments are their own.
        missed = {name: each for name, each in _optimizer_state(model).items() if not each.shape}
        missed |= shared_weights(model, model.non_trainable_weights)
    else:
        missed = _whole_state(model)
    broadcast("the end of an uneven epoch", missed, leader)


def share_state(model: Any) -> None:
    """A collective, after a resume. The workers' optimizers may have differed in the job that saved."""
    if not has_own_optimizers():
        broadcast("Checkpoint's resume", shared_weights(model, model.weights) | _optimizer_state(model))


class SameWeights(keras.callbacks.Callback):  # type: ignore[misc]
    """The last callback. The others may have changed the weights or the rate, or stopped, on the chief alone."""

    def _take_chiefs(self, state: dict[str, Variable]) -> None:
        broadcast("the chief's weights", state)
        preprocessing.refresh(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        communicator().settled()
        communicator().require_same_parameters([form_of(each) for each in self.model.weights])
        self._take_chiefs(_whole_state(self.model))
        first_call.forget()
        first_call.check_start([self.model])
        self.model._initial_epoch = init().broadcast(self.model._initial_epoch or 0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        state = _optimizer_state(self.model)
        if has_own_optimizers():
            state = {name: each for name, each in state.items() if each.name == "learning_rate"}
        self._take_chiefs(shared_weights(self.model, self.model.weights) | state)

    def on_test_begin(self, logs: Any = None) -> None:
        try_broadcast(shared_weights(self.model, self.model.weights))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = any(init().allgather(bool(self.model.stop_training)))

    def on_train_end(self, logs: Any = None) -> None:
        state = {} if communicator().is_asynchronous else _optimizer_state(self.model)
        self._take_chiefs(numbered("weight", self.model.weights) | state)
        self.model._initial_epoch = None
