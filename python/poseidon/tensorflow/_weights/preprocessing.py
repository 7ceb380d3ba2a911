"""Compares and refreshes what `adapt` computes, which lies outside the weights, in constants and tables."""

import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from poseidon.tensorflow._base.models import layers_in
from poseidon.tensorflow._base.patching import Function, around

_LOOKUP = keras.layers.StringLookup.__base__  # Also of IntegerLookup, and within TextVectorization.
_KINDS = (keras.layers.Normalization, keras.layers.Discretization, _LOOKUP)

State = int | list[list[float]]
"""A checksum, or a Normalization's means and variances."""

_adapted: list[weakref.ref[Any]] = []  # Since the last comparison. They may be in a dataset and in no model.


def _state_of(layer: Any) -> State:
    if isinstance(layer, keras.layers.Normalization):
        moments = [layer.mean, layer.variance]
        are_known = not any(each is None or tf.is_symbolic_tensor(each) for each in moments)
        return [np.asarray(each, float).ravel().tolist() for each in moments] if are_known else 0
    if isinstance(layer, keras.layers.Discretization):
        state = [layer.bin_boundaries]
    else:
        state = [layer.get_vocabulary(), getattr(layer, "idf_weights_const", None)]
    values = [None if tf.is_symbolic_tensor(each) else np.asarray(each).tolist() for each in state]
    return zlib.crc32(repr(values).encode())


def are_alike(first: State, second: State) -> bool:
    """The same data in another order gives moments that differ by rounding."""
    if isinstance(first, int) or np.shape(first) != np.shape(second):
        return first == second
    (mean, variance), (other_mean, other_variance) = np.array([first, second])
    return bool(
        np.isclose(mean, other_mean, 1e-5, 1e-4 * np.sqrt(np.abs(variance)), equal_nan=True).all()
        and np.isclose(variance, other_variance, 1e-3, 1e-6 * mean**2, equal_nan=True).all()
    )


def refresh(model: Any) -> None:
    """Remakes the constants, and the graphs that copied them, after weights have been written. Keras would not."""
    for layer in layers_in(model, keras.layers.Normalization):
        if layer.built:
            before = _state_of(layer)
            layer.finalize_state()
            if not np.array_equal(_state_of(layer), before, equal_nan=True) and isinstance(model, keras.Model):
                model.test_function = model.predict_function = None
                if model.train_function is not None:
                    model.make_train_function(force=True)


def states(models: Iterable[Any]) -> list[tuple[str, State]]:
    """The kind and the state of each such layer in these models, and of each that has been adapted lately."""
    inside = [each for model in models for each in layers_in(model, _KINDS)]
    layers = [*inside, *filter(None, (reference() for reference in _adapted))]
    _adapted.clear()
    with tf.init_scope():
        return [(f"a {type(each).__name__} layer", _state_of(each)) for each in dict.fromkeys(layers)]


def install() -> None:
    @around(keras.layers.Normalization, "adapt")
    @around(keras.layers.Discretization, "finalize_state")
    @around(_LOOKUP, "finalize_state")
    def _(method: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        _adapted.append(weakref.ref(layer))
        return method(layer, *args, **kwargs)
