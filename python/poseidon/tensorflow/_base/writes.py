"""Tells which variables a script writes to by itself, since the check of the replicas must leave those alone.

Their values cannot tell. Noise that is taken away after an update, and added again before the next, looks like drift.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from poseidon.tensorflow._base.patching import Function, around

# By their ids.
_lately: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_graphs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_depth = 0


@contextlib.contextmanager
def not_the_scripts() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_the_scripts() -> bool:
    return not _depth


def was_written(variable: Any) -> bool:
    """Since this was last asked. A graph that writes to it may have run at any time."""
    return _lately.pop(id(variable), None) is not None or id(variable) in _in_graphs


def install() -> None:
    def note(assign: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_the_scripts():
            (_lately if tf.executing_eagerly() else _in_graphs)[id(variable)] = variable
        return assign(variable, *args, **kwargs)

    for name in ("assign", "assign_add", "assign_sub"):
        for owner in (BaseResourceVariable, ResourceVariable):
            around(owner, name)(note)
