"""What `adapt` computes lies outside a model's weights, in constants and tables that graphs have copied."""

import json
import weakref
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from poseidon import _native
from poseidon._arrays import as_bytes
from poseidon.tensorflow._hooks import Function, around

_LOOKUP = keras.layers.StringLookup.__base__  # Also of IntegerLookup, and within TextVectorization.
_KINDS = (keras.layers.Normalization, keras.layers.Discretization, _LOOKUP)

_adapted: list[weakref.ref[Any]] = []  # Since the last comparison. They may be in a dataset and in no model.


def _checksum(layer: Any) -> int:
    if isinstance(layer, keras.layers.Normalization):
        state = [layer.mean, layer.variance]
    elif isinstance(layer, keras.layers.Discretization):
        state = [layer.bin_boundaries]
    else:
        state = [layer.get_vocabulary(), getattr(layer, "idf_weights_const", None)]
    values = [None if tf.is_symbolic_tensor(each) else np.asarray(each).tolist() for each in state]
    return _native.checksum(as_bytes(np.frombuffer(json.dumps(values, default=repr).encode(), np.uint8)))


def refresh(model: Any) -> None:
    """After weights have been written. Keras does so only when it loads them from a file."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            before = _checksum(layer)
            layer.finalize_state()
            if _checksum(layer) != before and isinstance(model, keras.Model):
                model.test_function = model.predict_function = None
                if model.train_function is not None:
                    model.make_train_function(force=True)


def states(models: Iterable[Any]) -> list[tuple[str, int]]:
    """The kind and a checksum of each such layer in these models, and of each that has been adapted lately."""
    inside = [each for model in models for each in model._flatten_layers() if isinstance(each, _KINDS)]
    layers = [*inside, *filter(None, (reference() for reference in _adapted))]
    _adapted.clear()
    with tf.init_scope():
        return [(f"a {type(each).__name__} layer", _checksum(each)) for each in dict.fromkeys(layers)]


def install() -> None:
    def note(method: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        _adapted.append(weakref.ref(layer))
        return method(layer, *args, **kwargs)

    around(keras.layers.Normalization, "adapt")(note)
    for kind in _KINDS[1:]:
        around(kind, "finalize_state")(note)
