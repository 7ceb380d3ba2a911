"""Follows a worker's position in the data of one `fit`, and finds that position again.

Keras takes its batches in *calls* of the train function, `steps_per_execution` at a time, from an iterator that is new
in each epoch unless `steps_per_epoch` is set. A resume runs Keras's own loop over the past epochs without training, so
that orders and a PyDataset's hooks come out as they did, and reads only the batches that the last iterator had given.
A dataset that shuffles or has no end is not read again: its iterator's *snapshot* is saved.

Data may be shuffled in a way that nothing here can repeat. So the checksums of an epoch's first batches are saved too.
"""

import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array, as_bytes
from poseidon._native import checksum
from poseidon._start import communicator

_LARGEST_SNAPSHOT_BYTES = 1 << 28  # Unless only a snapshot can repeat the order.
_IGNORE_EXTERNAL_STATE = 1
_CHECKED_BATCHES = 8
_TELLING_CHANGES = 8  # From sample to sample. Labels with fewer could agree by chance.

BatchChecksums = list[tuple[int, bool]]
"""For each tensor of a batch, its checksum, and whether that alone tells the batch from others."""


class Position(TypedDict):
    """A checkpoint stores it under these keys."""

    layout: list[int | None]  # The counts and sizes of batches. Calls mean the same batches only while these stay.
    past_calls: list[int]  # Of each epoch that is over.
    calls: int  # Of this one.
    taken: int  # The calls that the iterator has served, if it goes on.
    prints: list[BatchChecksums]  # Of the first batches of this epoch.


def _start_of(layout: list[int | None]) -> Position:
    return Position(layout=layout, past_calls=[], calls=0, taken=0, prints=[])


def on_all(holds: bool) -> bool:
    """A collective."""
    return all(communicator().allgather("Checkpoint", holds))


def _stages_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in dataset._inputs():
        yield from _stages_of(each)


def _checksums_of(batch: Any) -> BatchChecksums:
    result = []
    for tensor in filter(tf.is_tensor, tf.nest.flatten(batch, expand_composites=True)):
        if tensor.dtype != tf.variant:  # Which stands for None.
            values = np.atleast_1d(
                tf.strings.to_hash_bucket_fast(tensor, 1 << 62) if tensor.dtype == tf.string else tensor
            )
            changes = np.any(values[1:] != values[:-1], tuple(range(1, values.ndim))).sum()
            result.append((checksum(as_bytes(values)), bool(changes >= _TELLING_CHANGES)))
    return result


def _are_same_samples(saved: BatchChecksums, found: BatchChecksums) -> bool:
    """Augmentation may change the inputs, and leave the labels."""
    same = [is_telling for (value, is_telling), (other, _) in zip(saved, found, strict=False) if value == other]
    return any(same) or len(same) == len(saved) == len(found)


