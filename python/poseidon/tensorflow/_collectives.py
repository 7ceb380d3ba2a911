"""Puts the session's collectives into a `tf.function`, and onto a tape."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._collectives import Allgather, Allreduce, Collective
from poseidon._native import Error
from poseidon._values import copy_of, for_adding
from poseidon.tensorflow._base.context import samples
from poseidon.tensorflow._base.graphs import Tensor, in_python


def _result_of(collective: Collective, value: Tensor) -> Tensor:
    dtype, shape = value.dtype, value.shape
    if isinstance(collective, Allreduce):
        dtype = tf.as_dtype(for_adding(copy_of(np.empty(0, dtype.as_numpy_dtype)), collective.op).values.dtype)
    elif isinstance(collective, Allgather):
        shape = tf.TensorShape([collective.comm.size]).concatenate(shape)
    return tf.ensure_shape(in_python(collective.run, [value], dtype), shape)


def _total_of(collective: Collective, gradient: Tensor) -> Tensor:
    def add(own: Array) -> Any:
        wide = np.asarray(own, np.promote_types(own.dtype, np.float32)) * samples()
        return (Allreduce(collective.comm, "sum").run(wide) / (samples() or 1)).astype(own.dtype)

    return tf.ensure_shape(in_python(add, [gradient], gradient.dtype), gradient.shape)


@tf.autograph.experimental.do_not_convert  # type: ignore[misc]
def carry(collective: Collective, value: Any) -> Tensor:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise Error("a Session's graph gives the collectives no order, so call them on the results of `run`")
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise Error("the collectives take dense tensors only")

    def forward(own: Tensor) -> tuple[Tensor, Callable[[Any], Tensor]]:
        result = _result_of(collective, own)

        def backward(gradient: Any) -> Tensor:
            part = collective.part_of(_total_of(collective, tf.convert_to_tensor(gradient)))
            if isinstance(collective, Allreduce) and collective.selects:
                is_chosen = tf.cast(tf.equal(own, result), tf.float32)
                part *= tf.cast(is_chosen / _result_of(Allreduce(collective.comm, "sum"), is_chosen), own.dtype)
            return tf.zeros_like(own) if part is None else part

        return result, backward

    own = tf.convert_to_tensor(value)
    return tf.custom_gradient(forward)(own) if own.dtype.is_floating else _result_of(collective, own)
