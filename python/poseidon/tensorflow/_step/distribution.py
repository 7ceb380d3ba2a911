"""What stands in the place of a distributed optimizer's `apply`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon.tensorflow._base.context import now, samples
from poseidon.tensorflow._base.graphs import after_earlier_exchanges, call_between_writes
from poseidon.tensorflow._base.models import inner_of, optimizers_of, owners_of, variables_of
from poseidon.tensorflow._base.patching import replaced
from poseidon.tensorflow._base.variables import Variable, numbered, plain
from poseidon.tensorflow._base.xla import leave_xla
from poseidon.tensorflow._step import sessions
from poseidon.tensorflow._step.average import average_in_graph, average_now
from poseidon.tensorflow._step.exchange import Exchange
from poseidon.tensorflow._step.staleness import StoredVariables
from poseidon.tensorflow._weights import first_call, replicated
from poseidon.tensorflow._weights.broadcast import try_broadcast


def _method_name(optimizer: Any) -> str:
    return "apply" if isinstance(optimizer, keras.Optimizer) else "apply_gradients"


def _coalesced(gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    indices, places = tf.unique(gradient.indices)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices)), indices)


class DistributedApply:
    """It is set on the instance, so the optimizer keeps its class, and is saved as if Poseidon were not there."""

    def __init__(self, optimizer: Any, comm: Communicator) -> None:
        self.comm = comm
        self.has_applied = False
        self.exchanges: dict[tuple[int, ...], Exchange] = {}
        self._stored: dict[tuple[int, ...], StoredVariables] = {}
        self._optimizer = optimizer
        self._apply = getattr(optimizer, _method_name(optimizer))
        self._numbers: dict[int, int] = {}
        setattr(optimizer, _method_name(optimizer), self)
        first_call.forget()
        first_call.unused_optimizers.add(self)

    @staticmethod
    def of(optimizer: Any) -> "DistributedApply | None":
        """One within a LossScaleOptimizer moves out to that, since all workers must skip the same steps."""
        found = getattr(optimizer, "__dict__", {}).get(_method_name(optimizer))
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            inner = DistributedApply.of(optimizer.inner_optimizer)
            if inner is not None:
                first_call.unused_optimizers.discard(inner)
                del optimizer.inner_optimizer.apply
                return found if isinstance(found, DistributedApply) else DistributedApply(optimizer, inner.comm)
        return found if isinstance(found, DistributedApply) else None

    @tf.autograph.experimental.do_not_convert  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first_call.unused_optimizers.discard(self)
        self.has_applied = True
        is_keras = isinstance(self._optimizer, keras.Optimizer)
        with replaced(now, "is_updating", True):
            return (self._apply_as_keras if is_keras else self._apply_pairs)(*args, **kwargs)

    def _apply_as_keras(self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None) -> Any:
        optimizer = self._optimizer
        variables = list(optimizer._trainable_variables if trainable_variables is None else trainable_variables)
        if len(grads) != len(variables) or not variables:
            return self._apply(grads, variables or None)  # Keras says what is wrong.
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        return self._step(grads, variables, lambda means: self._apply(means, variables))

    def _apply_pairs(self, grads_and_vars: Iterable[tuple[Any, Variable]], *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]

        def apply(means: Sequence[Any]) -> Any:
            return self._apply(list(zip(means, variables, strict=True)), *args, **kwargs)

        return self._step([gradient for gradient, _ in pairs], variables, apply) if pairs else apply([])

    def _adds_repeated_rows(self) -> bool:
        """Whether the optimizer does the same with a sparse gradient's repeated rows as with their sum."""
        inner = inner_of(self._optimizer)
        if isinstance(inner, tf.compat.v1.train.Optimizer):
            return True
        return type(inner) is keras.optimizers.SGD and not (inner.clipnorm or inner.global_clipnorm or inner.clipvalue)

    def _exchange_for(self, variables: Sequence[Variable], in_session: bool) -> Exchange:
        numbers = tuple(self._numbers.setdefault(id(plain(each)), len(self._numbers)) for each in variables)
        if in_session or numbers not in self.exchanges:
            untrained, statistics = ({}, sessions.statistics()) if in_session else self._companions(variables)
            self.exchanges[numbers] = Exchange(
                self.comm,
                list(zip(numbers, variables, strict=True)),
                statistics,
                lambda: untrained | numbered("state", variables_of(self._optimizer)),
                self._rate,
            )
        return self.exchanges[numbers]

    def _companions(self, variables: Sequence[Variable]) -> tuple[dict[str, Variable], list[Variable]]:
        layers, untrained, statistics = owners_of(variables)
        for layer in layers:
            replicated.add(layer)
        return untrained | dict(first_call.check_start(layers)), statistics

    def _rate(self) -> Variable | None:
        """In `fit`, where a callback may set it for each batch on the chief alone."""
        rate = getattr(inner_of(self._optimizer), "_learning_rate", None)
        return plain(rate) if now.batch and isinstance(rate, keras.Variable) else None

    def _stored_for(self, variables: Sequence[Variable]) -> StoredVariables:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise Error("a tf.compat.v1 Session trains synchronously, so 'staleness' must be 0")
        key = tuple(id(plain(each)) for each in variables)
        if key not in self._stored:
            self._stored[key] = StoredVariables(variables)
        return self._stored[key]

    def _step(
        self, gradients: Sequence[Any], variables: Sequence[Variable], apply: Callable[[Sequence[Any]], Any]
    ) -> Any:
        if tf.distribute.has_strategy():
            raise Error(
                "DistributedOptimizer takes the place of a tf.distribute strategy; start a worker for each device"
            )
        gradients = [
            each
            if each is None or isinstance(each, tf.IndexedSlices)
            else tf.convert_to_tensor(each, plain(variable).dtype.base_dtype)
            for each, variable in zip(gradients, variables, strict=True)
        ]
        if self.comm.is_asynchronous:
            return self._stored_for(variables).update(gradients, lambda: apply(gradients))
        if self._adds_repeated_rows():
            gradients = [_coalesced(each) for each in gradients]
        in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        exchange = self._exchange_for(variables, in_session)
        if tf.executing_eagerly():
            result = apply(average_now(exchange, gradients, samples()))
            exchange.note_update()
            return result

        leave_xla()
        if in_session:
            exchange.is_in_session = True
            before = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS) if exchange.statistics else []
        else:
            if not exchange.has_equal_start:  # This is a trace, so the first forward is still to come.
                exchange.has_equal_start = try_broadcast(exchange.starting_state())
            updated = (each for each, gradient in zip(variables, gradients, strict=True) if gradient is not None)
            before = after_earlier_exchanges(plain(next(updated, variables[0])))
        scale = [plain(self._optimizer.dynamic_scale)] if hasattr(self._optimizer, "dynamic_scale") else []
        token = sessions.watch(exchange) if in_session else tf.constant(0, tf.int64)
        with tf.control_dependencies(before):
            means, ends = average_in_graph(exchange, gradients, token, samples, scale)
        with tf.control_dependencies(ends):
            result = apply(means)
        if not in_session:
            call_between_writes(exchange.note_update, list(map(plain, variables)))
        return result


def distributions_of(model: Any) -> list[DistributedApply]:
    return list(filter(None, map(DistributedApply.of, optimizers_of(model))))
