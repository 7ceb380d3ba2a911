"""Hands one variable's gradient to the runtime, and takes back the mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poseidon import _replica
from poseidon._arrays import Array, export
from poseidon._lease import Reusable
from poseidon._native import FactorKind
from poseidon.tensorflow._base.variables import Variable, dtype_of


class Rows(NamedTuple):
    """As in `tf.IndexedSlices`. Repeated rows stay apart, since Keras's optimizers square and clip each by itself."""

    values: Array
    indices: Array


class Slot(_replica.Slot):
    def __init__(self, variable: Variable, replica: _replica.Replica) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(variable.shape), dtype_of(variable)
        self.common: Array | None = None
        """The part of this step's gradient that stays here if it is the same on every worker."""
        self._replica = replica
        self._memory = Reusable(math.prod(self.shape) * self.dtype.itemsize)
        self.forget_mean()

    def forget_mean(self) -> None:
        """No one has taken the mean of a step that this worker joined without data."""
        self._mean: Array | None = None
        self._rows: Rows | None = None

    def describe(self) -> tuple[str, Sequence[int], FactorKind]:
        return self.dtype.name, self.shape, FactorKind.linear if len(self.shape) == 2 else FactorKind.none

    def add(self, dense: Array | None, *factors: Array) -> None:
        """The gradient is `dense` plus `leftᵀ right` for each pair of `factors`."""
        # TensorFlow takes an aligned array as it is, and holds it for as long as it needs the values.
        buffer = np.frombuffer(self._memory.lease().data, self.dtype).reshape(self.shape)
        pairs = [
            (export(right.reshape(-1, self.shape[1])), export(left.reshape(-1, self.shape[0])))
            for left, right in zip(factors[::2], factors[1::2], strict=True)
        ]
        if dense is None:
            self._replica.count_rows(self.key, sum(len(right) for right, _ in pairs))
        else:
            np.copyto(buffer, dense)
        self._replica.add_dense(self.key, buffer, buffer.ctypes.data, dense is not None, pairs, False, None)

    def add_empty(self) -> None:
        self.add(None)

    def add_common(self) -> None:
        self.add(self.common)
        self.common = None

    def _as_matrix(self, values: Array) -> Array:
        return export(values.reshape(len(values), math.prod(self.shape[1:])))

    def add_rows(self, values: Array, indices: Array) -> None:
        matrix = self._as_matrix(values.astype(self.dtype, copy=False))
        self._replica.add_rows(self.key, 1, np.ascontiguousarray(indices, np.int64), matrix, None)

    def new_rows(self, count: int) -> Rows:
        return Rows(np.empty((count, *self.shape[1:]), self.dtype), np.empty(count, np.int64))

    def receive(self, buffer: Array) -> None:
        self._mean = buffer if self._mean is None else np.add(self._mean, buffer, out=buffer)

    def receive_rows(self, sparse_dims: int, count: int) -> None:
        rows = self._rows = self.new_rows(count)
        self._replica.copy_rows(self.key, sparse_dims, rows.indices, self._as_matrix(rows.values), None)

    def take_mean(self) -> Array | Rows | None:
        """Ends the step. The mean is sparse if every worker's gradient was, and None if no worker had one."""
        mean, rows, common = self._mean, self._rows, self.common
        self._mean = self._rows = self.common = None
        if mean is None:
            return rows
        if common is not None:
            mean += common
        if rows is not None:
            np.add.at(mean, rows.indices, rows.values)
        return mean
