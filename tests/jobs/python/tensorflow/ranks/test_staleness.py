"""These run in a job of their own, with a staleness of 2."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import poseidon
from poseidon.tensorflow import Checkpoint, DistributedOptimizer


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_the_bound_holds_in_a_loop_and_a_barrier_gives_every_update(session, wrap):
    counts = tf.Variable(tf.fill([3], float(session.rank)))
    optimizer = DistributedOptimizer(keras.optimizers.SGD(3.0))
    step = wrap(lambda: optimizer.apply([-tf.one_hot(session.rank, 3)], [counts]))
    for done in range(1, 10):
        time.sleep(0.03 * (done % 3 == session.rank))
        step()
        assert done - 2 <= np.round(counts).min() <= np.round(counts)[session.rank] == done
    for _ in range(5 * session.rank):
        step()
    session.barrier()
    assert np.round(counts).tolist() == [9, 14, 19]


def test_fit_learns_on_uneven_data_ends_equal_and_resumes(session, tmp_path):
    x = np.random.default_rng(session.rank).normal(size=(80 * (session.rank + 1), 4)).astype("float32")
    start = session.global_step
    for epochs in (2, 4):
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)])
        model.compile(DistributedOptimizer(keras.optimizers.Adam(0.03)), "mse")
        history = model.fit(x, x.sum(1), 20, epochs, verbose=0, callbacks=[Checkpoint(tmp_path)])
        assert history.epoch == [epochs - 2, epochs - 1]
        assert session.global_step == start * (epochs == 2) + epochs * 24
        for values in (*model.get_weights(), np.array(history.history["loss"])):
            np.testing.assert_array_equal(values, session.broadcast(values))
    assert history.history["loss"][-1] < 1  # It starts above 4.


def test_a_session_is_refused():
    with tf.Graph().as_default(), pytest.raises(poseidon.Error, match="Session trains synchronously"):
        DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1)).minimize(tf.Variable(1.0) ** 2)
