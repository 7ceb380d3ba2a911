"""One variable's gradient, from when this worker has it until the runtime has the mean."""

from collections.abc import Sequence

import numpy as np

from poseidon import _native
from poseidon._arrays import Array, export
from poseidon._lease import Reusable
from poseidon._native import FactorKind
from poseidon._rows import RowHistory
from poseidon.tensorflow._base.variables import Variable, dtype_of, name_of


class Slot:
    def __init__(self, variable: Variable) -> None:
        self.name = name_of(variable)
        self.shape = tuple(variable.shape)
        self.dtype = dtype_of(variable)
        self.history = RowHistory()
        self.route: tuple[_native.Model, int] | None = None
        self._memory = Reusable(int(np.prod(self.shape)) * self.dtype.itemsize)
        self.forget()

    def forget(self) -> None:
        self.mean: Array | None = None
        self._dense: Array | None = None
        self._factors: list[tuple[Array, Array]] = []
        self._buffer: Array | None = None

    @property
    def has_unsent(self) -> bool:
        return self._dense is not None or bool(self._factors)

    def describe(self, name: str) -> tuple[str, str, Sequence[int], FactorKind, int]:
        kind = FactorKind.linear if len(self.shape) == 2 else FactorKind.none
        return name, self.dtype.name, self.shape, kind, self.history.plan()

    def _lease(self) -> Array:
        """TensorFlow takes an aligned array as it is, and holds it for as long as it needs the values."""
        return np.ndarray(self.shape, self.dtype, self._memory.lease().data)

    def take(self, dense: Array | None, factors: Sequence[tuple[Array, Array]]) -> None:
        """The gradient is `dense` plus each pair's `leftᵀ right`. It leaves at once if the slot is in the plan."""
        if dense is not None:
            self._dense = self._lease()
            np.copyto(self._dense, dense)
        self._factors = [(left.reshape(-1, self.shape[0]), right.reshape(-1, self.shape[1])) for left, right in factors]
        self.history.note(0 if dense is not None else sum(len(left) for left, _ in self._factors))
        self.send()

    def send(self) -> None:
        """Once in each round."""
        if self.route is None or self._buffer is not None:
            return
        dense, factors, self._dense, self._factors = self._dense, self._factors, None, []
        buffer = self._lease() if dense is None else dense
        model, index = self.route
        model.push(index, export(buffer), dense is not None, [(export(x), export(dy)) for dy, x in factors], False, 0)
        self._buffer = buffer

    def receive(self) -> None:
        if self.route is None or self._buffer is None:
            return
        model, index = self.route
        if model.wait(index, 0):
            self.mean = self._buffer
        self._buffer = None
