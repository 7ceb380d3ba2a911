"""Data for `fit` whose place in an epoch holds for any number of workers.

Worker k of n has every n-th sample of the epoch's *rest*, from the k-th on. A *turn* lists how many each worker has
taken before a checkpoint, and the rest after a resume is what all turns of the epoch have left.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from poseidon._order import Order
from poseidon._start import communicator


class ElasticDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Deals out each sample once in each epoch, whatever the resizes. Every worker gives it all of the arrays."""

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._arrays = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        counts = {len(each) for each in keras.tree.flatten(self._arrays) if each is not None}
        comm = communicator()
        if len(counts) != 1 or min(counts) < comm.size:
            raise ValueError(f"the arrays have {sorted(counts)} samples, but need one count, of at least {comm.size}")
        self._order = Order(counts.pop(), batch_size, shuffle, seed, comm)
        self._batch_size, self._rank, self._workers = batch_size, comm.rank, comm.size
        self._batches = self._batches_for(len(range(self._rank, self._order.count, self._workers)))
        self._deal(0, [])

    def _batches_for(self, samples: int) -> int:
        return -(-samples // self._batch_size)

    def _deal(self, epoch: int, turns: list[list[int]]) -> None:
        rest = self._order.of_epoch(epoch)
        for taken in turns:
            rounds, workers = np.divmod(np.arange(len(rest)), len(taken))
            rest = rest[rounds >= np.array(taken)[workers]]
        self._epoch, self._turns, self._mine = epoch, turns, rest[self._rank :: self._workers]
        self.skipped = self._batches - self._batches_for(len(self._mine))
        """Keras takes every epoch to be equally long, so the rest of one are its last batches."""

    def __len__(self) -> int:
        return self._batches

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._batches:
            raise IndexError(index)
        first = (index - self.skipped) * self._batch_size
        chosen = self._mine[first : first + self._batch_size] if first >= 0 else np.zeros(self._batch_size, int)
        return keras.tree.map_structure(lambda each: None if each is None else np.take(each, chosen, 0), self._arrays)

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._deal(epoch, [])

    def place(self, batches: int | None, together: bool) -> dict[str, Any]:
        """For a checkpoint after so many of the epoch's batches, or at its start. `together`, it is a collective."""
        if batches is None:
            return self._order.facts() | {"turns": []}
        taken = (batches - self.skipped) * self._batch_size
        turn = communicator().allgather("the place in the data", taken) if together else [taken] * self._workers
        return self._order.facts() | {"turns": [*self._turns, turn]}

    def go_on_from(self, epoch: int, place: Mapping[str, Any]) -> None:
        self._order.go_on_from(place)
        self._deal(epoch, place["turns"])


class DealEachEpoch(keras.callbacks.Callback):  # type: ignore[misc]
    """A PyDataset is not told its epoch's number."""

    def __init__(self, data: ElasticDataset) -> None:
        super().__init__()
        self._data = data

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._data.begin_epoch(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self._data.begin_epoch(self.params["epochs"])  # The next `fit` may have the same numbers.
