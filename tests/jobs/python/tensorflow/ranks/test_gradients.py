"""What travels, when, and what the optimizer makes of it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import (
    BATCH,
    STEPS,
    WORDS,
    WORKERS,
    assert_equal_on_all_workers,
    assert_same,
    bytes_sent,
    compare_loops,
    examples,
    made,
    mine,
    sgd,
    tape_step,
    text_model,
)

import poseidon
from poseidon.tensorflow import DistributedOptimizer
from poseidon.tensorflow._base import xla
from poseidon.tensorflow._gradients.slot import Slot

v1 = tf.compat.v1


def eager(step):
    return step


def test_only_factors_travel_and_the_local_product_is_not_computed():
    functions = []
    _, optimizer = compare_loops(wrap=lambda step: functions.append(tf.function(step)) or functions[0])
    assert bytes_sent(optimizer, 5) == STEPS * (WORKERS - 1) * BATCH * (24 + 2000) * 4  # Despite its regulariser.
    assert bytes_sent(optimizer, 1) == STEPS * (WORKERS - 1) * BATCH * 5 * (8 + 12) * 4
    graph = functions[0]._list_all_concrete_functions()[-1].graph
    products = [op for op in graph.get_operations() if op.type == "MatMul" and op.get_attr("transpose_a")]
    assert len(products) == 3
    assert all(
        user.type == "AddN" and not user.outputs[0].consumers() for op in products for user in op.outputs[0].consumers()
    )


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_layer_leaves_before_backward_goes_on(is_sparse):
    events = []

    @tf.custom_gradient
    def watched(x):
        def backward(dy):
            seen = tf.numpy_function(lambda values: events.append("backward") or values, [dy], dy.dtype, stateful=False)
            return tf.ensure_shape(seen, dy.shape)

        return tf.identity(x), backward

    first, second = tf.Variable(tf.ones((200, 200))), tf.Variable(tf.ones((200, 200)))
    optimizer = DistributedOptimizer(sgd())

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            hidden = watched(x @ first)
            output = tf.tanh(hidden @ tf.eye(200)) * tf.gather(second, [3, 7]) if is_sparse else hidden @ second
            loss = tf.reduce_mean(tf.square(output))
        optimizer.apply(tape.gradient(loss, [first, second]), [first, second])

    with pytest.MonkeyPatch.context() as patch:
        for name, event in (("add", "leaves"), ("add_rows", "rows leave")):
            add = getattr(Slot, name)
            patch.setattr(Slot, name, lambda *args, add=add, event=event: events.append(event) or add(*args))
        for _ in range(3):
            step(tf.zeros((2, 200)))
    assert events == ["rows leave" if is_sparse else "leaves", "backward", "leaves"] * 3
    if is_sparse:  # Two rows and their indices, under the plan.
        assert bytes_sent(optimizer, 1) == 3 * (WORKERS - 1) * 2 * (200 * 4 + 8)


class Tangled(keras.Model):
    """A tied table, a layer that is used twice, attention, and a recurrent layer. It is built by its first call."""

    def __init__(self):
        super().__init__()
        self.table, self.twice = layers.Embedding(WORDS, 8), layers.Dense(8, "tanh")
        self.attention, self.recurrent = layers.MultiHeadAttention(2, 4), layers.GRU(8)
        self.mixer = layers.EinsumDense("abc,cd->abd", (5, 8))

    def call(self, words):
        x = self.mixer(self.twice(self.twice(self.table(words))))
        return tf.matmul(self.recurrent(self.attention(x, x)), self.table.embeddings, transpose_b=True)[:, :2]


@pytest.mark.parametrize("wrap", [tf.function, eager])
def test_weights_that_are_used_in_other_ways(wrap):
    compare_loops(Tangled, wrap=wrap)


@pytest.mark.parametrize(
    "options", [{"clipnorm": 0.1}, {"clipvalue": 0.01}, {"gradient_accumulation_steps": 2, "weight_decay": 0.1}]
)
def test_the_optimizer_acts_on_the_mean(options):
    compare_loops(make_optimizer=lambda: keras.optimizers.SGD(0.1, **options))


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_bfloat16", 3e-3), ("bfloat16", 2e-2), ("float64", 1e-7)])
def test_other_types(policy, tolerance):
    """The weights are made in the first trace, and get their values only after it."""
    keras.mixed_precision.set_global_policy(policy)
    compare_loops(
        lambda: keras.Sequential([layers.Embedding(WORDS, 8), layers.Flatten(), layers.Dense(2)]), tolerance=tolerance
    )


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.three_workers
def test_an_overflow_on_one_worker_makes_all_skip_the_step(session, outside):
    weight = tf.Variable(tf.ones((2, 2)))
    scaled = keras.optimizers.LossScaleOptimizer
    optimizer = DistributedOptimizer(scaled(sgd(), 8.0)) if outside else scaled(DistributedOptimizer(sgd()), 8.0)
    apply = tf.function(lambda gradient: optimizer.apply([gradient], [weight]))
    apply(tf.fill((2, 2), np.inf if session.rank == 1 else 1.0))
    assert_same([weight.numpy(), optimizer.dynamic_scale.numpy()], [np.ones((2, 2)), 4])
    apply(tf.fill((2, 2), 4.0 * session.rank))
    assert_same([weight.numpy()], [np.full((2, 2), 0.95)])


def test_xla_is_turned_off_with_a_note(capfd, session):
    xla.warn_once.cache_clear()  # A job gets it once.
    compare_loops(wrap=lambda step: tf.function(step, jit_compile=True))
    assert ("jit_compile is off" in capfd.readouterr().err) == session.is_chief


def test_xla_may_compute_the_gradients():
    @tf.function(jit_compile=True)
    def gradients(model, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tf.cast(x, tf.float32)) - y))
        return tape.gradient(loss, model.trainable_weights)

    def step(model, optimizer, x, y):
        optimizer.apply(gradients(model, x, y), model.trainable_weights)

    compare_loops(
        lambda: keras.Sequential([keras.Input((5,)), layers.Dense(2)]), lambda: keras.optimizers.SGD(1e-3), step=step
    )


def test_side_effects_between_backward_and_the_update_make_no_cycle():
    def step(model, optimizer, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = tape.gradient(loss, model.trainable_weights)
        tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(gradients[1])), [loss])
        optimizer.apply(gradients, model.trainable_weights)

    compare_loops(step=step)


@pytest.mark.three_workers
def test_workers_may_use_different_heads(session):
    heads = [tf.Variable([1.0]) for _ in range(4)]
    optimizer = DistributedOptimizer(keras.optimizers.SGD(1.0))
    sparse = tf.IndexedSlices(tf.constant([3.0]), tf.constant([0]))
    for _ in range(2):
        mixed = [tf.constant([3.0]), sparse, None][session.rank]
        gradients = [tf.constant([3.0]) if session.rank == k else None for k in range(2)]
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            optimizer.apply([*gradients, mixed, None], heads)
    assert_same([each.numpy() for each in heads], [[-1], [-1], [-3], [1]])


def test_workers_at_different_optimizers_are_refused(session):
    weight, optimizers = tf.Variable(0.0), [DistributedOptimizer(keras.optimizers.SGD(1.0)) for _ in range(2)]
    for optimizer in optimizers:
        optimizer.apply([tf.constant(1.0)], [weight])
    with pytest.raises(poseidon.Error, match="at different optimizers"):
        optimizers[session.is_chief].apply([tf.constant(1.0)], [weight])
    optimizers[0].apply([tf.constant(1.0)], [weight])
    assert_same([weight.numpy()], [-3])


@pytest.mark.three_workers
def test_regularisers_that_differ_travel(session):
    """The last worker does not use the layer, and the others' coefficients differ."""
    weight, optimizer = tf.Variable(tf.ones((2, 2))), DistributedOptimizer(keras.optimizers.SGD(1.0))

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = (1.0 + session.rank) * tf.nn.l2_loss(weight)
            loss += tf.reduce_sum(tf.zeros((1, 2)) @ weight) if session.rank < WORKERS - 1 else 0
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    step()
    assert_same([weight.numpy()], [np.full((2, 2), -1)])


