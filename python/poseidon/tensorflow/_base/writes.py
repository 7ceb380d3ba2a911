"""Tells which variables a script writes to by itself, since the check of the replicas must leave those alone.

The values cannot tell: noise that is taken away after an update, and added again before the next, looks like drift.
"""

import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from poseidon.tensorflow._base.context import now
from poseidon.tensorflow._base.patching import Function, around

_WRITES = ("assign", "assign_add", "assign_sub")

# By their ids.
_lately: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_graphs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def was_written(variable: Any) -> bool:
    """Since this was last asked. A graph that writes to the variable may have run at any time, so it always counts."""
    return _lately.pop(id(variable), None) is not None or id(variable) in _in_graphs


def install() -> None:
    @around(BaseResourceVariable, *_WRITES)
    @around(ResourceVariable, *_WRITES)
    def _(assign: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not now.is_updating:
            (_lately if tf.executing_eagerly() else _in_graphs)[id(variable)] = variable
        return assign(variable, *args, **kwargs)
