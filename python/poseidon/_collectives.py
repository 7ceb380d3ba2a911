"""The session's collectives, and the rule for their gradients.

Every worker's loss may depend on every worker's value. So in backward the workers first add up their gradients of the
result, into the *total*, and each then takes its value's part of that. The mean of the parameters' gradients is thus
the gradient of the mean of the losses. An adapter's `_collectives.carry` puts this rule into its framework's graph.
"""

import abc
import sys
from typing import Any

from poseidon import _native
from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon._stores import together
from poseidon._values import Copy, copy_of, exposed, for_adding


def _adapter_that_follows(value: object) -> str | None:
    """The adapter whose framework wants the value's gradient."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        return "torch"
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.is_tensor(value):
        is_taped = sys.modules["tensorflow.python.eager.record"].could_possibly_record()
        return "tensorflow" if is_taped or _is_traced(value) else None
    return None


def _is_traced(value: object) -> bool:
    """Whether the call only adds to a graph, which each worker may trace at another time."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.is_tensor(value) and not tf.executing_eagerly()


class Collective(abc.ABC):
    """One call, on one worker."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def __call__(self, value: object) -> Any:
        adapter = self._adapter_for(value)
        if adapter is None:
            return self.run(value)
        # Not by importlib, which TensorFlow's AutoGraph would try to convert.
        return __import__(f"poseidon.{adapter}._collectives", fromlist=["carry"]).carry(self, value)

    def _adapter_for(self, value: object) -> str | None:
        return _adapter_that_follows(value)

    def run(self, value: object) -> Any:
        """The result, with no gradient."""
        copy = copy_of(value)
        result = copy.restore(self._exchange(copy))
        self.comm.collectives_made += 1
        return result

    @abc.abstractmethod
    def _exchange(self, copy: Copy) -> Any: ...

    @abc.abstractmethod
    def part_of(self, total: Any) -> Any:
        """The gradient of this worker's value, or None for none. It takes the tensors of any framework."""


class Allreduce(Collective):
    def __init__(self, comm: Communicator, op: str) -> None:
        if op not in _native.Reduction.__members__:
            raise Error(f"op is {op!r}, but must be 'sum', 'mean', 'min' or 'max'")
        super().__init__(comm)
        self.op = op

    @property
    def selects(self) -> bool:
        """If so, the workers whose value is the result share `part_of` equally, and the others get none of it."""
        return self.op in ("min", "max")

    def _exchange(self, copy: Copy) -> Any:
        copy = for_adding(copy, self.op)
        together(self.comm).allreduce(exposed(copy, copy.values), _native.Reduction[self.op])
        return copy.values

    def part_of(self, total: Any) -> Any:
        return total / self.comm.size if self.op == "mean" else total


class Broadcast(Collective):
    def __init__(self, comm: Communicator, root: int) -> None:
        super().__init__(comm)
        self._root = root

    def _adapter_for(self, value: object) -> str | None:
        """The root's value counts, since the others' are only placeholders."""
        if _is_traced(value):
            return "tensorflow"
        together(self.comm)
        adapters = self.comm.allgather("broadcast()", _adapter_that_follows(value))
        return dict(enumerate(adapters)).get(self._root)

    def _exchange(self, copy: Copy) -> Any:
        together(self.comm).broadcast(exposed(copy, copy.values), self._root)
        return copy.values

    def part_of(self, total: Any) -> Any:
        return total if self.comm.rank == self._root else None


class Allgather(Collective):
    def _exchange(self, copy: Copy) -> Any:
        everyones = copy.library.stack([copy.values] * self.comm.size)
        together(self.comm).allgather(exposed(copy, copy.values), exposed(copy, everyones))
        return everyones

    def part_of(self, total: Any) -> Any:
        return total[self.comm.rank]
