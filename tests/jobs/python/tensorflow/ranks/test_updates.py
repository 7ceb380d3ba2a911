"""These run in a job of their own, with a compression of 32."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import assert_equal_on_all_workers, fit_alone, mine, tape_step

import poseidon
from poseidon.tensorflow import Checkpoint, DistributedOptimizer

X = np.random.default_rng(0).normal(size=(2 * 50 * 12, 40)).astype("float32")
Y = np.sin(X[:, :8])


def mlp(*more, kind=keras.Sequential, **options):
    keras.utils.set_random_seed(0)
    return kind([keras.Input((40,)), layers.Dense(128, "tanh", **options), *more, layers.Dense(8)])


def flat(model):
    """Not by `get_weights`, which asks for the shared weights."""
    return np.concatenate([each.numpy().ravel() for each in model.trainable_weights])


def differs(values):
    return not np.array_equal(*poseidon.init().allgather(values))


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.5)


def test_a_fit_on_uneven_data_ends_near_the_exact_one_and_a_loop_goes_on_with_gradients(session):
    """Worker 1 lacks each epoch's last four batches. The chief evaluates alone in mid-epoch, and then all look."""
    seen = []

    def look(batch, logs):
        if batch == 5:
            before = differs(flat(model))
            if session.is_chief:
                model.predict(X[:1], verbose=0)
            seen.append((before, differs(model.get_weights()[0])))

    model, exact, start = mlp(), mlp(), flat(mlp())
    model.compile(DistributedOptimizer(sgd()), "mse")
    x, y = (each[: 600 - 200 * session.rank] for each in mine(X, Y))
    epochs = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: assert_equal_on_all_workers([flat(model)]))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=look), epochs]
    model.fit(x, y, 50, 3, verbose=0, shuffle=False, callbacks=callbacks)
    assert session.compression == "updates at 1 bit"
    assert seen == [(True, False)] * 3
    assert session.global_step == 36
    assert_equal_on_all_workers([*model.get_weights(), *model.optimizer.variables])

    batches = [np.arange(100 * k, 100 * k + 100, 1 if k < 8 else 2) for k in range(12)] * 3
    exact.compile(sgd(), "mse")
    weights, *_ = fit_alone(exact, ((X[each], Y[each]) for each in batches), verbose=0, shuffle=False)
    expected = np.concatenate([each.ravel() for each in weights])
    assert np.linalg.norm(flat(model) - expected) < 0.15 * np.linalg.norm(expected - start)

    before = flat(model)
    tape_step(model, model.optimizer, tf.constant(x), tf.constant(y))
    assert_equal_on_all_workers([flat(model)])
    assert not np.array_equal(flat(model), before)


def test_a_fit_that_is_resumed_between_epochs_and_within_one_is_the_same_fit(tmp_path):
    def fit(folder, crash=None):
        def begin(batch, logs):
            if int(model.optimizer.iterations) == crash:
                raise InterruptedError

        model = mlp(layers.BatchNormalization())
        model.compile(DistributedOptimizer(keras.optimizers.Adam()), "mse")
        callbacks = [Checkpoint(folder, 0), keras.callbacks.LambdaCallback(on_train_batch_begin=begin)]
        model.fit(*mine(X, Y), 100, 2, verbose=0, shuffle=False, callbacks=callbacks)
        return model.get_weights()

    for step in (6, 9):
        with pytest.raises(InterruptedError):
            fit(tmp_path / "parts", step)
    np.testing.assert_equal(fit(tmp_path / "parts"), fit(tmp_path / "whole"))


def test_a_fit_that_is_resumed_with_no_batch_left_ends_with_every_update(tmp_path):
    def fit(folder, epochs, crash=None):
        def begin(epoch, logs):
            if epoch == crash:
                raise InterruptedError

        model = mlp()
        model.compile(DistributedOptimizer(sgd()), "mse")
        callbacks = [Checkpoint(folder), keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        model.fit(*mine(X, Y), 100, epochs, verbose=0, shuffle=False, callbacks=callbacks)
        return model.get_weights()

    with pytest.raises(InterruptedError):
        fit(tmp_path / "parts", 2, crash=1)
    np.testing.assert_equal(fit(tmp_path / "parts", 1), fit(tmp_path / "whole", 1))


def test_callbacks_write_to_the_weights(session):
    """The chief alone loads weights in mid-epoch, all clip after each batch, and the chief masks one and stops."""
    model, loaded = mlp(), [np.full(each.shape, 0.05, "float32") for each in mlp().weights]
    bias = model.weights[-1]

    def end_batch(batch, logs):
        if batch == 2 and session.is_chief:
            model.set_weights(loaded)
        bias.assign(np.minimum(bias.numpy(), 0.04) - 1e-5)  # So that it writes in the last batch too.

    def end_epoch(epoch, logs):
        assert_equal_on_all_workers([flat(model)])
        if session.is_chief:
            bias.assign_sub(np.full(8, 0.001, "float32"))
            model.stop_training = True

    model.compile(DistributedOptimizer(keras.optimizers.SGD(1e-3)), "mse")
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=end_batch, on_epoch_end=end_epoch)
    model.fit(*mine(X, Y), 50, 2, verbose=0, callbacks=[callback])
    assert_equal_on_all_workers([flat(model)])
    np.testing.assert_allclose(model.weights[0], loaded[0], atol=0.005)
    assert bias.numpy().max() < 0.0395


class TracedStep(keras.Sequential):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize(
    "options", [{"kind": TracedStep}, {"kernel_constraint": "non_neg"}], ids=["a trace of its own", "a constraint"]
)
def test_what_cannot_exchange_updates_keeps_to_gradients(session, options):
    model = mlp(**options)
    model.compile(DistributedOptimizer(sgd()), "mse")
    equal = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: assert_equal_on_all_workers([flat(model)])
    )
    model.optimizer.build(model.trainable_weights)
    steps = session.global_step
    losses = [model.fit(*mine(X, Y), 150, verbose=0, callbacks=[equal]).history["loss"] for _ in range(2)]
    assert losses[1] < losses[0]
    assert session.global_step == steps + 8
