"""Gives every worker's callbacks the same logs: those that one process would have on the combined batches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras.src.utils.python_utils import pythonify_logs

from poseidon._start import communicator
from poseidon._stores import stores_of
from poseidon.tensorflow._base.context import exchanges_updates, now
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.packing import Packed, packed, unpacked
from poseidon.tensorflow._batch import metrics
from poseidon.tensorflow._callbacks.weights import catch_up, shared_weights
from poseidon.tensorflow._weights.broadcast import broadcast

Logs = dict[str, Any]


@dataclass
class Progress:
    """What a worker has done of an epoch's training, or of its validation. A checkpoint stores these fields."""

    steps: int = 0
    samples: int = 0  # In the last step.
    logs: Logs = field(default_factory=dict)  # Of the last step.


def numbers(logs: Any) -> Logs:
    """The logs that are numbers, flat as callbacks get them, and in a form that JSON takes."""
    arrays = {key: np.asarray(value) for key, value in pythonify_logs(logs if isinstance(logs, dict) else {}).items()}
    return {key: array.astype(float).tolist() for key, array in arrays.items() if array.dtype.kind not in "OSUc"}


def _means(everyones: Iterable[Progress]) -> Logs:
    """Weighted by the workers' samples."""
    found: dict[str, list[tuple[Any, int]]] = {}
    for progress in everyones:
        for key, value in progress.logs.items():
            found.setdefault(key, []).append((value, progress.samples or 1))
    return {
        key: np.average([value for value, _ in pairs], 0, [samples for _, samples in pairs]).tolist()
        for key, pairs in found.items()
        if len({np.shape(value) for value, _ in pairs}) == 1
    }


def _with_arrays(logs: Logs) -> Logs:
    return {key: np.array(value) if isinstance(value, list) else value for key, value in logs.items()}


def _merged(logs: Logs, means: Logs) -> Logs:
    return {key: _merged(each, means) if isinstance(each, dict) else means.get(key, each) for key, each in logs.items()}


class SameLogs(keras.callbacks.Callback):  # type: ignore[misc]
    """The first callback of a `fit`. The other callbacks get the logs as this one leaves them."""

    def __init__(self) -> None:
        super().__init__()
        self.on_epoch_begin(0)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self.progress = Progress()
        self._epoch_logs: Logs | None = None
        self._has_validated = False

    def count(self, steps: int, samples: int, logs: Any) -> None:
        self.progress = Progress(self.progress.steps + steps, samples, numbers(logs))

    def of_batch(self, logs: Any) -> Any:
        """A training batch's logs, with the workers' means in the place of this worker's values."""
        if communicator().is_asynchronous:
            return logs
        means = _means(Progress(**each) for each in meet(Stage.logs, vars(self.progress)).values())
        return _merged(logs, _with_arrays(means)) if isinstance(logs, dict) else logs

    def _metric_results(self, sums: list[Any], parts: list[list[Packed]]) -> Logs:
        """As they are when the variables `sums` hold the totals of the workers' parts."""
        totals = [sum(map(unpacked, everyones)) for everyones in zip(*parts, strict=True)]
        with keras.StatelessScope(state_mapping=list(zip(sums, totals, strict=True))):
            return numbers(self.model.get_metrics_result())

    def _agree(self, were_combined: bool) -> Logs:
        """Only a worker with the most steps has seen all of the gathered metrics, so it computes the logs for all."""
        sums = metrics.sums_of(self.model, were_combined)
        messages = meet(Stage.end_of_epoch, (vars(self.progress), [packed(each.numpy()) for each in sums]))
        everyones = [Progress(**progress) for progress, _ in messages.values()]
        leader = max(messages, key=lambda worker: everyones[worker].steps)
        most, logs = everyones[leader].steps, {}
        if most and leader == communicator().rank:
            logs = _means(each for each in everyones if each.steps == most or not were_combined)
            own = numbers(self.model.get_metrics_result())
            results = self._metric_results(sums, [part for k, (_, part) in messages.items() if everyones[k].steps])
            for key in logs.keys() & own.keys():  # A step of the user's may log something else under a metric's name.
                if logs.keys() == own.keys() or np.allclose(own[key], self.progress.logs[key], equal_nan=True):
                    logs[key] = results[key]
        return _with_arrays(communicator().allgather("the logs of an epoch", logs)[leader])

    def _end_training(self) -> Logs:
        """Once in an epoch, before its validation. Returns the epoch's logs."""
        if self._epoch_logs is None:
            stores_of(communicator()).finish()
            self._epoch_logs = self._agree(were_combined=not communicator().is_asynchronous)
            self.progress = Progress()
            now.updates.end_epoch()
            catch_up(self.model)
            broadcast("the untrained weights", shared_weights(self.model, self.model.non_trainable_weights))
        return self._epoch_logs

    def _end_validation(self) -> Logs:
        """A worker without validation data gets the others' logs."""
        self._has_validated = True
        epoch_logs = self._end_training()
        agreed = self._agree(were_combined=True)
        epoch_logs.update({f"val_{key}": value for key, value in agreed.items()})
        return agreed

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._end_training()

    def on_test_end(self, logs: Logs) -> None:
        logs.update(self._end_validation())

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self._has_validated:
            self._end_validation()
        logs.update(self._end_training())

    def on_train_end(self, logs: Logs | None = None) -> None:
        if exchanges_updates():  # A callback may have written to them on the chief alone, and then stopped the fit.
            broadcast("the chief's weights", shared_weights(self.model, self.model.trainable_weights))
        now.updates.settle()
        (logs or {}).update(self._epoch_logs or {})
