"""Finds the layers and the optimizers of a model, and the models that a variable belongs to."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from poseidon.tensorflow._base.variables import Variable, numbered, plain


def all_instances(kind: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def layers_in(model: Any, kind: Any) -> list[Any]:
    """At any depth, and with the model itself."""
    return [each for each in model._flatten_layers() if isinstance(each, kind)]


def inner_of(optimizer: Any) -> Any:
    """The optimizer within a LossScaleOptimizer. Any other is its own."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of(optimizer: Any) -> list[Variable]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def optimizers_of(model: Any) -> list[Any]:
    """A `train_step` of the model's own may use any optimizer that the model or a part of it holds, as a GAN's does."""
    held = [getattr(model, "optimizer", None)]
    if type(model).train_step is not keras.Model.train_step:
        for value in (value for layer in model._flatten_layers() for value in vars(layer).values()):
            held += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    found = {id(each): each for each in held if isinstance(each, keras.Optimizer | tf.compat.v1.train.Optimizer)}
    inner = {id(getattr(each, "inner_optimizer", None)) for each in found.values()}
    return [each for key, each in found.items() if key not in inner]


class Owners(NamedTuple):
    """The layers and models that hold some trained variables, and what else those layers hold."""

    layers: list[Any]
    untrained: dict[str, Variable]
    statistics: list[Variable]  # Those of `untrained` that a BatchNormalization updates.


def owners_of(trained: Sequence[Variable]) -> Owners:
    """An optimizer is not told its model, so every layer of the process is asked which of the variables it has."""
    index_of = {id(plain(variable)): index for index, variable in enumerate(trained)}
    held = {
        layer: indices
        for layer in all_instances(keras.Layer)
        if getattr(layer, "built", False)
        and (indices := [index_of[id(plain(each))] for each in layer.weights if id(plain(each)) in index_of])
    }
    layers = sorted(held, key=lambda layer: (len(layer.weights), held[layer]))  # Alike on all workers.
    untrained: dict[int, tuple[str, Variable]] = {}
    statistics: dict[int, Variable] = {}
    for layer in layers:
        prefix = f"among {len(layer.weights)} with variable {held[layer][0]}, untrained weight"
        for name, weight in numbered(prefix, layer.non_trainable_weights).items():
            untrained.setdefault(id(weight), (name, weight))
        for norm in layers_in(layer, keras.layers.BatchNormalization):
            if norm.built and norm.trainable:
                trained_parts = id(norm.gamma), id(norm.beta)
                statistics |= {id(each): each for each in norm.weights if id(each) not in trained_parts}
    return Owners(layers, dict(untrained.values()), list(statistics.values()))
