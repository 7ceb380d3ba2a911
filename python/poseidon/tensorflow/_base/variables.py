"""Finds the variables that belong with the trained ones, and makes the workers' variables equal."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from poseidon import _native
from poseidon._arrays import Array, as_bytes
from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints, differing
from poseidon.tensorflow._base import writes
from poseidon.tensorflow._base.meeting import Stage, meet

Variable = Any
Named = Mapping[str, Variable]


def plain(variable: Variable) -> Variable:
    """TensorFlow's own variable within one of Keras."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name).removesuffix(":0")


def form_of(variable: Variable) -> str:
    return f"{plain(variable).dtype.base_dtype.name} {list(variable.shape)}"


def numbered(prefix: str, variables: Iterable[Variable]) -> dict[str, Variable]:
    """Keras counts up names as layers are made, so a worker that has made more models has other names."""
    return {f"{prefix} {index}": variable for index, variable in enumerate(variables)}


def _layers_with(trained: Sequence[Variable]) -> dict[Any, list[int]]:
    """An optimizer is not told its model, so every layer is asked which of the variables it has."""
    places = {id(plain(variable)): index for index, variable in enumerate(trained)}
    layers = (each for each in gc.get_objects() if issubclass(type(each), keras.Layer))
    found = {
        layer: [places[id(plain(weight))] for weight in layer.weights if id(plain(weight)) in places]
        for layer in layers
        if getattr(layer, "built", False)
    }
    return {layer: indices for layer, indices in found.items() if indices}


def companions_of(trained: Sequence[Variable]) -> tuple[dict[str, Variable], list[Variable], list[Any]]:
    """Of the models that have these variables: the untrained weights, their BatchNorm's statistics, and the models."""
    untrained: dict[int, tuple[str, Variable]] = {}
    statistics: dict[int, Variable] = {}
    layers = dict(sorted(_layers_with(trained).items(), key=lambda each: (len(each[0].weights), each[1])))
    for layer, indices in layers.items():
        prefix = f"among {len(layer.weights)} with variable {indices[0]}, untrained weight"
        for name, weight in numbered(prefix, layer.non_trainable_weights).items():
            untrained.setdefault(id(weight), (name, weight))
        for part in layer._flatten_layers():
            if isinstance(part, keras.layers.BatchNormalization) and part.built and part.trainable:
                statistics |= {
                    id(each): each for each in part.weights if each is not part.gamma and each is not part.beta
                }
    return dict(untrained.values()), list(statistics.values()), list(layers)


class Store:
    """Reads and writes variables: at once, or in a Session's graph by `run`."""

    def __init__(self, comm: Communicator, run: Any = None) -> None:
        self._comm = comm
        self._run = run

    def _read(self, variable: Variable) -> Array | None:
        try:
            with tf.init_scope():
                values = np.asarray(self._run(variable) if self._run else plain(variable).numpy(), order="C")
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None
        # One that has no value yet raises in a Session, and is empty in a first trace.
        return values if values.dtype.kind not in "OSU" and values.shape == tuple(variable.shape) else None

    def _write(self, variable: Variable, values: Array) -> None:
        if self._run:
            self._run(variable.initializer, {variable.initializer.inputs[1]: values})  # The graph may be final.
            return
        with tf.init_scope(), writes.not_the_scripts():
            plain(variable).assign(values)

    def fingerprints_of(self, variables: Named) -> Fingerprints:
        found = ((name, self._read(variable)) for name, variable in variables.items())
        return {
            name: (form_of(variables[name]), _native.checksum(as_bytes(values)))
            for name, values in found
            if values is not None
        }

    def _copy_from(self, root: int, variables: Named, everyones: Sequence[Fingerprints]) -> None:
        for name in differing(everyones):
            values = np.array(self._read(variables[name]))
            self._comm.native.broadcast(as_bytes(values), root)
            if self._comm.rank != root:
                self._write(variables[name], values)

    def make_equal(self, root: int, variables: Named, call: str) -> list[Fingerprints]:
        """A collective. Returns each worker's fingerprints from before."""
        everyones = self._comm.allgather(call, self.fingerprints_of(variables))
        self._copy_from(root, variables, everyones)
        return everyones

    def offer(self, variables: Named) -> bool:
        """All take the chief's values, if every worker has come here. Returns whether that left nothing out."""
        self._comm.settled()
        words = meet(self._comm, Stage.weights, (len(variables), self.fingerprints_of(variables))).values()
        if len(words) < self._comm.size:
            return False
        self._copy_from(0, variables, [fingerprints for _, fingerprints in words])
        return all(len(fingerprints) == count for count, fingerprints in words)
