"""XLA cannot compile a call into Python, so a function that applies the gradients runs without it."""

import functools
import inspect

import tensorflow as tf

from poseidon._native import Error
from poseidon._start import communicator

_ATTRIBUTE = "_XlaMustCompile"


@functools.cache
def warn_once() -> None:
    communicator().warn(
        "jit_compile is off for the training step, since XLA cannot compile the exchange. "
        "A function that only computes the gradients can still have it"
    )


def leave_xla() -> None:
    """While tracing. `tf.function` reads its options again when the trace is over, so they can still be changed."""
    if tf.__internal__.get_enclosing_xla_context() is None:
        return
    frame, has_left = inspect.currentframe(), False
    while frame is not None:
        attributes = getattr(frame.f_locals.get("tracing_options"), "attributes", None)
        if isinstance(attributes, dict) and _ATTRIBUTE in attributes:
            attributes[_ATTRIBUTE], has_left = False, True
        frame = frame.f_back
    if not has_left:
        raise Error("XLA cannot compile the exchange; apply the gradients outside the function that has jit_compile")
    warn_once()
