"""Memory that is used again in every step. Fresh memory costs a page fault for each 4 KiB, which can outlast a GEMM."""

import weakref

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT_BYTES = 64


class Reusable:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._memory: NDArray[np.uint8] | None = None
        self._last_lease: weakref.ref[NDArray[np.uint8]] | None = None

    def lease(self) -> NDArray[np.uint8]:
        """The same bytes as last time, unless something still holds the last lease, as a saved gradient does."""
        if self._memory is None or (self._last_lease and self._last_lease() is not None):
            self._memory = np.empty(self._size_bytes + _ALIGNMENT_BYTES, np.uint8)
        first = -self._memory.ctypes.data % _ALIGNMENT_BYTES
        lease = self._memory[first : first + self._size_bytes]
        self._last_lease = weakref.ref(lease)
        return lease
