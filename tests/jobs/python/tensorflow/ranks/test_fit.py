"""`model.fit`: its logs, its callbacks, its options, and what it saves."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers
from tf_reference import (
    BATCH,
    WORKERS,
    assert_equal_on_all_workers,
    assert_same,
    bytes_sent,
    examples,
    fit_alone,
    from_chief,
    made,
    mine,
    sgd,
)

import poseidon
from poseidon.tensorflow import DistributedOptimizer


def classifier(*more):
    return keras.Sequential([keras.Input((5,)), layers.Dense(16, "tanh"), *more, layers.Dense(1, "sigmoid")])


def labelled(count):
    x, y = examples(count)
    return x.astype("float32") / 10, (y[:, :1] > 0).astype("float32")


def both(build=classifier, **options):
    alone, model = made(build, False), made(build, True)
    for each, optimizer in ((alone, sgd()), (model, DistributedOptimizer(sgd()))):
        each.compile(optimizer, "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")], **options)
    return alone, model


def test_callbacks_see_the_combined_metrics_and_decide_alike(session):
    """Only the chief has a second batch to validate on, and it evaluates by itself as well."""
    count = 2 * WORKERS * BATCH
    train, validation = labelled(count), tuple(each[count:] for each in labelled(count + WORKERS * BATCH + 1))
    seen = []

    def fit(model, train, validation, batch, *more):
        callbacks = [
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
            keras.callbacks.EarlyStopping(patience=2, min_delta=10),
            *more,
        ]
        return model.fit(*train, batch, 9, 0, callbacks, validation_data=validation, shuffle=False).history

    alone, model = both()
    own = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: session.is_chief and model.evaluate(*train, verbose=0),
        on_train_batch_end=lambda _, logs: seen.append(logs["loss"]),
    )
    expected, weights = from_chief(lambda: (fit(alone, train, validation, BATCH * WORKERS), alone.get_weights()))
    found = fit(model, mine(*train), mine(*validation), BATCH, own)
    assert (found.keys(), len(found["val_auc"]), len(seen)) == (expected.keys(), 3, 6)
    assert_same([*found.values()], [*expected.values()])
    assert_equal_on_all_workers(seen)
    assert_same(model.get_weights(), weights)


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}, {"jit_compile": True}])
def test_uneven_data(options):
    """Only the chief has a fourth batch."""
    data = labelled(WORKERS * BATCH * 3 + 1)
    alone, model = both(**options)
    weights, variables, history = fit_alone(alone, *data, BATCH * WORKERS, 2, 0, shuffle=False)
    found = model.fit(*mine(*data), BATCH, 2, 0, shuffle=False)
    assert_same([*model.get_weights(), *model.optimizer.variables], [*weights, *variables])
    assert_same(found.history["loss"], history["loss"])


def test_one_workers_callback_stops_all(session):
    model = made(lambda: classifier(layers.BatchNormalization(), layers.Dropout(0.5)), True)
    model.compile(DistributedOptimizer(sgd()), "mse")

    def stop(batch, logs):
        model.stop_training = session.is_chief

    callbacks = keras.callbacks.CallbackList(
        [keras.callbacks.LambdaCallback(on_train_batch_end=stop)], True, model=model
    )
    assert len(model.fit(*mine(*labelled(3 * WORKERS * BATCH)), BATCH, 5, 0, callbacks).history["loss"]) == 1
    assert_equal_on_all_workers(model.get_weights())
    assert model.optimizer.iterations.numpy() == 3


def test_mixed_float16_keeps_its_factors_under_the_scaler():
    keras.mixed_precision.set_global_policy("mixed_float16")
    alone, model = both()
    data = labelled(2 * WORKERS * BATCH)
    weights, *_ = fit_alone(alone, *data, BATCH * WORKERS, 1, 0, shuffle=False)
    model.fit(*mine(*data), BATCH, 1, 0, shuffle=False)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_same(model.get_weights(), weights, 1e-3)
    assert bytes_sent(model.optimizer, 0) == 2 * (WORKERS - 1) * BATCH * (5 + 16) * 2


@pytest.mark.three_workers
def test_models_that_differ_show_both_sides(session):
    model = classifier(layers.Dense(3 + session.rank // 2))
    model.compile(DistributedOptimizer(sgd()), "mse")
    with pytest.raises(poseidon.Error, match=r"float32 \[16, 3\] for worker 0 .* \[16, 4\] for worker 2"):
        model.fit(*labelled(4), verbose=0)


def test_a_saved_model_loads_without_poseidon_and_trains_on_with_it(session, tmp_path):
    data = labelled(12)
    _, model = both()
    model.fit(*mine(*data), verbose=0)
    model.save(tmp_path / "model.keras")
    if session.is_chief:
        model.export(tmp_path / "served", verbose=False)
        script = """
import sys; sys.modules["poseidon"] = None
import keras, tensorflow as tf
model, x = keras.saving.load_model("model.keras"), tf.ones((1, 5))
served = tf.saved_model.load("served")
print(float(model(x)[0, 0]), float(served.serve(x)[0, 0]), model.optimizer.iterations.numpy())
"""
        output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        value = float(model(np.ones((1, 5)))[0, 0])
        assert [float(word) for word in output.split()] == pytest.approx([value, value, 1])
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    DistributedOptimizer(loaded.optimizer)
    loaded.fit(*mine(*data), verbose=0)
    assert_equal_on_all_workers([*loaded.get_weights(), *loaded.optimizer.variables])
