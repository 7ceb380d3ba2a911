"""Makes the metrics of `fit` those of the combined batches.

The states of Keras's own metrics are sums over the samples, so each worker keeps its part, and an epoch's end adds the
parts. Nothing is known of any other metric, so it is *gathered*: every worker updates it with the combined batch.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._start import communicator
from poseidon.tensorflow._base.context import is_combined, now
from poseidon.tensorflow._base.graphs import Tensor, in_python
from poseidon.tensorflow._base.patching import Function, around, replaced
from poseidon.tensorflow._base.variables import Variable
from poseidon.tensorflow._batch import combined

_LARGE_INPUT_BYTES = 1 << 22

_watched: weakref.WeakSet[type] = weakref.WeakSet()
_gathered_functions: weakref.WeakSet[Any] = weakref.WeakSet()  # The metrics whose function gives one number a batch.


def _is_from_keras(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.src.")


def _is_gathered(metric: Any) -> bool:
    """A metric that only passes its inputs on to other metrics is not: those metrics decide for themselves."""
    return not _is_from_keras(type(metric).update_state) and bool(metric._variables or not metric._metrics)


def sums_of(model: Any, were_combined: bool) -> list[Variable]:
    """The variables of the metrics that are not gathered. Under staleness, training combines no batches."""

    def within(metrics: Sequence[Any]) -> Iterator[Variable]:
        for metric in metrics:
            if not _is_gathered(metric) and not (were_combined and metric in _gathered_functions):
                yield from metric._variables
                yield from within(metric.metrics if hasattr(metric, "metrics") else metric._metrics)

    return list({id(each): each for each in within(model.metrics)}.values())


@functools.cache
def _warn_of_size(name: str) -> None:
    communicator().warn(
        f"the metric '{name}' needs the combined batch, so its large inputs travel in every step. They would not for "
        "one of Keras's metrics, or a function that gives a value for each sample"
    )


def _pieces(name: str, can_join: bool, *mine: Array) -> list[Array]:
    """Gathers a metric's inputs as *pieces*: one for the combined batch, or one a worker if they cannot be joined.

    Returns for each input the pieces' values in a row, and then for each input the pieces' shapes.
    """
    pieces = [part.arrays for part in combined.allgather("a metric", *mine)] if now.batch else [list(mine)]
    if sum(np.asarray(each).nbytes for each in mine) > _LARGE_INPUT_BYTES:
        _warn_of_size(name)
    inputs = [[np.asarray(each) for each in everyones] for everyones in zip(*pieces, strict=True)]
    fit = all(
        each.shape[1:] == everyones[0].shape[1:] if each.ndim else each == everyones[0]
        for everyones in inputs
        for each in everyones
    )
    if can_join and fit and any(everyones[0].ndim for everyones in inputs):
        inputs = [[np.concatenate(everyones) if everyones[0].ndim else everyones[0]] for everyones in inputs]
    values = [np.concatenate([each.ravel() for each in everyones]) for everyones in inputs]
    return [*values, *(np.array([each.shape for each in everyones], np.int64) for everyones in inputs)]


def _update_gathered(metric: Any, update: Function, arguments: Any) -> None:
    leaves = tf.nest.flatten(arguments, expand_composites=True)
    places = [index for index, each in enumerate(leaves) if tf.is_tensor(each)]
    masks = {k: mask for k in places if (mask := getattr(leaves[k], "_keras_mask", None)) is not None}
    mine = [tf.convert_to_tensor(each) for each in (*(leaves[k] for k in places), *masks.values())]
    can_join = not any(isinstance(each, tf.RaggedTensor | tf.SparseTensor) for each in tf.nest.flatten(arguments))
    mine.append(tf.constant(0))  # It counts the pieces, even of an update that takes no tensor.
    types = [*(each.dtype for each in mine), *[tf.int64] * len(mine)]
    found = in_python(functools.partial(_pieces, metric.name, can_join), mine, types)

    def update_with(piece: Tensor) -> list[Tensor]:
        tensors = []
        for own, values, shapes in zip(mine, found, found[len(mine) :], strict=False):
            sizes = tf.reduce_prod(shapes, 1)
            start = tf.reduce_sum(sizes[:piece])
            tensor = tf.reshape(values[start : start + sizes[piece]], shapes[piece])
            shape = [None, *own.shape[1:]] if own.shape.rank else own.shape
            tensors.append(tensor if tf.executing_eagerly() else tf.ensure_shape(tensor, shape))
        given = dict(zip(places, tensors, strict=False))
        for place, mask in zip(masks, tensors[len(places) :], strict=False):
            given[place]._keras_mask = mask
        flat = [given.get(index, each) for index, each in enumerate(leaves)]
        args, kwargs = tf.nest.pack_sequence_as(arguments, flat, expand_composites=True)
        update(*args, **kwargs)
        return [piece + 1]

    count = tf.size(found[len(mine) - 1])
    with replaced(now, "model", None):
        tf.while_loop(lambda piece: piece < count, update_with, [tf.constant(0)], parallel_iterations=1)


def _update_users(update: Any, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
    autograph = tf.__internal__.autograph
    bound = autograph.tf_convert(update.__get__(metric, type(metric)), autograph.control_status_ctx(), False)
    if is_combined() and _is_gathered(metric):
        return _update_gathered(metric, bound, (args, kwargs))
    return bound(*args, **kwargs)


def watch_users_classes(base: type = keras.Metric) -> None:
    """Before each trace, since a script may define a metric at any time."""
    for each in base.__subclasses__():
        owner = next(parent for parent in each.__mro__ if "update_state" in vars(parent))
        if owner not in _watched and not _is_from_keras(owner):
            _watched.add(owner)
            around(owner, "update_state")(_update_users)
        watch_users_classes(each)


def install() -> None:
    @around(keras.metrics.Mean, "update_state")
    def _(update: Function, metric: Any, values: Any, sample_weight: Any = None) -> Any:
        """One number for a batch, such as a loss, is weighted by this worker's fraction of the combined batch."""
        if is_combined() and sample_weight is None and tf.is_tensor(values) and values.shape.rank == 0:
            sample_weight = tf.cast(combined.fraction(), metric.dtype)
        return update(metric, values, sample_weight)

    @around(keras.metrics.MeanMetricWrapper, "update_state")
    def _(update: Function, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        is_across = metric._fn_kwargs.get("axis") == 0  # It reduces across the samples, as a correlation may.
        if is_combined() and (is_across or isinstance(metric._fn, keras.Loss) or not _is_from_keras(metric._fn)):
            with replaced(now, "model", None):
                is_scalar = len(keras.ops.convert_to_tensor(metric._fn(y_true, y_pred, **metric._fn_kwargs)).shape) == 0
            if is_across or is_scalar:
                _gathered_functions.add(metric)
                return _update_gathered(
                    metric, functools.partial(update, metric), ((y_true, y_pred, sample_weight), {})
                )
        return update(metric, y_true, y_pred, sample_weight)
