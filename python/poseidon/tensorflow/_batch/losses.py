"""Makes a Keras loss in `fit` that of the combined batch.

A loss is a sum over a *divisor*: the count of its terms, of those that a mask keeps, the sum of the samples' weights,
or none. A worker's gradient must count by its divisor, but is weighted by its samples, so it is scaled beforehand.
"""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.losses import loss as keras_loss
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.trainers.compile_utils import CompileLoss

from poseidon._arrays import Array
from poseidon.tensorflow._base.context import is_combined, now, samples
from poseidon.tensorflow._base.graphs import Tensor, in_python
from poseidon.tensorflow._base.patching import Function, around
from poseidon.tensorflow._batch import combined

_calls: list[Any] = []  # The losses that are being computed, the outermost first.


def _combine(own: Array, divisor: Array | None = None) -> tuple[np.float64, np.float64]:
    """The combined batch's loss, and the factor for this worker's gradient."""
    if now.batch is None:
        return np.float64(own), np.float64(1)
    parts = combined.allgather("a loss", own, 1.0 if divisor is None else divisor)
    all_divisors = 1.0 if divisor is None else math.fsum(part.arrays[1] for part in parts)
    if not all_divisors:
        return np.float64(0), np.float64(0)
    loss = sum(part.arrays[0] * part.arrays[1] for part in parts) / all_divisors
    factor = (1 if divisor is None else divisor) * sum(part.samples for part in parts)
    return np.float64(loss), np.float64(factor / (all_divisors * (samples() or 1)))


def _with_value(own: Tensor, value: Tensor, factor: Tensor) -> Tensor:
    """`value`, with `factor` times the gradient of `own`."""
    value, factor = tf.stop_gradient(tf.cast(value, own.dtype)), tf.cast(factor, own.dtype)
    return tf.custom_gradient(lambda _: (tf.identity(value), lambda dy: dy * factor))(own)


def _divisor(terms: Tensor, weights: Tensor | None, mask: Tensor | None, reduction: str) -> Tensor:
    if reduction == "mean_with_sample_weight" and (weights is not None or mask is not None):
        return tf.reduce_sum(tf.cast(keras_loss.apply_mask(weights, mask, "float64", reduction), tf.float64))
    kept = 1 if mask is None else tf.reduce_mean(tf.cast(mask, tf.float64))
    return tf.cast(tf.size(terms, tf.int64), tf.float64) * kept


def _has_keras_step(model: Any) -> bool:
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in ("train_step", "compute_loss"))


def _is_ratio_of_sums(loss: Any) -> bool:
    """By default, Dice's and Tversky's losses are each one ratio of sums over the whole batch."""
    is_ratio = getattr(loss, "fn", None) in (keras.losses.dice, keras.losses.tversky)
    return is_ratio and loss._fn_kwargs.get("axis") is None


def install() -> None:
    @around(LossFunctionWrapper, "call")
    def _(call: Function, loss: Any, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if not (is_combined() and _is_ratio_of_sums(loss)):
            return call(loss, y_true, y_pred)
        truth, guess = keras_loss.squeeze_or_expand_to_same_rank(y_true, y_pred)
        own = tf.stack([tf.reduce_sum(each) for each in (truth, guess, truth * guess)])
        truths, guesses, hits = tf.unstack(combined.summed("an overlap", own))
        first = tf.math.divide_no_nan(hits, truths)  # Of two made-up values that have the combined batch's three sums.
        return call(loss, tf.stack([truths, tf.zeros_like(truths)]), tf.stack([first, guesses - first]))

    @around(keras.Loss, "__call__")
    @around(CompileLoss, "__call__")
    def _(call: Function, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if now.model is None:
            return call(loss, *args, **kwargs)
        _calls.append(loss)
        try:
            return call(loss, *args, **kwargs)
        finally:
            _calls.pop()

    @around(keras_loss, "reduce_weighted_values")
    def _(
        reduce: Function,
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Tensor:
        reduced = functools.partial(reduce, values, sample_weight, mask, dtype=dtype)
        own = reduced(reduction=reduction)
        if not is_combined() or (sample_weight is None and mask is None and any(map(_is_ratio_of_sums, _calls))):
            return own
        # Any loss but the compiled one may be a step on the way to a mean, as a sum that the script divides.
        is_compiled = len(_calls) == 2 and isinstance(_calls[0], CompileLoss)
        if reduction is None or reduction == "none":  # Keras's own step takes the gradient of the terms' sum.
            is_summed = is_compiled and _has_keras_step(now.model) and own.shape.rank != 0
            return (
                _with_value(own, own, tf.math.divide_no_nan(np.float64(1), combined.fraction())) if is_summed else own
            )
        is_weighted_mean = reduction == "mean_with_sample_weight" or (reduction != "sum" and mask is not None)
        if not (is_compiled or is_weighted_mean) or own.shape.rank != 0:
            return own
        inputs = [tf.cast(own, tf.float64)]
        if reduction != "sum":
            terms = reduced(reduction="none")
            is_reduced = terms.shape.rank == 0  # By the user's function, which is taken for a mean over the batch.
            inputs.append(combined.fraction() if is_reduced else _divisor(terms, sample_weight, mask, reduction))
        value, factor = in_python(_combine, inputs, [tf.float64] * 2)
        return _with_value(own, tf.ensure_shape(value, ()), tf.ensure_shape(factor, ()))
