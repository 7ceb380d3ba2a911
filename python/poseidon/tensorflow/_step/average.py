"""Turns a worker's gradients into the workers' means: at once, or by operations that it adds to the graph."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._native import Error
from poseidon.tensorflow._base.graphs import Tensor
from poseidon.tensorflow._base.variables import Variable, plain
from poseidon.tensorflow._gradients.overlap import position_of, run_early
from poseidon.tensorflow._gradients.summands import Summands, summands_of
from poseidon.tensorflow._step.exchange import Common, Exchange, Rows

# A call into Python takes 0.1 ms, so smaller variables wait for the next large one.
_LARGE_VALUES = 1 << 15


def _as_slices(values: Tensor, indices: Tensor, shape: Sequence[int]) -> Any:
    return tf.IndexedSlices(values, indices, tf.constant(shape, tf.int64))


def _as_tensor(mean: Array | Rows | None, shape: Sequence[int]) -> Any:
    if isinstance(mean, Rows):
        return _as_slices(tf.convert_to_tensor(mean.values), tf.convert_to_tensor(mean.indices), shape)
    return None if mean is None else tf.convert_to_tensor(mean)


def average_now(exchange: Exchange, gradients: Sequence[Any], samples: int) -> list[Any]:
    exchange.begin(samples)
    rows = {}
    for index, gradient in enumerate([*gradients, *(plain(each).value() for each in exchange.statistics)]):
        if isinstance(gradient, tf.IndexedSlices):
            rows[index] = Rows(np.asarray(gradient.values), np.asarray(gradient.indices))
        elif gradient is not None:
            exchange.slots[index].take(np.asarray(gradient), [])
    means = [_as_tensor(mean, slot.shape) for slot, mean in zip(exchange.slots, exchange.finish(rows, {}), strict=True)]
    for statistic, mean in zip(exchange.statistics, means[len(gradients) :], strict=True):
        statistic.assign(statistic if mean is None else mean)
    return means[: len(gradients)]


class _Part(NamedTuple):
    """What leaves for one slot: `tensors` has the dense gradient if there is one, and then the factors."""

    slot: int
    has_dense: bool
    tensors: list[Tensor]
    birth: int


def _part_of(slot: int, terms: Summands) -> _Part:
    factors = [factor for pair in terms.factors for factor in pair]
    dense = [tf.add_n(terms.dense)] if len(terms.dense) > 1 else terms.dense
    return _Part(slot, bool(dense), [*dense, *factors], max(map(position_of, [*terms.dense, *factors])))


def _in_batches(exchange: Exchange, parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    """In the order in which backward has them."""
    batch = []
    for part in sorted(parts, key=lambda each: each.birth):
        batch.append(part)
        if np.prod(exchange.slots[part.slot].shape) >= _LARGE_VALUES:
            yield batch
            batch = []
    if batch:
        yield batch


def _start(
    exchange: Exchange,
    layout: Sequence[tuple[int, bool, int]],
    samples: Callable[[], int] | None,
    token: Any,
    *arrays: Array,
) -> Any:
    """Only a step's first has `samples`."""
    if samples:
        exchange.begin(samples())
    rest = list(arrays)
    for slot, has_dense, count in layout:
        factors, rest = rest[:count], rest[count:]
        dense = factors.pop(0) if has_dense else None
        exchange.slots[slot].take(dense, list(zip(factors[::2], factors[1::2], strict=True)))
    return token


def _finish(
    exchange: Exchange,
    dense: Collection[int],
    sparse: Sequence[int],
    recipes: Mapping[int, int],
    token: Any,
    *arrays: Array,
) -> list[Any]:
    rest = iter(arrays)
    rows = {slot: Rows(next(rest), next(rest)) for slot in sparse}
    means = exchange.finish(rows, {slot: Common(recipe, next(rest)) for slot, recipe in recipes.items()})
    results = [token]
    for index, (slot, mean) in enumerate(zip(exchange.slots, means, strict=True)):
        if index in dense and not isinstance(mean, Rows):
            results.append(np.zeros(slot.shape, slot.dtype) if mean is None else mean)
        elif index in sparse and isinstance(mean, Rows):
            results += mean
        elif mean is not None:
            error = Error(
                f"another worker's graph gives '{slot.name}' a kind of gradient that this one's does not; give all a "
                "dense one, by the tape's unconnected_gradients='zero' and tf.convert_to_tensor"
            )
            exchange.comm.native.fail(str(error))
            raise error
    return results


def average_in_graph(
    exchange: Exchange,
    gradients: Sequence[Any],
    token: Tensor,
    samples: Callable[[], int],
    equal_variables: Collection[Variable],
) -> tuple[list[Any], list[Any]]:
    """Returns the means, and the operations that the update must follow. `token` goes through each call in turn."""
    terms, slices = {}, {}
    for index, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            slices[index] = gradient
        elif gradient is not None:
            # A GPU multiplies the factors far sooner than the host could.
            on_host = not tf.config.get_visible_devices("GPU")
            own = [plain(exchange.trained[index]), *equal_variables]
            terms[index] = summands_of(gradient, own) if on_host else Summands(dense=[gradient])
    for index, statistic in enumerate(exchange.statistics, len(gradients)):
        terms[index] = Summands(dense=[plain(statistic).read_value()])

    starts: list[tuple[Any, int]] = []
    for batch in [*_in_batches(exchange, [_part_of(*each) for each in terms.items()])] or [[]]:
        layout = [(part.slot, part.has_dense, len(part.tensors)) for part in batch]
        start = functools.partial(_start, exchange, layout, None if starts else samples)
        inputs = [token, *(tensor for part in batch for tensor in part.tensors)]
        token = tf.numpy_function(start, inputs, tf.int64, name="poseidon_start")
        starts.append((token.op, max((part.birth for part in batch), default=0)))
    run_early(starts)

    types = [tf.int64]
    for index, slot in enumerate(exchange.slots):
        types += [tf.as_dtype(slot.dtype)] * (index in terms or index in slices) + [tf.int64] * (index in slices)
    inputs = [token, *(tensor for each in slices.values() for tensor in (each.values, each.indices))]
    recipes = {index: each.recipe for index, each in terms.items() if each.common}
    inputs += [functools.reduce(tf.add, terms[index].common) for index in recipes]
    # A check of the weights must find what the graph has written to them so far.
    written = [plain(each).is_initialized() for each in exchange.trained] if not exchange.is_in_session else []
    with tf.control_dependencies(written):
        finish = functools.partial(_finish, exchange, set(terms), list(slices), recipes)
        token, *results = tf.nest.flatten(tf.numpy_function(finish, inputs, types, name="poseidon_finish"))

    means: list[Any] = []
    for index, slot in enumerate(exchange.slots):
        if index in terms:
            means.append(tf.ensure_shape(results.pop(0), slot.shape))
        elif index in slices:
            values = tf.ensure_shape(results.pop(0), (None, *slot.shape[1:]))
            means.append(_as_slices(values, tf.ensure_shape(results.pop(0), [None]), slot.shape))
        else:
            means.append(None)
    updates = [
        plain(each).assign(mean) for each, mean in zip(exchange.statistics, means[len(gradients) :], strict=True)
    ]
    return means[: len(gradients)], [token.op, *(update.op for update in updates)]
