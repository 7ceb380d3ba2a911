"""Puts calls of Python into a graph, and keeps those calls in their order."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from poseidon.tensorflow._base.xla import leave_xla

Tensor = Any

_last_updated: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def in_python(function: Callable[..., Any], inputs: Sequence[Tensor], types: Any) -> Any:
    """Calls a function of NumPy arrays, at once or when the graph runs. A graph keeps the order of these calls."""
    if tf.executing_eagerly():  # TensorFlow would turn an error into one of its own.
        results = function(*(each.numpy() for each in inputs))
    else:
        leave_xla()
        results = tf.numpy_function(function, list(map(tf.stop_gradient, inputs)), types, name="poseidon_share")
    pairs = zip(tf.nest.flatten(results), tf.nest.flatten(types), strict=True)
    return tf.nest.pack_sequence_as(types, [tf.convert_to_tensor(each, dtype) for each, dtype in pairs])


def needed_by(operations: Iterable[Any]) -> set[Any]:
    """These operations, and all that must run before them."""
    found, pending = set(), list(operations)
    while pending:
        operation = pending.pop()
        if operation not in found:
            found.add(operation)
            pending += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found


def after_earlier_exchanges(updated: Any) -> list[Any]:
    """Returns what must run before the exchange that is being traced, which will update the variable `updated`.

    TensorFlow orders a nested function, a `tf.cond` or a loop only by the variables that it uses. So each exchange of a
    `tf.function` first reads a variable that the exchange before it has updated.
    """
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    earlier = _last_updated.get(graph)
    _last_updated[graph] = updated
    return [] if earlier is None else [earlier.read_value()]


def call_between_writes(function: Callable[[], bool], variables: Sequence[Any]) -> None:
    """The function finds what the graph has written to the variables so far, and nothing that it writes later."""
    with tf.control_dependencies([each.is_initialized() for each in variables]):
        called = tf.numpy_function(function, [], tf.bool, name="poseidon_read")
    with tf.control_dependencies([called]):
        for each in variables:
            each.is_initialized()
