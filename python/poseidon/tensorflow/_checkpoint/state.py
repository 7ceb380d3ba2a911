"""The state of one `fit`, under the names that it has in a checkpoint."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from poseidon._arrays import Array, as_bytes, export
from poseidon._start import communicator, init
from poseidon._values import ADDABLE
from poseidon.tensorflow._base.context import exchanges_updates
from poseidon.tensorflow._base.models import inner_of, optimizers_of, variables_of
from poseidon.tensorflow._base.variables import Named, Variable, dtype_of, numbered, plain
from poseidon.tensorflow._callbacks.logs import Logs, SameLogs, numbers
from poseidon.tensorflow._checkpoint import shuffling
from poseidon.tensorflow._checkpoint.cursor import Cursor
from poseidon.tensorflow._checkpoint.elastic import ElasticDataset

EPOCH_START = "start of the epoch/"
SNAPSHOT = "iterator"

_CALLBACKS = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "wait"),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}

Arrays = dict[str, Array]


def _storable(arrays: Arrays) -> Arrays:
    return {name: export(each) if each.dtype.name in ADDABLE else as_bytes(each) for name, each in arrays.items()}


def values_of(variables: Named) -> Arrays:
    return _storable({name: np.asarray(plain(each).numpy()) for name, each in variables.items()})


def _shaped_as(variable: Variable, values: Any) -> Array:
    return np.frombuffer(values, dtype_of(variable)).reshape(variable.shape)


def assign(variables: Named, values: Mapping[str, Any]) -> None:
    """Only where there is a value of the variable's size: a script may have changed its metrics."""
    for name in variables.keys() & values.keys():
        if memoryview(values[name]).nbytes == np.prod(variables[name].shape) * dtype_of(variables[name]).itemsize:
            variables[name].assign(_shaped_as(variables[name], values[name]))


def model_variables(model: Any) -> dict[str, Variable]:
    """The checkpoint's `model`, which a resumed `fit` must match."""
    return numbered("weight", model.weights) | numbered("optimizer", getattr(model.optimizer, "variables", ()))


class FitState:
    cursor: Cursor
    """Set when Keras has made its iterator."""

    def __init__(self, model: Any, data: Any, callbacks: Sequence[Any], number: int) -> None:
        """`number` counts the calls of `fit` that one Checkpoint serves."""
        self.model, self.number = model, number
        self.same_logs = next((each for each in callbacks if isinstance(each, SameLogs)), None)
        self.logs: Logs = {}  # Of the last batch.
        self.epoch_start: Arrays = {}  # The shared variables then, for a resume that cannot go on within the epoch.
        self._callbacks = callbacks
        self.elastic = data if isinstance(data, ElasticDataset) else None
        self._shuffling = shuffling.state_of(None if self.elastic else data)
        self._step_offset = 0

    def _steps_taken(self) -> int:
        if communicator().is_asynchronous:
            return init().global_step
        inner = map(inner_of, optimizers_of(self.model))
        return max((int(each._iterations) for each in inner if isinstance(each, keras.Optimizer)), default=0)

    @property
    def step(self) -> int:
        """The checkpoint's count. It goes on through all calls of `fit`, though a new optimizer's starts again."""
        return self._step_offset + self._steps_taken()

    @step.setter
    def step(self, step: int) -> None:
        self._step_offset = step - self._steps_taken()

    def _other_optimizers(self) -> dict[str, Variable]:
        variables: dict[str, Variable] = {}
        for index, other in enumerate((k for k in optimizers_of(self.model) if k is not self.model.optimizer), 1):
            variables |= numbered(f"optimizer {index}, variable", variables_of(other))
        return variables

    def shared_variables(self) -> dict[str, Variable]:
        """The weights and the optimizers' variables, which are the same on every worker unless updates travel."""
        return model_variables(self.model) | self._other_optimizers()

    def seeds(self) -> dict[str, Variable]:
        weights = set(map(id, self.model.weights))
        return numbered("seed", (each for each in self.model.variables if id(each) not in weights))

    def own_variables(self) -> dict[str, Variable]:
        return self.seeds() | numbered("metric", self.model.metrics_variables)

    def changed_in_epoch(self, values: Arrays) -> Arrays:
        """Those values of the epoch's start that differ from `values`."""
        start = self.epoch_start
        return {
            name: start[name] for name in start if not np.array_equal(as_bytes(start[name]), as_bytes(values[name]))
        }

    def _known_callbacks(self) -> Iterator[tuple[str, Any, Sequence[str]]]:
        for kind, attributes in _CALLBACKS.items():
            for name, callback in numbered(kind.__name__, (k for k in self._callbacks if isinstance(k, kind))).items():
                yield name, callback, attributes

    def restore_callbacks(self, attributes: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, callback, _ in self._known_callbacks():
            vars(callback).update(attributes.get(name, {}))
            if f"{name}, weight 0" in values:
                weights = numbered(f"{name}, weight", self.model.weights)
                callback.best_weights = [_shaped_as(each, values[key]) for key, each in weights.items()]

    def capture(self, epoch: int, is_within: bool, together: bool) -> tuple[Arrays, Arrays, dict[str, str]]:
        """A checkpoint's model, state and notes: within this epoch, or at its start."""
        model, others = values_of(model_variables(self.model)), values_of(self._other_optimizers())
        state = others | values_of(self.own_variables() if is_within else self.seeds())
        if exchanges_updates():
            trained = numbered("weight", (each.trainable for each in self.model.weights))
            state |= {name: each for name, each in model.items() if not trained.get(name)}
        notes: dict[str, Any] = {"fit": self.number, "workers": communicator().size, "mark": self.cursor.position}
        notes |= {"shuffling": self._shuffling, "callbacks": {}}
        for name, callback, attributes in self._known_callbacks():
            notes["callbacks"][name] = {key: np.asarray(getattr(callback, key)).tolist() for key in attributes}
            state |= _storable(numbered(f"{name}, weight", getattr(callback, "best_weights", None) or ()))
        if self.elastic:
            notes["elastic"] = self.elastic.place(self.cursor.position["calls"] if is_within else None, together)
        if together and (snapshot := self.cursor.snapshot()) is not None:
            state[SNAPSHOT] = snapshot
        if is_within:
            notes |= {"start": list(self.epoch_start), "logs": numbers(self.logs)}
            if not communicator().is_asynchronous:
                notes["tally"] = vars(self.same_logs.progress) if self.same_logs else None
            state |= {EPOCH_START + name: each for name, each in self.changed_in_epoch(model | others).items()}
        else:
            self.epoch_start = model | others
        return model, state, {"epoch": str(epoch), "keras": json.dumps(notes)}
