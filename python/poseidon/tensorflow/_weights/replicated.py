"""Remembers which models are *replicated*: the workers train them together, whatever optimizer they have now.

Keras saves and copies an optimizer without its `DistributedOptimizer`, and a file does not tell who wrote it. So every
model that is loaded counts as replicated.
"""

import weakref
from typing import Any

import keras
from keras.src.models import cloning

from poseidon.tensorflow._base.patching import Function, around

_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def add(layer: Any) -> Any:
    """With all its parts. Returns the layer."""
    _layers.update(layer._flatten_layers())
    return layer


def includes(layer: Any) -> bool:
    """A new model round replicated layers counts too, since it would train them."""
    return layer in _layers or any(each in _layers and each.trainable_weights for each in layer._flatten_layers())


def install() -> None:
    @around(keras.Model, "from_config")
    @around(keras.Sequential, "from_config")
    def _(make: Function, *args: Any, **kwargs: Any) -> Any:
        return add(make(*args, **kwargs))

    @around(keras.Model, "build_from_config", "compile_from_config")  # For a class with a `from_config` of its own.
    def _(method: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        return method(add(model), *args, **kwargs)

    @around(cloning, "_clone_sequential_model", "_clone_functional_model")
    def _(clone: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        copy = clone(model, *args, **kwargs)
        return add(copy) if includes(model) else copy
