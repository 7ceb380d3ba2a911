"""The order in which the epochs take their samples. It depends on the seed alone, and so survives a resize."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poseidon._communicator import Communicator
from poseidon._native import Error


class Order:
    def __init__(self, count: int, batch_size: int, shuffle: bool, seed: int, comm: Communicator) -> None:
        if count < 1 or batch_size < 1:
            raise ValueError(f"there are {count} samples, and batch_size is {batch_size}, but both must be at least 1")
        self.count = count
        self._seed = seed if shuffle else None
        self._comm = comm
        self._combined_batch = batch_size * (1 if comm.is_asynchronous else comm.size)

    def of_epoch(self, epoch: int) -> NDArray[np.int64]:
        return _permutation(self.count, self._seed, epoch)

    def facts(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"samples": self.count, "seed": self._seed, "combined_batch": self._combined_batch}

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        mine = self.facts()
        for key in ("samples", "seed"):
            if saved[key] != mine[key]:
                raise Error(
                    f"the checkpoint's place is in other data: `{key}` is {saved[key]} there, and {mine[key]} here"
                )
        if saved["combined_batch"] != self._combined_batch and self._comm.rank == 0:
            print(f"the combined batch changes from {saved['combined_batch']} to {self._combined_batch}", flush=True)


@functools.lru_cache(2)
def _permutation(count: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    """Only the legacy generator gives the same numbers in every version of NumPy."""
    if seed is None:
        return np.arange(count)
    return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]).permutation(count)
