"""Gives `BatchNormalization(synchronized=True)` the statistics of the combined batch."""

from typing import Any

import keras
import tensorflow as tf

from poseidon._start import communicator
from poseidon.tensorflow._base.context import is_combined, now
from poseidon.tensorflow._base.graphs import Tensor
from poseidon.tensorflow._base.patching import Function, around
from poseidon.tensorflow._batch import combined
from poseidon.tensorflow._weights import first_call, replicated


def _is_replicated(layer: Any) -> bool:
    if now.is_alone or now.is_building or communicator().is_asynchronous:
        return False
    if is_combined() or (first_call.unused_optimizers and tf.compat.v1.executing_eagerly_outside_functions()):
        replicated.add(layer)
    return replicated.includes(layer)


def install() -> None:
    @around(keras.layers.BatchNormalization, "_moments")
    def _(moments: Function, layer: Any, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, variance = moments(layer, inputs, mask)
        if not (layer.synchronized and _is_replicated(layer)):
            return mean, variance
        channels = inputs.shape[layer.axis]
        count = tf.size(inputs, tf.int64) // channels if mask is None else tf.math.count_nonzero(mask)
        # In 64 bits, the difference of the squares keeps the digits that 32 bits have.
        mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        own = tf.cast(count, tf.float64) * tf.stack([tf.ones_like(mean), mean, variance + tf.square(mean)])
        sums = combined.summed(f"a BatchNormalization of {channels} channels", own)
        mean, square = tf.unstack(tf.math.divide_no_nan(sums[1:], sums[0]))
        return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(square - tf.square(mean), 0), inputs.dtype)
