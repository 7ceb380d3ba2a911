"""What a `fit` has come to, beside its weights and its place in the data."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from poseidon._arrays import Array, as_bytes, export
from poseidon._values import ADDABLE
from poseidon.tensorflow._base.variables import Named, numbered, plain
from poseidon.tensorflow._step.distribution import optimizers_of, variables_of

_CALLBACKS = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "wait"),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


def storable(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: export(each) if each.dtype.name in ADDABLE else as_bytes(each) for name, each in arrays.items()}


def values_of(variables: Named) -> dict[str, Array]:
    return storable({name: np.asarray(plain(each).numpy()) for name, each in variables.items()})


def _shaped_as(variable: Any, values: Any) -> Array:
    return np.frombuffer(values, plain(variable).dtype.as_numpy_dtype).reshape(variable.shape)


def assign(variables: Named, values: Mapping[str, Any]) -> None:
    """Where there is a value of the variable's size: a script may have changed its metrics."""
    for name in variables.keys() & values.keys():
        if memoryview(values[name]).nbytes == np.prod(variables[name].shape) * plain(variables[name]).dtype.size:
            variables[name].assign(_shaped_as(variables[name], values[name]))


def model_variables(model: Any) -> dict[str, Any]:
    return numbered("weight", model.weights) | numbered("optimizer", getattr(model.optimizer, "variables", ()))


def other_optimizers(model: Any) -> dict[str, Any]:
    others = [each for each in optimizers_of(model) if each is not model.optimizer]
    named = (numbered(f"optimizer {index}, variable", variables_of(each)) for index, each in enumerate(others, 1))
    return dict(collections.ChainMap(*named))


def seeds(model: Any) -> dict[str, Any]:
    weights = set(map(id, model.weights))
    return numbered("seed", (each for each in model.variables if id(each) not in weights))


def metrics(model: Any) -> dict[str, Any]:
    return numbered("metric", model.metrics_variables)


def _known(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any, Sequence[str]]]:
    for kind, attributes in _CALLBACKS.items():
        for name, callback in numbered(kind.__name__, (each for each in callbacks if isinstance(each, kind))).items():
            yield name, callback, attributes


def state_of_callbacks(callbacks: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Array]]:
    numbers: dict[str, Any] = {}
    arrays: dict[str, Array] = {}
    for name, callback, attributes in _known(callbacks):
        numbers[name] = {key: np.asarray(getattr(callback, key)).tolist() for key in attributes}
        arrays |= numbered(f"{name}, weight", getattr(callback, "best_weights", None) or ())
    return numbers, storable(arrays)


def restore_callbacks(
    model: Any, callbacks: Sequence[Any], numbers: Mapping[str, Any], state: Mapping[str, Any]
) -> None:
    for name, callback, _ in _known(callbacks):
        vars(callback).update(numbers.get(name, {}))
        if f"{name}, weight 0" in state:
            weights = numbered(f"{name}, weight", model.weights)
            callback.best_weights = [_shaped_as(each, state[key]) for key, each in weights.items()]
