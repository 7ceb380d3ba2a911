"""`model.fit` with a `train_step` of the model's own, and with callbacks or arguments that only the chief has."""

from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import BATCH, WORKERS, assert_equal_on_all_workers, assert_same, examples, fit_alone, made, mine, sgd

from poseidon._start import communicator
from poseidon.tensorflow import DistributedOptimizer


def floats(count):
    x, y = examples(count)
    return x.astype("float32") / 10, y


def linear(inputs=5):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(2)])


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = linear(), linear(2)

    def compile(self, wrap):
        super().compile()
        self.optimizers = [wrap(keras.optimizers.SGD(0.1)) for _ in range(2)]

    @tf.function
    def train_step(self, data):
        noise, real = data
        with tf.GradientTape(persistent=True) as tape:
            fake = tf.reduce_mean(tf.tanh(self.critic(self.generator(noise))))
            losses = [-fake, fake - tf.reduce_mean(tf.tanh(self.critic(real)))]
        parts = [self.generator.trainable_weights, self.critic.trainable_weights]
        gradients = [tape.gradient(*each) for each in zip(losses, parts, strict=True)]
        for optimizer, *arguments in zip(self.optimizers, gradients, parts, strict=True):
            optimizer.apply(*arguments)
        return {"fake": fake}


def test_a_gan_on_uneven_data():
    """Only the chief has a second batch. The second `fit` has a new function, round the same trace of the step."""
    data = floats(WORKERS * BATCH + 1)
    alone, model = made(Gan, False), made(Gan, True)
    alone.compile(lambda optimizer: optimizer)
    weights, *_ = fit_alone(alone, *data, BATCH * WORKERS, 2, 0, shuffle=False)
    model.compile(DistributedOptimizer)
    for _ in range(2):
        model.make_train_function(force=True)
        assert_equal_on_all_workers(model.fit(*mine(*data), BATCH, 1, 0, shuffle=False).history["fake"])
    assert_same(model.get_weights(), weights)


def test_only_the_chief_has_the_backup_and_the_validation_data(session, tmp_path):
    data = floats(WORKERS * BATCH)

    def crash(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def fit(distributed, *callbacks):
        model = made(linear, distributed)
        model.compile(DistributedOptimizer(sgd()) if distributed else sgd(), "mse", run_eagerly=True)
        is_chief = session.is_chief or not distributed
        backup = [keras.callbacks.BackupAndRestore(tmp_path)] if is_chief else []
        validation = data if is_chief else None
        share = mine(*data) if distributed else data
        history = model.fit(*share, 99, 2, 0, [*backup, *callbacks], validation_data=validation).history
        return [*model.get_weights(), history["val_loss"][-1]]

    expected = fit(False)
    with pytest.raises(InterruptedError):
        fit(True, keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    assert_same(fit(True), expected)


def test_a_layer_that_a_callback_freezes_stays_frozen_in_the_next_fit(session):
    model, data = made(linear, True), mine(*floats(WORKERS * BATCH))
    model.compile(DistributedOptimizer(sgd()), "mse")

    def freeze(*_):
        model.layers[0].kernel.trainable = False
        model.make_train_function(force=True)

    model.fit(*data, epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=freeze)])
    kernel = model.get_weights()[0]
    model.fit(*data, epochs=2, verbose=0, initial_epoch=int(session.is_chief))
    assert_same(model.get_weights()[:1], [kernel])


def test_of_callbacks_with_one_path_only_one_writes(session, tmp_path):
    """The chief has none with the shared path."""
    shared = Path(communicator().allgather("a folder", str(tmp_path))[0])
    model, saves = made(linear, True), []
    model.compile(DistributedOptimizer(sgd()), "mse", run_eagerly=True)
    model.save_weights = lambda path, **_: saves.append(Path(path).name)
    best = keras.callbacks.ModelCheckpoint(shared / "new/best.weights.h5", "loss", 0, True, True)
    own = keras.callbacks.ModelCheckpoint(shared / f"{session.rank}.weights.h5", save_weights_only=True)
    callbacks = [keras.callbacks.CSVLogger(shared / "log.csv", append=True), own, *[best] * bool(session.rank)]
    (loss,) = model.fit(*mine(*floats(WORKERS * BATCH)), verbose=0, callbacks=callbacks).history["loss"]
    assert saves == [f"{session.rank}.weights.h5", *["best.weights.h5"] * (session.rank == 1)]
    assert best.best == (loss if session.rank else None)
    assert len((shared / "log.csv").read_text().splitlines()) == 2
    assert sorted(each.name for each in shared.iterdir()) == ["log.csv", "new"]