class Cursor:
    def __init__(self, epochs: Any, data: Any) -> None:
        """`epochs` is Keras's EpochIterator, and `data` what `fit` was given."""
        self._epochs = epochs
        adapter = epochs.data_adapter
        batch_size = None if isinstance(data, tf.data.Dataset) else adapter.batch_size
        layout = [adapter.num_batches, batch_size, epochs.steps_per_epoch, epochs.steps_per_execution]
        self.position = _start_of([each and int(each) for each in layout])
        # Python must feed a call whose batch has a checksum, which slows a call of several steps.
        self._checked_calls = _CHECKED_BATCHES if epochs.steps_per_execution == 1 else 1
        self._iterator: Any = None
        self._begun: Iterator[Any] | None = None
        self._read_ahead: list[Any] = []  # The first batch of each of the next calls.
        self._enumerate = epochs._enumerate_iterator
        epochs._enumerate_iterator = self._next_epoch

        stages = list(_stages_of(data)) if isinstance(data, tf.data.Dataset) else []
        seeds = [(int(each._seed), int(each._seed2)) for each in stages if hasattr(each, "_seed2")]
        self._needs_snapshot = (0, 0) in seeds
        has_cache = any(type(each).__name__ == "CacheDataset" for each in stages)  # A snapshot would hold it all.
        self._takes_snapshots = self._needs_snapshot or bool(stages and (seeds or layout[2]) and not has_cache)

    def _note_iterator(self, iterator: Any) -> None:
        if iterator is not self._iterator:
            self._iterator, self.position["taken"] = iterator, 0

    def _next_epoch(self) -> Iterator[Any]:
        calls, self._begun = self._begun or self._enumerate(), None
        for *steps, iterator in calls:
            self._note_iterator(iterator)
            is_checked = len(self.position["prints"]) == self.position["calls"] < self._checked_calls
            if is_checked or self._read_ahead:
                batch = self._read_ahead.pop(0) if self._read_ahead else next(iterator, None)
                if batch is not None:
                    self.position["prints"] += [_checksums_of(batch)] if is_checked else []
                    yield *steps, itertools.chain([batch], iterator)
                    continue
            yield *steps, iterator

    def count_call(self) -> None:
        self.position["calls"] += 1
        self.position["taken"] += 1

    def has_ended_epoch(self) -> bool:
        """As far as that can be known without asking for another batch."""
        batches = self._epochs.num_batches
        return bool(batches and self.position["calls"] * self._epochs.steps_per_execution >= batches)

    def end_epoch(self) -> None:
        self.position["past_calls"].append(self.position["calls"])
        self.position["calls"], self.position["prints"] = 0, []
        if not (self._epochs.steps_per_epoch and self._epochs._current_iterator is self._iterator):
            self._note_iterator(None)

    def snapshot(self) -> Array | None:
        if not (self._takes_snapshots and self.position["taken"]) or self._read_ahead:
            return None
        try:
            state = tf.raw_ops.SerializeIterator(
                resource_handle=self._iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
            )
            snapshot = np.frombuffer(tf.io.serialize_tensor(state).numpy(), np.uint8)
        except tf.errors.OpError:
            self._takes_snapshots = False
            return None
        self._takes_snapshots = self._needs_snapshot or len(snapshot) <= _LARGEST_SNAPSHOT_BYTES
        return snapshot

    def position_after(self, past_batches: int) -> Position:
        """The start of an epoch, for other batches than were saved. Only an iterator that outlasts epochs moves."""
        steps, per_call = self._epochs.steps_per_epoch, self._epochs.steps_per_execution
        position = _start_of(self.position["layout"])
        if steps:
            calls, per_epoch = past_batches // per_call, -(-steps // per_call)
            if length := self._epochs.data_adapter.num_batches:  # Then it starts again when it has run out.
                calls %= -(-length // per_call)
            position["past_calls"] = [per_epoch] * (calls // per_epoch)
            position["taken"] = calls
        return position

    def _skip(self, calls: int, less_batches: int = 0) -> None:
        for _ in itertools.islice(self._iterator, calls * self._epochs.steps_per_execution - less_batches):
            pass

    def _restore(self, snapshot: bytearray) -> bool:
        try:
            state = tf.io.parse_tensor(bytes(snapshot), tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=self._iterator._iterator_resource, serialized=state)
        except tf.errors.OpError:  # The script has changed its dataset.
            return False
        return True

    def _replay(self, past_calls: list[int], unread: int) -> int:
        """Runs the past epochs, and reads the batches of all calls but the first `unread`. Returns the calls read."""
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

    def seek(self, position: Position, snapshot: bytearray | None) -> Any:
        """A collective, before an epoch, which then starts there. Returns the next batch, or None if none is left.

        If a worker's batches come in another order than they did, the position moves to the start of the epoch.
        """
        past, done, checksums = sum(position["past_calls"]), position["calls"], position.get("prints", [])
        before = position["taken"] - done  # The calls that the iterator had served when the epoch began.
        read = self._replay(position["past_calls"], past if snapshot else max(0, past - before))
        calls = self._enumerate()
        first = next(calls)
        self._iterator = first[-1]
        is_restored = bool(snapshot and self._restore(snapshot))
        if not is_restored:
            self._skip(max(0, before - read))
            self._read_ahead = list(itertools.islice(self._iterator, len(checksums)))
        found = map(_checksums_of, self._read_ahead)
        is_same = all(map(_are_same_samples, checksums, found)) and not self._needs_snapshot
        self.position = {**position, "layout": self.position["layout"], "prints": checksums}
        if on_all(is_restored or is_same or not done or self.has_ended_epoch()):
            self._skip(0 if is_restored else done, len(self._read_ahead))
            self._read_ahead = []
        else:
            self.position["calls"], self.position["prints"] = 0, []
            if is_restored:  # Only another worker's order is lost.
                calls = self._enumerate()
                first = next(calls)
                self._note_iterator(first[-1])
            else:
                self.position["taken"] = before
        rest = itertools.islice(itertools.chain([first], calls), self.position["calls"], None)
        upcoming = list(itertools.islice(rest, 1))
        self._begun = itertools.chain(upcoming, rest)
        self._read_ahead = self._read_ahead or list(itertools.islice(self._iterator, len(upcoming)))
        return next(iter(self._read_ahead), None)

    def any_batch(self) -> Any:
        return next(iter(self._epochs._get_iterator()))
