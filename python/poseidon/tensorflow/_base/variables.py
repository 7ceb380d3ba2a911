"""Describes, reads and writes a variable, whether it is one of Keras or of TensorFlow."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon.tensorflow._base.context import now
from poseidon.tensorflow._base.patching import replaced

Variable = Any
Named = Mapping[str, Variable]
Run = Callable[..., Any] | None
"""A Session's `run`, for the variables of its graph. Other variables need none."""


def plain(variable: Variable) -> Variable:
    """TensorFlow's own variable within one of Keras."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name).removesuffix(":0")


def dtype_of(variable: Variable) -> np.dtype[Any]:
    return np.dtype(plain(variable).dtype.as_numpy_dtype)  # type: ignore[no-any-return]


def form_of(variable: Variable) -> str:
    """As in "float32 [3, 4]"."""
    return f"{plain(variable).dtype.base_dtype.name} {list(variable.shape)}"


def numbered(prefix: str, variables: Iterable[Variable]) -> dict[str, Variable]:
    """Names that all workers share. Keras's own differ on a worker that has made more models."""
    return {f"{prefix} {index}": variable for index, variable in enumerate(variables)}


def read(variable: Variable, run: Run = None) -> Array | None:
    """None if the variable holds strings, or has no value yet."""
    try:
        with tf.init_scope():
            values = np.asarray(run(variable) if run else plain(variable).numpy(), order="C")
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None
    # A variable without a value raises in a Session, and is empty in a first trace.
    return values if values.dtype.kind not in "OSU" and values.shape == tuple(variable.shape) else None


def write(variable: Variable, values: Array, run: Run = None) -> None:
    if run:
        run(variable.initializer, {variable.initializer.inputs[1]: values})  # The graph may be final.
        return
    with tf.init_scope(), replaced(now, "is_updating", True):
        plain(variable).assign(values)
