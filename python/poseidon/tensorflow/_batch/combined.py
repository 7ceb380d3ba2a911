"""Lets a step learn what it needs of the other workers' batches, which with its own make the *combined batch*.

Each worker's gradient is weighted by its samples. So a value that all workers use gives worker j the gradient
Σₖ samplesₖ · dyₖ / samplesⱼ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._native import Error
from poseidon._start import communicator
from poseidon.tensorflow._base.context import now, samples
from poseidon.tensorflow._base.graphs import Tensor, in_python
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.packing import packed, unpacked


class Part(NamedTuple):
    """What one worker has of the combined batch."""

    samples: int
    arrays: list[Array]


def allgather(what: str, *arrays: Any) -> list[Part]:
    """The parts of the workers that have a batch in this step."""
    messages = meet(Stage.batch, (what, samples(), [packed(each) for each in arrays]))
    for worker, (theirs, _, _) in messages.items():
        if theirs != what:
            name = communicator().native.worker_name(worker)
            raise Error(f"this worker's step is at {what}, but {name} is at {theirs}")
    parts = [Part(count, [unpacked(each) for each in values]) for _, count, values in messages.values()]
    if now.batch:
        now.batch.all_samples = sum(part.samples for part in parts)
    return parts


def fraction() -> Tensor:
    """This worker's fraction of the combined batch's samples."""

    def compute() -> np.float64:
        if now.batch and now.batch.all_samples is None:
            allgather("the size of the batch")
        return np.float64(now.batch.samples / (now.batch.all_samples or 1) if now.batch else 1)

    return tf.ensure_shape(in_python(compute, [], tf.float64), ())


def summed(what: str, values: Tensor) -> Tensor:
    """The sum over the workers, with its gradient."""

    def forward(mine: Array) -> Any:
        return sum(part.arrays[0] for part in allgather(what, mine))

    def backward(mine: Array) -> Any:
        parts = allgather(f"the gradient of {what}", mine)
        return sum(part.samples * part.arrays[0] for part in parts) / (samples() or 1)

    def run(function: Callable[[Array], Any], mine: Tensor) -> Tensor:
        return tf.ensure_shape(in_python(function, [mine], values.dtype), values.shape)

    return tf.custom_gradient(lambda x: (run(forward, x), lambda dy: run(backward, dy)))(values)
