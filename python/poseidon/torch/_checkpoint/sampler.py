"""A sampler whose place in the data holds for any number of workers."""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from poseidon._native import Error
from poseidon._order import Order
from poseidon._start import communicator

_MOST_READ_AHEAD = 1000


class ElasticSampler(Sampler[list[int]]):
    """Deals out each sample once in each of the `epochs`, whatever the resizes. It is a `batch_sampler`.

    A step takes one batch from each worker. The epochs follow each other without a break, so only the very last step
    can be short. Its state, for a `Checkpoint`, follows from the global step, so a `DataLoader` may read ahead.
    """

    def __init__(
        self, dataset: Sized, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
    ) -> None:
        self._comm = communicator()
        self._order = Order(len(dataset), batch_size, shuffle, seed, self._comm)
        self._total = epochs * len(dataset)
        self._sharers = 1 if self._comm.is_asynchronous else self._comm.size  # Under staleness, a step is one worker's.
        self._combined_batch = batch_size * self._sharers
        self._first_step, self._taken_before = self._comm.global_step, 0
        self._read_step = 0

    @property
    def last_step(self) -> int:
        """The count of steps at the end of the last epoch, if the workers stay as they are."""
        return self._first_step + len(range(self._taken_before, self._total, self._combined_batch))

    def _taken_at(self, step: int) -> int:
        later = (step - self._first_step) * self._combined_batch
        return min(self._taken_before + later, max(self._total, self._taken_before))

    def _places(self, step: int) -> range:
        if not self._first_step <= step < self.last_step:
            raise IndexError(f"there is no step {step}: the sampler has {self._first_step} to {self.last_step - 1}")
        return range(self._taken_at(step) + self._comm.rank % self._sharers, self._taken_at(step + 1), self._sharers)

    def count(self, step: int) -> int:
        """This worker's samples in that step, for `set_samples`."""
        return len(self._places(step))

    def __getitem__(self, step: int) -> list[int]:
        """This worker's batch. If the last step has none for it, it gets one sample, and its `count` is 0."""
        places = (divmod(place, self._order.count) for place in self._places(step))
        return [int(self._order.of_epoch(epoch)[index]) for epoch, index in places] or [0]

    def __len__(self) -> int:
        return max(0, self.last_step - self._comm.global_step)

    def __iter__(self) -> Iterator[list[int]]:
        if not self._comm.is_asynchronous:
            for step in range(self._comm.global_step, self.last_step):
                self._read_step = step
                yield self[step]
            return
        given = None
        while (step := self._comm.global_step) < self.last_step:
            if step == given:
                raise Error(
                    "under 'staleness', a worker learns its next step from `checkpoint.steps`, so nothing can be read "
                    "ahead; give the DataLoader no `num_workers`, and put it second in the `zip`"
                )
            yield self[given := step]

    def state_dict(self) -> dict[str, Any]:
        step = self._comm.global_step
        if step > self._first_step and self._read_step > step + _MOST_READ_AHEAD:
            raise Error(
                f"{self._read_step} batches have been read in {step} steps, so a resume would repeat samples. A step "
                "takes one batch; to accumulate gradients, make the batch larger, and split it"
            )
        return self._order.facts() | {"step": step, "taken": self._taken_at(step)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order.go_on_from(state)
        self._first_step, self._taken_before = state["step"], state["taken"]
