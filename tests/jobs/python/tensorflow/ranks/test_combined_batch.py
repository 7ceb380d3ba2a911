"""Losses, metrics, synchronised BatchNorm and the collectives give what one process gets from the combined batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import BATCH, WORDS, WORKERS, assert_same, compare_loops, examples, from_chief, made, mine

from poseidon.tensorflow import DistributedOptimizer

COUNT = WORKERS * BATCH * 2 + 2  # The last worker has no third batch.


def compare_fits(build, data, compile_options, validate=True):
    def fit(distributed):
        model, optimizer = made(build, distributed), keras.optimizers.SGD(0.01)
        model.compile(DistributedOptimizer(optimizer) if distributed else optimizer, **compile_options())
        share = keras.tree.map_structure(lambda each: mine(each)[0], data) if distributed else data
        batches = tf.data.Dataset.from_tensor_slices(share).batch(BATCH if distributed else BATCH * WORKERS)
        logs = model.fit(batches, epochs=2, verbose=0, shuffle=False, validation_data=batches if validate else None)
        return model.get_weights(), logs.history

    weights, history = from_chief(lambda: fit(False))
    found_weights, found_history = fit(True)
    assert_same(found_weights, weights)
    assert found_history.keys() == history.keys()
    return {key: (found_history[key], history[key]) for key in history}


def assert_same_logs(logs):
    for key, (found, expected) in logs.items():
        np.testing.assert_allclose(found, expected, 1e-4, 1e-6, err_msg=key)


def padded_text():
    generator = np.random.default_rng(1)
    words = examples(COUNT)[0] * (np.arange(5) < generator.integers(1, 6, (COUNT, 1)))
    weights = generator.uniform(0, 3, (COUNT, 5)).astype("float32")
    return words.astype("int32"), generator.normal(size=(COUNT, 5, 1)).astype("float32"), weights


def masked(heads):
    words = keras.Input((5,), dtype="int32")
    hidden = layers.BatchNormalization(momentum=0.5, synchronized=True)(
        layers.Embedding(WORDS, 3, mask_zero=True)(words)
    )
    return keras.Model(words, [layers.Dense(1, name=f"head{k}")(hidden) for k in range(heads)])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_masks_and_sample_weights_under_each_reduction_with_synchronised_batch_norm(run_eagerly):
    words, y, weights = padded_text()

    def options():
        losses = [keras.losses.MeanSquaredError(each) for each in ("mean", "sum", "mean_with_sample_weight")]
        return {"loss": losses, "loss_weights": [1, 0.1, 1], "run_eagerly": run_eagerly}

    logs = compare_fits(lambda: masked(3), (words, (y,) * 3, (weights,) * 3), options)
    assert_same_logs(logs)


def root_of_batch(y_true, y_pred):
    return tf.sqrt(tf.reduce_mean(tf.square(y_true - y_pred)))


def test_a_loss_that_is_not_reduced_and_a_metric_of_the_whole_batch():
    x, y = examples(COUNT)
    logs = compare_fits(
        lambda: keras.Sequential([keras.Input((5,)), layers.Dense(2)]),
        (x.astype("float32") / 10, y),
        lambda: {"loss": keras.losses.MeanSquaredError(None), "metrics": [root_of_batch], "steps_per_execution": 2},
    )
    assert_same_logs(logs)


class WorstError(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = tf.abs(y_true - y_pred)[..., 0] * tf.cast(y_pred._keras_mask, tf.float32)
        self.worst.assign(tf.maximum(self.worst, tf.reduce_max(errors)))

    def result(self):
        return tf.identity(self.worst)


class RecentError(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign(self.total / 2 + tf.reduce_sum(tf.abs(y_true - y_pred)[..., 0] * sample_weight))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_metrics_that_are_not_sums(run_eagerly):
    def options():
        metrics = {"metrics": [WorstError()], "weighted_metrics": [RecentError("recent"), "mae"]}
        return {"loss": "mse", "run_eagerly": run_eagerly, **metrics}

    def build():
        return keras.Sequential([keras.Input((5,)), layers.Embedding(WORDS, 3, mask_zero=True), layers.Dense(1)])

    words, y, weights = padded_text()
    assert_same_logs(compare_fits(build, (words, y, weights), options))


class Highest(keras.Metric):
    def __init__(self):
        super().__init__(name="highest")
        self.highest = self.add_variable((), "zeros")

    def update_state(self, value):
        if value > self.highest:
            self.highest.assign(value)

    def result(self):
        return tf.identity(self.highest)


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.highest, self.tracker = layers.Dense(2), Highest(), keras.metrics.Mean("tracked")
        self.dense.build((None, 5))

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError("sum")(y, self.dense(x)) / tf.cast(tf.shape(x)[0], tf.float32)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.highest.update_state(tf.reduce_max(y))
        self.tracker.update_state(loss)
        return {"highest": self.highest.result(), "tracked": self.tracker.result(), "last": loss}


def test_a_step_of_the_users_keeps_its_own_mean_and_gets_the_combined_metrics():
    x, y = examples(COUNT)
    assert_same_logs(compare_fits(OwnStep, (x.astype("float32") / 10, y), dict, validate=False))


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_synchronised_batch_norm_in_a_loop(wrap):
    def build():
        x = keras.Input((5,))
        branches = [layers.BatchNormalization(momentum=0.5, synchronized=True)(layers.Dense(k)(x)) for k in (3, 4)]
        return keras.Model(x, layers.Dense(2)(layers.Concatenate()(branches)))

    compare_loops(build, wrap=wrap)


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_the_collectives_carry_gradients(session, wrap):
    x = np.random.default_rng(2).normal(size=(WORKERS, 2, 3)).astype("float32")

    def loss_of(own, everyones, total, highest, mean, second):
        return tf.reduce_logsumexp(tf.einsum("ad,wbd->wab", own, everyones)) + tf.reduce_sum(
            own * (tf.sin(total) + highest + 2 * mean + 3 * second)
        )

    weight = tf.Variable(tf.eye(3))
    with tf.GradientTape() as tape:
        z = x @ weight
        reduced = [each(z, 0) for each in (tf.reduce_sum, tf.reduce_max, tf.reduce_mean)]
        loss = sum(loss_of(own, z, *reduced, z[1]) for own in tf.unstack(z)) / WORKERS
    expected = weight - tape.gradient(loss, weight)
    optimizer = DistributedOptimizer(keras.optimizers.SGD(1.0))

    def step(x):
        with tf.GradientTape() as tape:
            own = x @ weight
            reduced = [session.allreduce(own, op) for op in ("sum", "max", "mean")]
            loss = loss_of(own, session.allgather(own), *reduced, session.broadcast(own, 1))
        optimizer.apply([tape.gradient(loss, weight)], [weight])
        return session.allreduce(tf.constant(session.rank), "mean")

    assert float(wrap(step)(tf.constant(x[session.rank]))) == (WORKERS - 1) / 2
    assert_same([weight.numpy()], [expected], 1e-4)


@pytest.mark.three_workers
def test_a_loop_writes_a_masked_loss_with_the_collectives(session):
    """The workers have 1, 2 and 3 terms, each with a gradient of that count."""
    weight, optimizer = tf.Variable(0.0), DistributedOptimizer(keras.optimizers.SGD(6.0))
    mask = tf.cast(tf.range(3) <= session.rank, tf.float32)
    with tf.GradientTape() as tape:
        losses = weight * (session.rank + 1) * mask
        loss = session.allreduce(tf.reduce_sum(losses)) / session.allreduce(tf.reduce_sum(mask))
    optimizer.apply([tape.gradient(loss, weight)], [weight])
    assert_same([weight.numpy()], [-14])


def test_overlaps_and_correlations_are_those_of_the_combined_batch():
    def build():
        inputs = keras.Input((2,))
        return keras.Model(inputs, [layers.Dense(2, "sigmoid", name=name)(inputs) for name in "ab"])

    def options():
        losses = ["dice", keras.losses.Tversky(0.3, 0.7, "sum")]
        return {"loss": losses, "metrics": [[keras.metrics.CosineSimilarity(axis=0)], []]}

    x = examples(COUNT)[1]
    assert_same_logs(compare_fits(build, (x, ((x > 0).astype("float32"),) * 2), options, validate=False))
