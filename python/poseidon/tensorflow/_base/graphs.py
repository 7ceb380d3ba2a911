"""Keeps the exchanges of one `tf.function` in their order.

TensorFlow orders a nested function, a `tf.cond` or a loop only by the variables that it uses. So each exchange first
reads a variable that the one before it has updated.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_last_updated: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def after_earlier_exchanges(updated: Any) -> list[Any]:
    """Returns what must run before the exchange that is being traced, which will update the variable `updated`."""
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
