"""The combined batch: how a step learns what it needs of the other workers' parts.

The exchange weights each worker's gradient by its *samples*: its batch's size in `fit`, and 1 in a loop of the user's.
So a value that all workers use gives worker j the gradient Σₖ samplesₖ · dyₖ / samplesⱼ.
"""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array, as_bytes
from poseidon._native import Error
from poseidon._start import communicator
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.xla import leave_xla
from poseidon.tensorflow._gradients.terms import Tensor

Packed = tuple[str, Sequence[int], Any]


@dataclass
class Step:
    samples: int
    all_samples: int | None = None
    """Known once the workers have met in this step."""


@dataclass
class Now:
    """What Keras is doing for a model that the workers train together. A trace may be run at other times too."""

    model: Any = None
    """Whose `train_step` or `test_step` is being traced, or run eagerly."""
    step: Step | None = None
    """The one that is running."""
    is_alone: bool = False
    """Within the `fit` of any other model, or an `evaluate`."""


now = Now()


class Part(NamedTuple):
    """One worker's."""

    samples: int
    arrays: list[Array]


def samples() -> int:
    return now.step.samples if now.step else 1


def is_combined() -> bool:
    """Whether the caller is part of a step that the workers take together."""
    return now.model is not None and not now.is_alone and communicator().size > 1


def packed(values: Any) -> Packed:
    """For JSON."""
    array = np.asarray(values)
    if array.dtype.kind in "OS":
        return "string", array.shape, [base64.b64encode(each).decode() for each in array.flat]
    return array.dtype.name, array.shape, base64.b64encode(as_bytes(array).data).decode()


def unpacked(values: Packed) -> Array:
    dtype, shape, text = values
    if dtype == "string":
        return np.array([base64.b64decode(each) for each in text], object).reshape(shape)
    return np.frombuffer(base64.b64decode(text), tf.as_dtype(dtype).as_numpy_dtype).reshape(shape)


def share(what: str, *arrays: Any) -> list[Part]:
    """The parts of the workers that have a batch in this step."""
    communicator().settled()
    words = meet(communicator(), Stage.batch, (what, samples(), [packed(each) for each in arrays]))
    for worker, (theirs, _, _) in words.items():
        if theirs != what:
            raise Error(
                f"this worker's step is at {what}, but {communicator().native.worker_name(worker)} is at {theirs}"
            )
    if now.step:
        now.step.all_samples = sum(count for _, count, _ in words.values())
    return [Part(count, [unpacked(each) for each in values]) for _, count, values in words.values()]


def in_python(function: Callable[..., Any], inputs: Sequence[Tensor], types: Any) -> Any:
    """A graph runs these calls in the order in which they were made."""
    if tf.executing_eagerly():  # TensorFlow would turn an error into one of its own.
        results = function(*(each.numpy() for each in inputs))
    else:
        leave_xla(communicator())
        results = tf.numpy_function(function, list(map(tf.stop_gradient, inputs)), types, name="poseidon_share")
    pairs = zip(tf.nest.flatten(results), tf.nest.flatten(types), strict=True)
    return tf.nest.pack_sequence_as(types, [tf.convert_to_tensor(each, dtype) for each, dtype in pairs])


def fraction() -> Tensor:
    """Of the combined batch's samples, this worker's."""

    def compute() -> np.float64:
        if now.step and now.step.all_samples is None:
            share("the size of the batch")
        return np.float64(now.step.samples / (now.step.all_samples or 1) if now.step else 1)

    return tf.ensure_shape(in_python(compute, [], tf.float64), ())


def summed(what: str, values: Tensor) -> Tensor:
    """The sum over the workers, with its gradient."""

    def forward(mine: Array) -> Any:
        return sum(part.arrays[0] for part in share(what, mine))

    def backward(mine: Array) -> Any:
        return sum(part.samples * part.arrays[0] for part in share(f"the gradient of {what}", mine)) / (samples() or 1)

    def run(function: Callable[[Array], Any], mine: Tensor) -> Tensor:
        return tf.ensure_shape(in_python(function, [mine], values.dtype), values.shape)

    return tf.custom_gradient(lambda x: (run(forward, x), lambda dy: run(backward, dy)))(values)
