"""Compares distributed training with one process on the combined batch, which a worker runs by itself."""

import pickle

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import poseidon
from poseidon.tensorflow import DistributedOptimizer
from poseidon.tensorflow._step.distribution import DistributedApply

WORKERS, BATCH, STEPS, WORDS = poseidon.init().size, 4, 3, 11


def text_model():
    """Rows that repeat, a Dense on three axes, a regulariser, and weights with no factors."""
    return keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(WORDS, 8),
            layers.Dense(12, "tanh"),
            layers.Conv1D(6, 2),
            layers.Flatten(),
            layers.Dense(2000, "tanh", kernel_regularizer="l2"),
            layers.Dense(2),
        ]
    )


def examples(count=WORKERS * BATCH * STEPS):
    generator = np.random.default_rng(0)
    return generator.integers(WORDS, size=(count, 5), dtype="int32"), generator.normal(size=(count, 2)).astype(
        "float32"
    )


def mine(*arrays):
    """Batch k of every worker's share makes batch k of the whole."""
    return tuple(each[poseidon.init().rank :: WORKERS] for each in arrays)


def made(build, distributed):
    """Only the chief starts with the reference's weights."""
    keras.utils.set_random_seed(poseidon.init().rank if distributed else 0)
    return build()


def from_chief(compute):
    """Tracing takes long, so only the chief computes a reference, and the others get a copy."""
    session = poseidon.init()
    data = np.frombuffer(pickle.dumps(compute() if session.is_chief else None), np.uint8)
    return pickle.loads(session.broadcast(np.resize(data, session.broadcast(data.size))).tobytes())


def fit_alone(model, *arguments, **options):
    """The weights, the optimizer's variables and the history after `model.fit`."""

    def fit():
        history = model.fit(*arguments, **options).history
        return model.get_weights(), [each.numpy() for each in getattr(model.optimizer, "variables", [])], history

    return from_chief(fit)


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def assert_equal_on_all_workers(values):
    for each in values:
        everyones = poseidon.init().allgather(np.asarray(each))
        assert all(np.array_equal(theirs, everyones[0], equal_nan=True) for theirs in everyones)


def assert_same(found, expected, tolerance=1e-5):
    """Rounding grows with the values, so beyond 1 the tolerance does too."""
    assert_equal_on_all_workers(found)
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        a, b = np.asarray(a, "float64"), np.asarray(b, "float64")
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=1), err_msg=str(index))


def tape_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.cast(model(x, training=True), y.dtype) - y))
        loss = optimizer.scale_loss(loss + sum(model.losses))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))


def compare_loops(build=text_model, make_optimizer=sgd, wrap=tf.function, step=tape_step, tolerance=1e-5, data=None):
    """Returns the distributed model and optimizer."""
    results = []
    is_chief = poseidon.init().is_chief  # The others must equal it, so one reference will do.
    for distributed in (False, True) if is_chief else (True,):
        model, optimizer = made(build, distributed), make_optimizer()
        run = wrap(step) if distributed else step
        optimizer = DistributedOptimizer(optimizer) if distributed else optimizer
        x, y = data or examples()
        for batch in tf.data.Dataset.from_tensor_slices(mine(x, y) if distributed else (x, y)).batch(
            BATCH if distributed else BATCH * WORKERS
        ):
            run(model, optimizer, *batch)
        results.append(model.get_weights())
    assert_same(results[-1], results[0], tolerance) if is_chief else assert_equal_on_all_workers(results[0])
    return model, optimizer


def replica_of(optimizer):
    (replica,) = DistributedApply.of(optimizer).replicas.values()
    return replica


def scheme_of(optimizer, variable_index):
    return replica_of(optimizer).slots[variable_index].scheme


def bytes_sent(optimizer, variable_index):
    replica = replica_of(optimizer)
    return replica.bytes_sent(replica.slots[variable_index].key)
