"""Under staleness, the optimizer applies the worker's own gradients, and the change goes to the servers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array, export
from poseidon._start import communicator
from poseidon._stores import Stored, stores_of
from poseidon.tensorflow._base.graphs import after_earlier_exchanges
from poseidon.tensorflow._base.models import owners_of
from poseidon.tensorflow._base.variables import Variable, dtype_of, numbered, plain
from poseidon.tensorflow._base.xla import leave_xla
from poseidon.tensorflow._weights.broadcast import broadcast, try_broadcast


class StoredVariables(Stored):
    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__(stores_of(communicator()))
        self._variables = numbered("variable", map(plain, variables))
        self._untrained = owners_of(variables).untrained
        self._has_been_traced = False

    def parameters(self) -> dict[str, Variable]:
        return self._variables

    def on_host(self, parameter: Variable) -> Array:
        return export(np.array(parameter.numpy()))

    def assign(self, parameter: Variable, values: Array) -> None:
        parameter.assign(values.view(dtype_of(parameter)))

    def share_the_rest(self) -> None:
        weights = {name: each for name, each in self._untrained.items() if each.dtype != "uint32"}  # Not the seeds.
        broadcast("the untrained weights", weights)

    def update(self, gradients: Sequence[Any], apply: Callable[[], Any]) -> Any:
        variables = list(self._variables.values())
        if tf.executing_eagerly():
            self._prepare()
            result = apply()
            self.write(self._exchange(*(each.numpy() for each in variables)))
            return result

        leave_xla()
        if not self._has_been_traced:  # The first forward is still to come.
            self._has_been_traced = True
            try_broadcast(self._variables | self._untrained)
        # The first call may write to the variables, so it follows all that reads them for this step.
        finished = [each for each in tf.nest.flatten(gradients, expand_composites=True) if each is not None]
        written = [each.is_initialized() for each in variables]
        with tf.control_dependencies([*after_earlier_exchanges(variables[0]), *finished, *written]):
            prepared = tf.numpy_function(self._prepare, [], tf.bool, name="poseidon_prepare")
        with tf.control_dependencies([prepared]):
            result = apply()
            values = [each.read_value() for each in variables]
        fresh = tf.numpy_function(self._exchange, values, [each.dtype for each in values], name="poseidon_exchange")
        for variable, each in zip(variables, tf.nest.flatten(fresh), strict=True):
            variable.assign(tf.ensure_shape(each, variable.shape))
        return result

    def _prepare(self) -> bool:
        self.prepare(self._variables)
        return True

    def _exchange(self, *updated: Array) -> list[Array]:
        fresh = [np.empty(np.shape(each), each.dtype) for each in updated]
        self.exchange([export(np.asarray(each)) for each in updated], [export(each) for each in fresh])
        self._stores.count_step()
        return fresh
