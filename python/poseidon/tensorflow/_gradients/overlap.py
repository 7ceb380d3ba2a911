"""Makes a gradient leave before backward goes on. With few threads, TensorFlow would leave the sends until last."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from poseidon.tensorflow._base.graphs import needed_by

_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2DBackprop", "Conv3DBackprop", "DepthwiseConv2dNativeBackprop")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


def position_of(tensors: Iterable[Any]) -> int:
    """Of the last to be computed. Operations are numbered as they are made, and backward is made in its own order."""
    graph = tf.compat.v1.get_default_graph()
    return max((each.op._id for each in tensors if tf.is_symbolic_tensor(each) and each.graph is graph), default=0)


def run_early(sends: Sequence[tuple[Any, int]]) -> None:
    """Takes each operation that sends gradients, with the position of its last input. The next heavy one waits for it.

    That makes no cycle, since all inputs come earlier. But a send also waits for every operation with side effects, so
    only what comes after those may wait for a send. A Session's graph is left alone: it may have run already.
    """
    if not tf.inside_function():
        return
    ours = {send for send, _ in sends}
    operations = [each for each in tf.compat.v1.get_default_graph().get_operations() if each not in ours]
    last_effect = max((each._id for each in operations if each._is_stateful and each.type not in _READS), default=0)
    needed = needed_by(ours)
    heavy = [each for each in operations if each._id > last_effect and each in needed and each.type.startswith(_HEAVY)]
    for send, position in sends:
        for operation in heavy[bisect.bisect(heavy, position, key=lambda each: each._id) :][:1]:
            operation._add_control_input(send)