def test_an_exchange_in_a_cond_keeps_its_place():
    weights = [tf.Variable(1.0) for _ in range(3)]
    optimizers = [DistributedOptimizer(v1.train.GradientDescentOptimizer(0.5)) for _ in weights]

    def apply(index):
        optimizers[index].apply_gradients([(weights[index] * 1, weights[index])])

    @tf.function(autograph=False)
    def step(all_three):
        apply(0)
        tf.cond(all_three, lambda: apply(1), lambda: None)
        apply(2)

    for _ in range(4):
        step(tf.constant(True))
    assert_same([each.numpy() for each in weights], [0.5**4] * 3)
    graph = step.get_concrete_function(tf.constant(True)).graph
    (cond,) = (op for op in graph.get_operations() if op.type == "If")
    assert cond.control_inputs  # With one thread, the order would hold by chance.


@pytest.mark.three_workers
def test_bare_variables_that_differ_in_an_eager_loop_are_refused_before_the_first_update(session):
    weight = tf.Variable([10.0 * (1 + session.rank)], name="bare")
    optimizer = DistributedOptimizer(keras.optimizers.SGD(0.1))
    with pytest.raises(poseidon.Error, match=r"'bare' differs between the chief and worker 1 .* one seed"):
        optimizer.apply([weight * 1], [weight])
    weight.assign(session.broadcast(weight))
    optimizer.apply([weight * session.rank], [weight])
    assert_same([weight.numpy()], [[9]])


