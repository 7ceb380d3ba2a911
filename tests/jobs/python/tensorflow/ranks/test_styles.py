"""Each style of script gives what one process gets from the combined batch. These run under every scheme."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_reference import (
    BATCH,
    STEPS,
    WORDS,
    WORKERS,
    assert_same,
    compare_loops,
    examples,
    fit_alone,
    from_chief,
    made,
    mine,
    scheme_of,
    text_model,
)

from poseidon.tensorflow import DistributedOptimizer

v1 = tf.compat.v1


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-3, global_clipnorm=0.5)


def test_fit(pytestconfig):
    """The last batches have 2, 1 and 1 examples."""
    x, y = examples(WORKERS * BATCH * 2 + 4)
    alone, model = made(text_model, False), made(text_model, True)
    alone.compile(adam(), "mse")
    weights, _, history = fit_alone(alone, x, y, BATCH * WORKERS, epochs=2, shuffle=False, verbose=0)
    model.compile(DistributedOptimizer(adam()), "mse")
    found = model.fit(*mine(x, y), BATCH, epochs=2, shuffle=False, verbose=0)
    assert_same(model.get_weights(), weights)
    assert_same(found.history["loss"], history["loss"])
    assert pytestconfig.scheme in (scheme_of(model.optimizer, 5), "auto")


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_a_tape(wrap):
    compare_loops(make_optimizer=adam, wrap=wrap)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_session(session, use_resource):
    def train(distributed):
        generator = np.random.default_rng(session.rank if distributed else 0)
        shapes = {"table": (WORDS, 8), "hidden": (40, 900), "bias": (900,), "out": (900, 2)}
        w = {
            name: v1.Variable(generator.normal(0, 0.1, shape).astype("float32"), name=name, use_resource=use_resource)
            for name, shape in shapes.items()
        }
        words, y = v1.placeholder(tf.int32, (None, 5)), v1.placeholder(tf.float32, (None, 2))
        hidden = tf.tanh(tf.reshape(tf.nn.embedding_lookup(w["table"], words), (-1, 40)) @ w["hidden"] + w["bias"])
        loss = tf.reduce_mean(tf.square(hidden @ w["out"] - y)) + 0.01 * tf.nn.l2_loss(w["hidden"])
        optimizer = v1.train.MomentumOptimizer(0.05, 0.9)
        optimizer = DistributedOptimizer(optimizer) if distributed else optimizer
        step = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        data = mine(*examples()) if distributed else examples()
        with v1.train.MonitoredSession() as run:
            for batch in zip(*(np.split(each, STEPS) for each in data), strict=True):
                run.run({"step": step, "loss": loss}, dict(zip((words, y), batch, strict=True)))
            return run.run(v1.global_variables())

    def in_new_graph(distributed):
        with tf.Graph().as_default():
            return train(distributed)

    expected = from_chief(lambda: in_new_graph(False))
    assert_same(in_new_graph(True), expected)
