"""ElasticDataset."""

import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from test_checkpoint import Counter, Crash

import poseidon
from poseidon.tensorflow import Checkpoint, DistributedOptimizer, ElasticDataset
from poseidon.tensorflow._checkpoint import elastic


def test_any_resizes_leave_each_sample_once_in_an_epoch(monkeypatch):
    """The workers are doubles, and go at paces of their own, as under staleness."""
    dice = random.Random(1)
    for _ in range(100):
        count, place, seen = dice.randint(5, 40), None, []
        for is_last in (False, False, False, True):
            size, parts = dice.randint(1, 5), []
            for rank in range(size):
                comm = SimpleNamespace(rank=rank, size=size, is_asynchronous=False)
                monkeypatch.setattr(elastic, "communicator", lambda comm=comm: comm)
                data = ElasticDataset(np.arange(count), batch_size=3)
                data.go_on_from(1, place) if place else data.begin_epoch(1)
                batches = len(data) if is_last else dice.randint(data.skipped, len(data))
                seen += [number for index in range(data.skipped, batches) for number in data[index]]
                parts.append(data.place(batches, together=False))
            place = parts[0] | {"turns": [*parts[0]["turns"][:-1], [part["turns"][-1][0] for part in parts]]}
        assert sorted(seen) == list(range(count))


def test_a_fit_goes_on_within_an_epoch_with_another_batch(tmp_path, session):
    x = np.arange(23, dtype="float32")[:, None]
    seen = []

    def fit(batch_size, *callbacks, count=23):
        model = keras.Sequential([keras.Input((1,)), counter := Counter(), keras.layers.Dense(1)])
        model.compile(DistributedOptimizer(keras.optimizers.SGD(1e-3)), "mse")
        data = ElasticDataset(x[:count], x[:count], batch_size=batch_size)
        try:
            model.fit(data, epochs=3, verbose=0, callbacks=[*callbacks, Checkpoint(tmp_path, every_seconds=0)])
        finally:
            seen.extend(counter.seen)

    with pytest.raises(InterruptedError):
        fit(2, Crash(1, 1))
    with pytest.raises(poseidon.Error, match="`samples` is 23 there, and 20 here"):
        fit(2, count=20)
    fit(7)
    assert session.allreduce(np.bincount(seen, minlength=23)).tolist() == [3] * 23
