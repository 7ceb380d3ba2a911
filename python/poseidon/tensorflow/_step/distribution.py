"""Takes the place of a distributed optimizer's `apply`: it averages the gradients, and then calls the original."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from poseidon._native import Error
from poseidon._start import communicator
from poseidon.tensorflow._base.context import now
from poseidon.tensorflow._base.graphs import after_earlier_exchanges, call_between_writes
from poseidon.tensorflow._base.models import inner_of, optimizers_of, owners_of
from poseidon.tensorflow._base.patching import replaced
from poseidon.tensorflow._base.variables import Variable, plain
from poseidon.tensorflow._base.xla import leave_xla
from poseidon.tensorflow._step import sessions
from poseidon.tensorflow._step.average import average_in_graph, average_now
from poseidon.tensorflow._step.replica import Replica
from poseidon.tensorflow._step.staleness import StoredVariables
from poseidon.tensorflow._weights import first_call, replicated


def _method_name(optimizer: Any) -> str:
    return "apply" if isinstance(optimizer, keras.Optimizer) else "apply_gradients"


class DistributedApply:
    """It is set on the instance, so the optimizer keeps its class, and is saved as if Poseidon were not there."""

    def __init__(self, optimizer: Any) -> None:
        self.has_applied = False
        self.has_nested_trace = False
        """Whether a `train_step` has applied it in a graph of its own, whose trace may serve outside of `fit`."""
        self.replicas: dict[tuple[int, ...], Replica] = {}
        self._stored: dict[tuple[int, ...], StoredVariables] = {}
        self._optimizer = optimizer
        self._apply = getattr(optimizer, _method_name(optimizer))
        self._numbers: dict[int, int] = {}
        setattr(optimizer, _method_name(optimizer), self)
        first_call.forget()
        first_call.unused_optimizers.add(self)

    @staticmethod
    def of(optimizer: Any) -> "DistributedApply | None":
        """If the optimizer has one. That of a LossScaleOptimizer's inner one moves out, so all skip the same steps."""
        found = getattr(optimizer, "__dict__", {}).get(_method_name(optimizer))
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            inner = DistributedApply.of(optimizer.inner_optimizer)
            if inner is not None:
                first_call.unused_optimizers.discard(inner)
                del optimizer.inner_optimizer.apply
                return found if isinstance(found, DistributedApply) else DistributedApply(optimizer)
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

    def _replica_for(self, variables: Sequence[Variable], in_session: bool) -> Replica:
        numbers = tuple(self._numbers.setdefault(id(plain(each)), len(self._numbers)) for each in variables)
        trained = list(zip(numbers, variables, strict=True))
        if in_session:  # Each call adds an exchange of its own to the graph.
            return Replica(self._optimizer, trained, sessions.statistics(), {}, in_session)
        if numbers not in self.replicas:
            layers, untrained, statistics = owners_of(variables)
            for layer in layers:
                replicated.add(layer)
            untrained |= first_call.check_start(layers)
            self.replicas[numbers] = Replica(self._optimizer, trained, statistics, untrained, in_session)
        return self.replicas[numbers]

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
        if communicator().is_asynchronous:
            return self._stored_for(variables).update(gradients, lambda: apply(gradients))
        if step := now.train_step:
            if step.graph is not tf.compat.v1.get_default_graph():
                self.has_nested_trace = True
            elif step.is_own:
                return apply(gradients)
        replica = self._replica_for(variables, in_session=not tf.compat.v1.executing_eagerly_outside_functions())
        if not tf.executing_eagerly():
            return self._step_in_graph(replica, gradients, apply)
        result = apply(average_now(replica, gradients, self._adds_repeated_rows()))
        replica.note_update()
        return result

    def _step_in_graph(self, replica: Replica, gradients: Sequence[Any], apply: Callable[[Sequence[Any]], Any]) -> Any:
        leave_xla()
        variables = list(map(plain, replica.trained))
        if replica.is_in_session:
            token = sessions.watch(replica)
            before = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS) if replica.statistics else []
        else:
            token = tf.constant(0, tf.int64)
            replica.start_from_chief()
            updated = (each for each, gradient in zip(variables, gradients, strict=True) if gradient is not None)
            before = after_earlier_exchanges(next(updated, variables[0]))
        scale = [plain(self._optimizer.dynamic_scale)] if hasattr(self._optimizer, "dynamic_scale") else []
        with tf.control_dependencies(before):
            means, ends = average_in_graph(replica, gradients, self._adds_repeated_rows(), token, scale)
        with tf.control_dependencies(ends):
            result = apply(means)
        if not replica.is_in_session:
            call_between_writes(replica.note_update, variables)
        return result


def distributions_of(model: Any) -> list[DistributedApply]:
    return list(filter(None, map(DistributedApply.of, optimizers_of(model))))
