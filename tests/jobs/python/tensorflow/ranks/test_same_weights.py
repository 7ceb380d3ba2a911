"""No model trains alone by accident, and no worker is left with weights of its own."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import WORKERS, assert_equal_on_all_workers, assert_same, made

import poseidon
from poseidon.tensorflow import DistributedOptimizer

X = np.full((2, 1), poseidon.init().rank + 1.0, "float32")
AFTER_A_STEP = 1 - 0.1 * 2 * np.mean(np.arange(1, WORKERS + 1) ** 2)


def compiled(*before, optimizer=None):
    model = keras.Sequential([keras.Input((1,)), *before, layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(DistributedOptimizer(optimizer or keras.optimizers.SGD(0.1)), "mse", run_eagerly=not before)
    return model


def loaded(model, path):
    model.save(path / "model.keras")
    return keras.saving.load_model(path / "model.keras")


def with_plain_optimizer(model):
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    return model


COPIES = {
    "loaded": loaded,
    "pickled": lambda model, _: pickle.loads(pickle.dumps(model)),
    "recompiled": lambda model, _: with_plain_optimizer(model),
    "cloned": lambda model, _: with_plain_optimizer(keras.models.clone_model(model)),
    "configured": lambda model, _: with_plain_optimizer(
        keras.Model.from_config(keras.Model(model.inputs, model.outputs[0]).get_config())
    ),
    "enclosed": lambda model, _: with_plain_optimizer(keras.Sequential([keras.Input((1,)), model])),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_model_that_has_lost_its_optimizer_trains_with_the_others(tmp_path, copy):
    model = COPIES[copy](compiled(), tmp_path)
    model.fit(X, 0 * X, verbose=0)
    assert_same(model.get_weights(), [[[AFTER_A_STEP]]])


def test_a_loaded_model_trains_with_the_others_outside_fit(tmp_path):
    first, second = (loaded(compiled(), tmp_path) for _ in range(2))
    first.train_on_batch(X, 0 * X)
    tf.function(lambda: second.optimizer.apply([2 * X[:1] ** 2], second.trainable_weights))()
    assert_same([*first.get_weights(), *second.get_weights()], [[[AFTER_A_STEP]]] * 2)


class Centre(layers.Layer):
    def build(self, shape):
        self.centre = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.centre.assign(self.centre + keras.ops.mean(inputs, 0))
        return inputs


def test_the_chiefs_callbacks_count_for_all(session):
    """They set the rate for each epoch and each batch, validate the average, and go back to the best weights."""

    def fit(has_callbacks):
        model = compiled(Centre(), optimizer=keras.optimizers.SGD(0.02, use_ema=True, ema_momentum=0.5))
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, **__: model.optimizer.learning_rate.assign_add(0.001)
            ),
            keras.callbacks.SwapEMAWeights(),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        ]
        history = model.fit(X, 0 * X, 1, 8, 0, callbacks * has_callbacks, validation_data=(X, X)).history
        return [*model.get_weights(), *model.optimizer.variables, history["val_loss"]]

    found = fit(session.is_chief)
    assert len(found[-1]) == 3
    assert_same(found, fit(True))


def test_normalization_takes_the_chiefs_statistics_into_every_graph(session):
    norm = layers.Normalization()
    norm.adapt(np.array([[0.0], [4.0]]) + session.rank)
    model = compiled(norm)
    model.predict(X, verbose=0)
    model.fit(X, 0 * X, verbose=0)
    kernel = 1 - 0.1 * 2 * np.mean(((np.arange(WORKERS) - 1) / 2) ** 2)
    assert_same([model.get_weights()[-1], model.predict(np.array([[4.0]]), verbose=0)], [[[kernel]]] * 2)


@pytest.mark.three_workers
@pytest.mark.parametrize(
    "make", [layers.IntegerLookup, layers.Normalization, lambda: layers.Discretization(num_bins=2)]
)
def test_preprocessing_that_differs_outside_the_model_is_refused(session, make):
    layer = make()
    layer.adapt(np.array([[1], [2]]) + session.rank // 2)
    with pytest.raises(
        poseidon.Error, match=r"layer differs between worker 0 .* and worker 2 .* give `adapt` the same"
    ):
        compiled().fit(X, 0 * X, verbose=0)


def frozen_and_trained():
    models = [keras.Sequential([keras.Input((1,)), layers.Dense(1)]) for _ in range(3)]
    models[0].trainable = False
    return models


def loop_step(base, target, model, optimizer):
    y = target(X)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(base(X)) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def test_models_that_no_optimizer_trains_start_from_the_chiefs_weights():
    models = made(frozen_and_trained, True)
    tf.function(loop_step)(*models, DistributedOptimizer(keras.optimizers.SGD()))
    assert_equal_on_all_workers([each for model in models for each in model.get_weights()])

    base, _, model = made(frozen_and_trained, True)
    loop_step(base, tf.identity, model, DistributedOptimizer(keras.optimizers.SGD()))
    assert_equal_on_all_workers([*base.get_weights(), *model.get_weights()])


def test_an_eager_step_that_has_used_a_target_of_its_own_is_refused():
    with pytest.raises(poseidon.Error, match=r"the model 'sequential' with 2 parameters differs .* outside the tape"):
        loop_step(*made(frozen_and_trained, True), DistributedOptimizer(keras.optimizers.SGD()))


def test_models_that_a_step_has_not_used_do_no_harm(session):
    """One is only evaluated, one is this worker's own, and one is loaded after a trial call."""
    for wrap in (lambda step: step, tf.function):
        optimizer = DistributedOptimizer(keras.optimizers.SGD())
        (base, target, model), (_, judged, own) = (made(frozen_and_trained, True) for _ in range(2))
        with_plain_optimizer(judged).evaluate(X, X, verbose=0)
        with_plain_optimizer(own).fit(X, X, verbose=0)
        before = own.predict(X, verbose=0), judged.get_weights()[0]
        own(X), target(X)
        target.set_weights([session.broadcast(each) for each in target.get_weights()])
        wrap(loop_step)(base, target, model, optimizer)
        assert_equal_on_all_workers(model.get_weights())
        np.testing.assert_equal((own.predict(X, verbose=0), judged.get_weights()[0]), before)


def test_adapting_to_the_same_data_in_another_order_is_alike(session):
    data = np.random.default_rng(0).normal(3, 2, (300, 8)).astype("float32")
    norm, optimizer = layers.Normalization(), DistributedOptimizer(keras.optimizers.SGD(0.1))
    norm.adapt(np.random.default_rng(session.rank).permutation(data))
    assert len(np.unique(session.allgather(np.append(norm.mean, norm.variance)), axis=0)) > 1
    weight = tf.Variable(1.0)
    optimizer.apply([tf.reduce_mean(tf.square(norm(data)))], [weight])
    assert_same([weight.numpy()], [0.9])