@pytest.mark.parametrize("wrap", [tf.function, eager])
def test_replicas_that_updates_leave_different_are_mended(session, capfd, wrap):
    weight = tf.Variable([1.0], name="drifter")
    optimizer = DistributedOptimizer(keras.optimizers.SGD(lambda: 0.25 * (1 + session.rank)))
    step = wrap(lambda gradient: optimizer.apply([gradient], [weight]))
    step(tf.ones(1))
    step(tf.zeros(1))
    assert_same([weight.numpy()], [[0.75]])
    assert ("first in 'drifter' on worker 1" in capfd.readouterr().err) == session.is_chief


@pytest.mark.parametrize("wrap", [tf.function, eager])
@pytest.mark.parametrize("order", ["+a-", "a+-"])
def test_weights_that_a_script_changes_for_a_moment_are_left(session, wrap, order):
    """Each worker adds noise of its own, and takes it away again. The last order is as for an evaluation."""
    model, optimizer = layers.Dense(1, use_bias=False), DistributedOptimizer(keras.optimizers.SGD(0.5))
    model.build((None, 1))
    weight = model.kernel
    weight.assign([[8.0]])

    def step():
        with tf.GradientTape() as tape:
            output = model(tf.ones((1, 1)))
        gradient = tape.gradient(output, weight)
        for action in order:
            if action == "a":
                optimizer.apply([gradient], [weight])
            else:
                weight.assign_add([[session.rank * float(f"{action}1")]])

    run = wrap(step)
    for _ in range(4):
        run()
    assert_same([weight.numpy()], [[[6]]])


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.three_workers
def test_noise_before_the_first_eager_step_is_left_too(session, is_bare):
    model = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model.build((None, 1))
    weight, optimizer = model.kernel, DistributedOptimizer(keras.optimizers.SGD(0.25))
    weight.assign_add([[float(session.rank)]])
    with tf.GradientTape() as tape:
        loss = tf.square(weight * 1 if is_bare else model(tf.ones((1, 1))))
    optimizer.apply([tape.gradient(loss, weight)], [weight])
    weight.assign_sub([[float(session.rank)]])
    assert_same([weight.numpy()], [[[0]]])


def test_weights_that_are_set_after_the_wrapping_take_the_chiefs_and_noise_on_them_is_refused(session):
    def start():
        model = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model.build((None, 1))
        optimizer = DistributedOptimizer(keras.optimizers.SGD(0.25))
        model.set_weights([np.full((1, 1), 8.0 + session.rank)])
        return model, lambda: tape_step(model, optimizer, tf.ones((1, 1)), tf.zeros((1, 1)))

    model, step = start()
    step()
    assert_same(model.get_weights(), [[[4]]])
    model, step = start()
    model.kernel.assign_add([[1.0]])
    with pytest.raises(poseidon.Error, match="while the workers' values differed"):
        step()


@pytest.mark.parametrize("wrap", [tf.function, eager])
def test_batch_norm_and_frozen_weights_agree(wrap):
    def build():
        frozen = layers.Dense(6, trainable=False)
        return keras.Sequential([keras.Input((5,)), frozen, layers.BatchNormalization(momentum=0.5), layers.Dense(2)])

    x, y = examples(WORKERS * BATCH)
    x = x.astype("float32")
    alone, model = made(build, False), made(build, True)
    tape_step(alone, sgd(), x, y)
    wrap(tape_step)(model, DistributedOptimizer(sgd()), *map(tf.constant, mine(x, y)))
    assert_equal_on_all_workers(model.get_weights())
    assert_same([model.layers[1].moving_mean.numpy()], [alone.layers[1].moving_mean.numpy()])


