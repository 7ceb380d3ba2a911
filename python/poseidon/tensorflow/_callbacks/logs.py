"""The callbacks that make `model.fit` decide alike on every worker, and get through epochs of unequal data."""

from collections.abc import Iterable
from typing import Any, TypedDict

import keras
import numpy as np

from poseidon._fingerprints import check_alike
from poseidon._start import communicator, init
from poseidon._stores import stores_of
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.variables import Named, Store, form_of, numbered
from poseidon.tensorflow._batch import combined, metrics
from poseidon.tensorflow._step.distribution import state_of
from poseidon.tensorflow._step.exchange import Exchange
from poseidon.tensorflow._weights import first_call, preprocessing

Logs = dict[str, Any]


class Tally(TypedDict):
    """What a worker has done of an epoch's training, or of its validation."""

    steps: int
    samples: int  # In the last step.
    logs: Logs  # Of the last step.


def _flat(logs: Any) -> Logs:
    """As callbacks get them."""
    result: Logs = {}
    for key, value in logs.items() if isinstance(logs, dict) else ():
        result |= _flat(value) if isinstance(value, dict) else {key: value}
    return result


def numbers(logs: Any) -> Logs:
    arrays = {key: np.asarray(value) for key, value in _flat(logs).items()}
    return {key: array.astype(float).tolist() for key, array in arrays.items() if array.dtype.kind not in "OSUc"}


def _means(tallies: Iterable[Tally]) -> Logs:
    found: dict[str, list[tuple[Any, int]]] = {}
    for tally in tallies:
        for key, value in tally["logs"].items():
            found.setdefault(key, []).append((value, tally["samples"] or 1))
    return {
        key: np.average([value for value, _ in pairs], 0, [samples for _, samples in pairs]).tolist()
        for key, pairs in found.items()
        if len({np.shape(value) for value, _ in pairs}) == 1
    }


def _with_arrays(logs: Logs) -> Logs:
    return {key: np.array(value) if isinstance(value, list) else value for key, value in logs.items()}


def _merged(logs: Logs, means: Logs) -> Logs:
    return {key: _merged(each, means) if isinstance(each, dict) else means.get(key, each) for key, each in logs.items()}


def catch_up(model: Any) -> None:
    """A collective. Workers that have missed steps get the state of one that has not."""
    leader, Exchange.last_trainer = Exchange.last_trainer, None
    if leader is not None:
        Store(communicator()).make_equal(leader, state_of(model), "the end of an uneven epoch")


class SameLogs(keras.callbacks.Callback):  # type: ignore[misc]
    """The first callback. The others get the logs as it leaves them."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally(steps=0, samples=0, logs={})
        self._agreed: Logs | None = None
        self._has_validated = False

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self.tally = Tally(steps=0, samples=0, logs={})
        self._agreed, self._has_validated = None, False

    def count(self, steps: int, samples: int, logs: Any) -> None:
        self.tally = Tally(steps=self.tally["steps"] + steps, samples=samples, logs=numbers(logs))

    def of_batch(self, logs: Any) -> Any:
        if communicator().is_asynchronous:
            return logs
        means = _means(meet(communicator(), Stage.logs, self.tally).values())
        return _merged(logs, _with_arrays(means)) if isinstance(logs, dict) else logs

    def _results(self, sums: list[Any], parts: list[list[combined.Packed]]) -> Logs:
        totals = [sum(map(combined.unpacked, everyones)) for everyones in zip(*parts, strict=True)]
        with keras.StatelessScope(state_mapping=list(zip(sums, totals, strict=True))):
            return numbers(self.model.get_metrics_result())

    def _agree(self, were_combined: bool) -> Logs:
        """The worker with the most steps has the whole metrics. It computes the logs, and all others take them."""
        sums = metrics.sums_of(self.model, were_combined)
        everyones = meet(
            communicator(), Stage.end_of_epoch, (self.tally, [combined.packed(each.numpy()) for each in sums])
        )
        tallies: list[Tally] = [tally for tally, _ in everyones.values()]
        leader = max(everyones, key=lambda worker: tallies[worker]["steps"])
        most, logs = tallies[leader]["steps"], {}
        if most and leader == communicator().rank:
            logs = _means(each for each in tallies if each["steps"] == most or not were_combined)
            own = numbers(self.model.get_metrics_result())
            results = self._results(sums, [part for tally, part in everyones.values() if tally["steps"]])
            for key in logs.keys() & own.keys():  # A step of the user's may log something else under a metric's name.
                if logs.keys() == own.keys() or np.allclose(own[key], self.tally["logs"][key], equal_nan=True):
                    logs[key] = results[key]
        return _with_arrays(communicator().allgather("the logs of an epoch", logs)[leader])

    def end_training(self) -> Logs:
        if self._agreed is None:
            stores_of(communicator()).finish()
            self._agreed = self._agree(were_combined=not communicator().is_asynchronous)
            self.tally = Tally(steps=0, samples=0, logs={})
            catch_up(self.model)
            Store(communicator()).make_equal(0, _shared_weights(self.model, trained=False), "the untrained weights")
        return self._agreed

    def _end_validation(self) -> Logs:
        """A worker without validation data gets the others' logs."""
        self._has_validated = True
        of_epoch = self.end_training()
        agreed = self._agree(were_combined=True)
        of_epoch.update({f"val_{key}": value for key, value in agreed.items()})
        return agreed

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self.end_training()

    def on_test_end(self, logs: Logs) -> None:
        logs.update(self._end_validation())

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self._has_validated:
            self._end_validation()
        logs.update(self.end_training())

    def on_train_end(self, logs: Logs | None = None) -> None:
        (logs or {}).update(self._agreed or {})


def _shared_weights(model: Any, trained: bool = True) -> Named:
    """While `fit` lasts, a stateful RNN remembers its own worker's sequences."""
    rnns = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN))
    own = {id(state) for layer in rnns for state in keras.tree.flatten(layer.states)}
    weights = numbered("weight", model.weights if trained else model.non_trainable_weights)
    return {name: each for name, each in weights.items() if id(each) not in own}


class SameWeights(keras.callbacks.Callback):  # type: ignore[misc]
    """The last callback. The others may have changed the weights or the rate, or stopped, on the chief alone."""

    def _take_chiefs(self, state: Named) -> None:
        Store(communicator()).make_equal(0, state, "the chief's weights")
        preprocessing.refresh(self.model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        communicator().settled()
        check_alike(communicator(), communicator().allgather("fit()", [form_of(each) for each in self.model.weights]))
        self._take_chiefs(state_of(self.model))
        first_call.forget()
        first_call.check_start([self.model])
        self.model._initial_epoch = init().broadcast(self.model._initial_epoch or 0)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Under staleness, each worker's optimizer has a state of its own."""
        state = {name: each for name, each in state_of(self.model).items() if not name.startswith("weight")}
        rates = {name: each for name, each in state.items() if each.name == "learning_rate"}
        self._take_chiefs({**_shared_weights(self.model), **(rates if communicator().is_asynchronous else state)})

    def on_test_begin(self, logs: Logs | None = None) -> None:
        Store(communicator()).offer(_shared_weights(self.model))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.model.stop_training = any(init().allgather(bool(self.model.stop_training)))

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._take_chiefs(
            numbered("weight", self.model.weights) if communicator().is_asynchronous else state_of(self.model)
        )
        self.model._initial_epoch = None
