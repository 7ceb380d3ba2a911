"""A worker's place in the data of one `fit`, and the way back to it.

Keras takes its batches in *calls* of the train function, `steps_per_execution` at a time, from an iterator that is new
in each epoch unless `steps_per_epoch` is set. A resume runs Keras's own loop over the past epochs without training, so
that orders and a PyDataset's hooks come out as they did, and reads only the batches that the last iterator had given.
A dataset that shuffles or has no end is not read again: its iterator's *snapshot* is saved.
"""

import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array
from poseidon._native import Error

_LARGEST_SNAPSHOT_BYTES = 1 << 28  # Where reading again would do as well.
_IGNORE_EXTERNAL_STATE = 1


class Mark(TypedDict):
    layout: list[int | None]  # Calls mean the same batches only while this stays.
    past_calls: list[int]  # Of each epoch that is over.
    calls: int  # Of this one.
    taken: int  # The calls that the iterator has served, if it goes on.


def _stages_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in dataset._inputs():
        yield from _stages_of(each)


class Place:
    def __init__(self, epochs: Any, data: Any) -> None:
        """`epochs` is Keras's EpochIterator, and `data` what `fit` was given."""
        self._epochs = epochs
        adapter = epochs.data_adapter
        batch_size = None if isinstance(data, tf.data.Dataset) else adapter.batch_size
        layout = [adapter.num_batches, batch_size, epochs.steps_per_epoch, epochs.steps_per_execution]
        self.mark = Mark(layout=[each and int(each) for each in layout], past_calls=[], calls=0, taken=0)
        self._iterator: Any = None
        self._begun: Iterator[Any] | None = None
        self._enumerate = epochs._enumerate_iterator
        epochs._enumerate_iterator = self._next_epoch

        stages = list(_stages_of(data)) if isinstance(data, tf.data.Dataset) else []
        seeds = [(int(each._seed), int(each._seed2)) for each in stages if hasattr(each, "_seed2")]
        self.needs_snapshot = (0, 0) in seeds
        has_cache = any(type(each).__name__ == "CacheDataset" for each in stages)  # A snapshot would hold it all.
        self._takes_snapshots = self.needs_snapshot or bool(stages and (seeds or layout[2]) and not has_cache)

    def _note_iterator(self, iterator: Any) -> None:
        if iterator is not self._iterator:
            self._iterator, self.mark["taken"] = iterator, 0

    def _next_epoch(self) -> Iterator[Any]:
        if self._begun is not None:
            calls, self._begun = self._begun, None
            yield from calls
            return
        for call in self._enumerate():
            self._note_iterator(call[-1])
            yield call

    def count_call(self) -> None:
        self.mark["calls"] += 1
        self.mark["taken"] += 1

    def has_ended_epoch(self) -> bool:
        """As far as that can be known without asking for another batch."""
        batches = self._epochs.num_batches
        return bool(batches and self.mark["calls"] * self._epochs.steps_per_execution >= batches)

    def end_epoch(self) -> None:
        self.mark["past_calls"].append(self.mark["calls"])
        self.mark["calls"] = 0
        if not (self._epochs.steps_per_epoch and self._epochs._current_iterator is self._iterator):
            self._note_iterator(None)

    def snapshot(self) -> Array | None:
        if not (self._takes_snapshots and self.mark["taken"]):
            return None
        try:
            state = tf.raw_ops.SerializeIterator(
                resource_handle=self._iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
            )
            snapshot = np.frombuffer(tf.io.serialize_tensor(state).numpy(), np.uint8)
        except tf.errors.OpError as error:
            if self.needs_snapshot:
                raise Error(
                    "Checkpoint could not resume this dataset: it is shuffled without a seed, and TensorFlow cannot "
                    f"save its place ({error.message:.200}). Give `shuffle` a seed"
                ) from None
            self._takes_snapshots = False
            return None
        self._takes_snapshots = self.needs_snapshot or len(snapshot) <= _LARGEST_SNAPSHOT_BYTES
        return snapshot

    def mark_at_epoch(self, past_batches: int) -> Mark:
        """For other shares of the data than were saved. Only an iterator that outlasts epochs has a place then."""
        steps, per_call = self._epochs.steps_per_epoch, self._epochs.steps_per_execution
        mark = Mark(layout=self.mark["layout"], past_calls=[], calls=0, taken=0)
        if steps:
            calls, per_epoch = past_batches // per_call, -(-steps // per_call)
            if length := self._epochs.data_adapter.num_batches:  # Then it starts again when it has run out.
                calls %= -(-length // per_call)
            mark["past_calls"] = [per_epoch] * (calls // per_epoch)
            mark["taken"] = calls
        return mark

    def _skip(self, calls: int) -> None:
        for _ in itertools.islice(self._iterator, calls * self._epochs.steps_per_execution):
            pass

    def _restore(self, snapshot: bytearray) -> bool:
        try:
            state = tf.io.parse_tensor(bytes(snapshot), tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=self._iterator._iterator_resource, serialized=state)
        except tf.errors.OpError:  # The script has changed its dataset.
            return False
        return True

    def _replay(self, past_calls: list[int], unread: int) -> int:
        """It reads the batches of all but the first `unread` calls. Returns of how many."""
        done = 0
        for count in past_calls:
            with self._epochs.catch_stop_iteration():
                for index, call in enumerate(self._enumerate()):
                    if index == count:
                        raise StopIteration  # As the train function did, when the data ran out.
                    self._iterator = call[-1]
                    self._skip(int(done >= unread))
                    done += 1
            self._epochs._num_batches = self._epochs.data_adapter.num_batches
        return max(0, done - unread)

    def go_to(self, mark: Mark, snapshot: bytearray | None) -> Any:
        """Before an epoch, which then starts from the mark. Returns its next batch, or None if it has none left."""
        past = sum(mark["past_calls"])
        read = self._replay(mark["past_calls"], past if snapshot else max(0, past + mark["calls"] - mark["taken"]))
        calls = self._enumerate()
        first = next(calls)
        self._iterator = first[-1]
        if not (snapshot and self._restore(snapshot)):
            self._skip(mark["taken"] - read)
        self.mark = {**mark, "layout": self.mark["layout"]}
        rest = itertools.islice(itertools.chain([first], calls), mark["calls"], None)
        call = next(rest, None)
        batch = None if call is None else next(self._iterator, None)
        if call is not None and batch is not None:
            call = (*call[:-1], itertools.chain([batch], self._iterator))
        self._begun = rest if call is None else itertools.chain([call], rest)
        return batch

    def any_batch(self) -> Any:
        return next(iter(self._epochs._get_iterator()))
