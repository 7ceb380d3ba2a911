"""Turns a worker's gradients into the workers' means: at once, or by operations that it adds to the graph."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._native import Error
from poseidon.tensorflow._base.graphs import Tensor
from poseidon.tensorflow._base.variables import Variable, name_of, plain
from poseidon.tensorflow._gradients.overlap import position_of, run_early
from poseidon.tensorflow._gradients.slot import Rows, Slot
from poseidon.tensorflow._gradients.summands import Summands, summands_of
from poseidon.tensorflow._step.replica import Replica

# A call into Python takes 0.1 ms, so smaller variables wait for the next large one.
_LARGE_VALUES = 1 << 15


def _rows_of(gradient: Any, adds_repeats: bool) -> list[Tensor]:
    """The values and the indices of a `tf.IndexedSlices`."""
    if not adds_repeats:
        return [gradient.values, gradient.indices]
    indices, places = tf.unique(gradient.indices)
    return [tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices)), indices]


def _as_slices(slot: Slot, values: Any, indices: Any) -> Any:
    values, indices = tf.ensure_shape(values, (None, *slot.shape[1:])), tf.ensure_shape(indices, [None])
    return tf.IndexedSlices(values, indices, tf.constant(slot.shape, tf.int64))


def average_now(replica: Replica, gradients: Sequence[Any], adds_repeats: bool) -> list[Any]:
    replica.begin()
    statistics = [plain(each).value() for each in replica.statistics]
    for slot, gradient in zip(replica.slots, [*gradients, *statistics], strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            slot.add_rows(*map(np.asarray, _rows_of(gradient, adds_repeats)))
        elif gradient is not None:
            slot.add(np.asarray(gradient))
    means = [
        _as_slices(slot, *mean) if isinstance(mean, Rows) else None if mean is None else tf.convert_to_tensor(mean)
        for slot, mean in zip(replica.slots, replica.finish({}), strict=True)
    ]
    for statistic, mean in zip(replica.statistics, means[len(gradients) :], strict=True):
        statistic.assign(statistic if mean is None else mean)
    return means[: len(gradients)]


class _Send(NamedTuple):
    """What leaves for one slot: when the graph runs, `add` gets the values of `tensors`."""

    slot: Slot
    add: Callable[..., None]
    tensors: list[Tensor]
    position: int  # At which backward has them all.


def _send_of(slot: Slot, summands: Summands) -> _Send:
    factors = [factor for pair in summands.factors for factor in pair]
    dense = [tf.add_n(summands.dense)] if len(summands.dense) > 1 else summands.dense
    add = slot.add if dense else functools.partial(slot.add, None)
    return _Send(slot, add, [*dense, *factors], position_of([*summands.dense, *factors]))


def _in_groups(sends: Sequence[_Send]) -> Iterator[list[_Send]]:
    """In the order of backward. Each group takes one call into Python."""
    group = []
    for send in sorted(sends, key=lambda each: each.position):
        group.append(send)
        if math.prod(send.slot.shape) >= _LARGE_VALUES:
            yield group
            group = []
    if group or not sends:
        yield group


def _send(
    begin: Callable[[], None] | None, adds: Sequence[tuple[Callable[..., None], int]], token: Any, *arrays: Array
) -> Any:
    """Each of `adds` comes with its count of arrays."""
    if begin:
        begin()
    rest = iter(arrays)
    for add, count in adds:
        add(*itertools.islice(rest, count))
    return token


def _finish(
    replica: Replica, is_sparse: Mapping[Slot, bool], recipes: Mapping[Slot, int], token: Any, *common: Array
) -> list[Any]:
    """Returns the token, and then the means of the slots in `is_sparse`, which have a gradient in this graph."""
    for slot, values in zip(recipes, common, strict=True):
        slot.common = values
    means = replica.finish({slot.key: recipe for slot, recipe in recipes.items()})
    results = [token]
    for variable, slot, mean in zip([*replica.trained, *replica.statistics], replica.slots, means, strict=True):
        if mean is None and slot in is_sparse:
            mean = slot.new_rows(0) if is_sparse[slot] else np.zeros(slot.shape, slot.dtype)
        if mean is None:
            continue
        if is_sparse.get(slot) != isinstance(mean, Rows):
            error = Error(
                f"another worker's graph gives '{name_of(variable)}' a kind of gradient that this one's does not; give "
                "all a dense one, by the tape's unconnected_gradients='zero' and tf.convert_to_tensor"
            )
            replica.comm.native.fail(str(error))
            raise error
        results += mean if isinstance(mean, Rows) else [mean]
    return results


def average_in_graph(
    replica: Replica, gradients: Sequence[Any], adds_repeats: bool, token: Tensor, equal_variables: Collection[Variable]
) -> tuple[list[Any], list[Any]]:
    """Returns the means, and the operations that the update must follow. `token` goes through each call in turn."""
    on_gpu = bool(tf.config.get_visible_devices("GPU"))  # A GPU multiplies the factors far sooner than the host could.
    sends, summands = [], {}
    for slot, variable, gradient in zip(replica.slots, replica.trained, gradients, strict=False):
        if isinstance(gradient, tf.IndexedSlices):
            position = position_of([gradient.values, gradient.indices])
            sends.append(_Send(slot, slot.add_rows, _rows_of(gradient, adds_repeats), position))
        elif gradient is not None:
            equal = [plain(variable), *equal_variables]
            summands[slot] = Summands(dense=[gradient]) if on_gpu else summands_of(gradient, equal)
    for slot, statistic in zip(replica.slots[len(gradients) :], replica.statistics, strict=True):
        summands[slot] = Summands(dense=[plain(statistic).read_value()])
    sends += itertools.starmap(_send_of, summands.items())

    operations: list[tuple[Any, int]] = []
    for group in _in_groups(sends):
        adds = [(send.add, len(send.tensors)) for send in group]
        inputs = [token, *(tensor for send in group for tensor in send.tensors)]
        function = functools.partial(_send, None if operations else replica.begin, adds)
        token = tf.numpy_function(function, inputs, tf.int64, name="poseidon_start")
        operations.append((token.op, max((send.position for send in group), default=0)))
    run_early(operations)

    is_sparse = {send.slot: send.slot not in summands for send in sends}
    types = [tf.int64]
    for slot in filter(is_sparse.__contains__, replica.slots):
        types += [tf.as_dtype(slot.dtype), tf.int64] if is_sparse[slot] else [tf.as_dtype(slot.dtype)]
    recipes = {slot: each.recipe for slot, each in summands.items() if each.common}
    inputs = [token, *(functools.reduce(tf.add, summands[slot].common) for slot in recipes)]
    # A check of the weights must find what the graph has written to them so far.
    with tf.control_dependencies([] if replica.is_in_session else [plain(k).is_initialized() for k in replica.trained]):
        finish = functools.partial(_finish, replica, is_sparse, recipes)
        token, *results = tf.nest.flatten(tf.numpy_function(finish, inputs, types, name="poseidon_finish"))

    means: list[Any] = [None] * len(replica.slots)
    for index, slot in enumerate(replica.slots):
        if is_sparse.get(slot):
            means[index] = _as_slices(slot, results.pop(0), results.pop(0))
        elif slot in is_sparse:
            means[index] = tf.ensure_shape(results.pop(0), slot.shape)
    updates = [plain(each).assign(mean) for each, mean in zip(replica.statistics, means[len(gradients) :], strict=True)]
    return means[: len(gradients)], [token.op, *(update.op for update in updates)]
