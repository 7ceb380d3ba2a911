"""Makes a gradient leave before backward goes on. With few threads, TensorFlow would leave the starts until last."""

import bisect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2DBackprop", "Conv3DBackprop", "DepthwiseConv2dNativeBackprop")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


def birth_of(tensor: Any) -> int:
    """Operations are numbered as they are made, and backward is made from the last layer to the first."""
    is_here = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return int(tensor.op._id) if is_here else 0


def _needed_by(operations: Sequence[Any]) -> set[Any]:
    found, pending = set(), list(operations)
    while pending:
        for tensor in pending.pop().inputs:
            if tensor.op not in found:
                found.add(tensor.op)
                pending.append(tensor.op)
    return found


def run_early(starts: Sequence[tuple[Any, int]]) -> None:
    """Takes each start, in their order, with its youngest input's birth. The next heavy operation then waits for it.

    That makes no cycle, since all that a start needs is older. It also waits for every earlier operation that has side
    effects, so only what is younger than those may wait for it. A Session's graph must not be changed once it has run.
    """
    if not tf.inside_function():
        return
    ours = {start for start, _ in starts}
    operations = [each for each in tf.compat.v1.get_default_graph().get_operations() if each not in ours]
    oldest = max((each._id for each in operations if each._is_stateful and each.type not in _READS), default=0)
    needed = _needed_by(list(ours))
    heavy = [each for each in operations if each._id > oldest and each in needed and each.type.startswith(_HEAVY)]
    for start, birth in starts:
        for operation in heavy[bisect.bisect(heavy, birth, key=lambda each: each._id) :][:1]:
            operation._add_control_input(start)
