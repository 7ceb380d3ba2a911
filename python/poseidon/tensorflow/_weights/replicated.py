"""Remembers which models the workers train together, whatever optimizer those have now.

Keras saves and copies an optimizer without its `DistributedOptimizer`, and a file does not tell who wrote it. So every
model that is loaded counts.
"""

import weakref
from typing import Any

import keras
from keras.src.models import cloning

from poseidon.tensorflow._base.patching import Function, around

_marked: weakref.WeakSet[Any] = weakref.WeakSet()


def mark(layer: Any) -> None:
    _marked.update(layer._flatten_layers())


def is_marked(layer: Any) -> bool:
    """A new model round layers that are marked would train those too."""
    return layer in _marked or any(each in _marked and each.trainable_weights for each in layer._flatten_layers())


def install() -> None:
    def make_marked(make: Function, *args: Any, **kwargs: Any) -> Any:
        model = make(*args, **kwargs)
        mark(model)
        return model

    def mark_first(method: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        mark(model)
        return method(model, *args, **kwargs)

    def clone_with_mark(clone: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        return make_marked(clone, model, *args, **kwargs) if is_marked(model) else clone(model, *args, **kwargs)

    for owner in (keras.Model, keras.Sequential):
        around(owner, "from_config")(make_marked)
    for name in ("build_from_config", "compile_from_config"):  # For a class with a `from_config` of its own.
        around(keras.Model, name)(mark_first)
    for name in ("_clone_sequential_model", "_clone_functional_model"):
        around(cloning, name)(clone_with_mark)