def test_a_batch_norm_without_trained_weights_agrees():
    def build():
        norm = layers.BatchNormalization(center=False, scale=False)
        return keras.Sequential([keras.Input((5,)), norm, layers.Dense(2)])

    model, optimizer = made(build, True), DistributedOptimizer(sgd())
    for _ in range(2):
        tape_step(model, optimizer, *map(tf.constant, mine(*examples())))
    assert_equal_on_all_workers(model.get_weights())


def test_a_monitored_session_with_hooks_and_a_step_in_a_cond(session):
    with tf.Graph().as_default():
        weight, count = v1.Variable(8.0 + session.rank), v1.train.get_or_create_global_step()
        optimizer = DistributedOptimizer(v1.train.GradientDescentOptimizer(0.25))
        pairs = optimizer.compute_gradients(weight * weight)
        step = tf.cond(count < 9, lambda: optimizer.apply_gradients(pairs, count), tf.no_op)
        final = v1.train.FinalOpsHook(weight)
        with v1.train.MonitoredTrainingSession(hooks=[v1.train.StopAtStepHook(last_step=3), final]) as run:
            while not run.should_stop():
                run.run(step)
    assert final.final_ops_values == 1


@pytest.mark.three_workers
def test_a_sessions_statistics_agree(session):
    with tf.Graph().as_default():
        weight, mean = v1.Variable(1.0), v1.Variable(0.0, trainable=False, name="norm/moving_mean")
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, mean.assign_add(session.rank))
        step = DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1)).minimize(weight * weight)
        with v1.Session() as run:
            run.run(v1.global_variables_initializer())
            run.run([step, v1.get_collection(v1.GraphKeys.UPDATE_OPS)])
            step.run()
            assert_same(run.run([weight, mean]), [0.64, 2])


def test_two_optimizers_in_one_run_of_a_session_need_an_order():
    with tf.Graph().as_default():
        a, b = v1.Variable(1.0), v1.Variable(1.0)

        def minimize(weight):
            return DistributedOptimizer(v1.train.GradientDescentOptimizer(0.25)).minimize(
                weight * weight, var_list=[weight]
            )

        first, unordered = minimize(a), minimize(b)
        with tf.control_dependencies([first]):
            ordered = minimize(b)
        with v1.Session() as run:
            run.run(v1.global_variables_initializer())
            with pytest.raises(poseidon.Error, match="would exchange at once"):
                run.run([first, unordered])
            run.run([first, ordered])
            run.run(unordered)
            assert run.run([a, b]) == [0.5, 0.25]


def test_a_step_that_raises_on_one_worker_raises_on_all_and_training_goes_on(session):
    first, second = tf.Variable(tf.ones((200, 200))), tf.Variable(tf.ones((200, 200)))
    optimizer = DistributedOptimizer(keras.optimizers.SGD(0.1))

    @tf.custom_gradient
    def checked(x, poison):
        return tf.identity(x), lambda dy: (tf.raw_ops.EnsureShape(input=dy[: 2 - poison], shape=(2, 200)), None)

    @tf.function
    def step(poison):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(checked(tf.ones((2, 200)) @ first, poison) @ second)
        optimizer.apply(tape.gradient(loss, [first, second]), [first, second])

    step(tf.constant(0))
    before = first.numpy()
    with pytest.raises(
        tf.errors.OpError, match="not compatible" if session.rank == 1 else "backward raised on worker 1"
    ):
        step(tf.constant(int(session.rank == 1)))
    assert_same([first.numpy()], [before])
    step(tf.constant(0))
    assert_equal_on_all_workers([first.numpy()])
    assert not np.array_equal(first.numpy(), before)


@pytest.mark.three_workers
def test_the_collectives_take_tensors(session):
    total = session.allreduce(tf.constant([session.rank], tf.bfloat16))
    assert (tf.is_tensor(total), total.dtype, float(total[0])) == (True, tf.bfloat16, 3)
    assert session.allgather(tf.Variable(session.rank)).numpy().tolist() == [0, 1, 2]


def test_only_an_optimizer_is_taken():
    for wrong in ("adam", keras.optimizers.SGD, text_model()):
        with pytest.raises(poseidon.Error, match="takes an optimizer"):
            DistributedOptimizer(wrong)


def test_what_would_skip_or_repeat_an_exchange_is_refused():
    inner = DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
    with pytest.raises(poseidon.Error, match="outside"):
        v1.mixed_precision.MixedPrecisionLossScaleOptimizer(inner, "dynamic")
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope(), pytest.raises(poseidon.Error, match="strategy"):
        inner.apply_gradients([(tf.ones(()), tf.Variable(1.0))])
