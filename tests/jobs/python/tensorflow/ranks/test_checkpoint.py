"""Each worker has a folder of its own here, so the chief's has the files, and the next one's their copies."""

import contextlib
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_reference import assert_equal_on_all_workers

import poseidon
from poseidon.tensorflow import Checkpoint, DistributedOptimizer


def fit(folder, epochs, seed=0, width=500):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(width, name="a"), layers.Dense(1, name="b")], name="m")
    model.compile(DistributedOptimizer(keras.optimizers.Adam()), "mse")
    x = np.random.default_rng(poseidon.init().rank).normal(size=(8, 4)).astype("float32")
    model.fit(x, x.sum(1), 4, epochs, verbose=0, shuffle=False, callbacks=[Checkpoint(folder)])
    return np.concatenate([each.ravel() for each in model.get_weights()])


def test_a_resumed_fit_equals_the_uninterrupted_one(tmp_path, session):
    whole = fit(tmp_path / "whole", 3)
    fit(tmp_path / "parts", 1)
    np.testing.assert_array_equal(fit(tmp_path / "parts", 3, seed=1), whole)
    assert session.global_step == 6
    with pytest.raises(poseidon.Error, match="another model"):
        fit(tmp_path / "parts", 4, width=3)


def test_a_stored_file_of_format_1_resumes(tmp_path):
    """It has one such epoch, from a weight of 1."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(9.0, momentum=0.5), "mse")
    folder = shutil.copytree(Path(__file__).parents[3] / "checkpoints/format1/keras", tmp_path / "saved")
    model.fit(np.ones((1, 1)), np.zeros(1), epochs=2, verbose=0, callbacks=[Checkpoint(folder)])
    assert model.get_weights()[0].tolist() == [[0]]


def test_an_early_stop_is_final_and_a_second_fit_trains_on(tmp_path, session):
    def start():
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
        model.compile(DistributedOptimizer(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0)), "mse")
        checkpoint = Checkpoint(tmp_path)
        callbacks = [keras.callbacks.LambdaCallback(lambda *_: setattr(model, "stop_training", True)), checkpoint]
        return lambda: model.fit(np.ones((1, 1)), np.zeros(1), epochs=5, verbose=0, callbacks=callbacks).epoch

    assert (start()(), session.global_step) == ([0], 1)
    fit_again = start()
    assert (fit_again(), fit_again(), session.global_step) == ([], [0], 2)


RANK = poseidon.init().rank


class Crash(keras.callbacks.Callback):
    """Before a batch, on all workers, which must all have it."""

    def __init__(self, epoch, batch):
        super().__init__()
        self.place = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.place:
            raise InterruptedError


class Counter(layers.Layer):
    """Notes the samples that this worker trains on, and adds up their numbers in a metric."""

    def build(self, shape):
        self.counts = keras.metrics.Sum("samples")
        vars(self)["seen"] = []

    def call(self, x, training=False):
        if training:
            tf.numpy_function(lambda ids: self.seen.extend(ids.astype(int).tolist()) or True, [x[:, 0]], tf.bool)
            self.counts.update_state(x[:, 0])
        return x / 10


def samples(count=12):
    x = np.stack([np.arange(count), np.full(count, RANK)], 1).astype("float32")
    return x, x[:, :1] / 10


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order, self.generator = np.random.permutation(12), np.random.default_rng(np.random.randint(99))

    def __len__(self):
        return 6

    def on_epoch_end(self):
        np.random.shuffle(self.order)
        self.generator.shuffle(self.order)

    def __getitem__(self, index):
        return tuple(each[self.order[2 * index : 2 * index + 2]] for each in samples())


def generated():
    while True:
        for start in range(0, 10, 2):
            yield tuple(each[start : start + 2] for each in samples())


def dataset():
    return tf.data.Dataset.from_tensor_slices(samples())


SOURCES = {
    "arrays": lambda: {"x": samples()[0], "y": samples()[1], "batch_size": 2, "shuffle": True},
    "dataset": lambda: {"x": dataset().shuffle(12, seed=RANK).batch(2).filter(lambda *_: True)},
    "endless": lambda: {"x": dataset().shuffle(5, seed=RANK).repeat().batch(2), "steps_per_epoch": 4},
    "generator": lambda: {"x": generated(), "steps_per_epoch": 4},
    "py_dataset": lambda: {"x": Batches(), "shuffle": True},
}


def train(folder, arguments, *callbacks, seed=0, epochs=3, **options):
    """Returns the samples that it trained on, and unless it crashed, all that it ended with."""
    keras.utils.set_random_seed((seed or 0) + RANK)
    tf.random.set_seed(None if seed is None else 0)
    counter = Counter()
    model = keras.Sequential([keras.Input((2,)), counter, layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(DistributedOptimizer(keras.optimizers.SGD(0.1, 0.5)), "mse", metrics=["mae"], **options)
    callbacks = [Checkpoint(folder, 0), keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2), *callbacks]
    try:
        logs = model.fit(**({"shuffle": False} | arguments()), epochs=epochs, verbose=0, callbacks=callbacks).history
    except InterruptedError:
        return counter.seen[:], None
    return counter.seen[:], ([each.tolist() for each in model.get_weights()], {k: v[-2:] for k, v in logs.items()})


@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_goes_on_with_the_next_batch(tmp_path, source):
    """The second run has other seeds, and must get the first one's."""
    options = {"steps_per_execution": 2} if source == "endless" else {"run_eagerly": source != "arrays"}
    seen, result = train(tmp_path / "whole", SOURCES[source], **options)
    first, _ = train(tmp_path / "parts", SOURCES[source], Crash(1, 2), **options)
    second, resumed = train(tmp_path / "parts", SOURCES[source], seed=7, **options)
    assert (first + second, resumed) == (seen, result)


def test_a_dataset_that_is_shuffled_without_a_seed_resumes(tmp_path):
    def arguments():
        return {"x": dataset().shuffle(12).batch(2)}

    first, _ = train(tmp_path / "a", arguments, Crash(0, 3), seed=None, run_eagerly=True)
    second, _ = train(tmp_path / "a", arguments, seed=None, epochs=1, run_eagerly=True)
    assert sorted(first + second) == list(range(12))


def in_own_order(seed):
    generator = np.random.default_rng(seed)
    while True:
        for indices in generator.permutation(12).reshape(6, 2):
            yield tuple(each[indices] for each in samples())


def from_generator(batches):
    return tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((2, 2)), tf.TensorSpec((2, 1))))


UNREPEATABLE = {
    "generator": lambda run: {"x": in_own_order(run), "steps_per_epoch": 6},
    "unsavable": lambda _: {"x": from_generator(lambda: in_own_order(0)).take(6).shuffle(2)},
    "on_one_worker": lambda run: (
        {"x": in_own_order(run), "steps_per_epoch": 6} if RANK == 1 else {"x": dataset().shuffle(12).batch(2)}
    ),
}


@pytest.mark.parametrize("source", UNREPEATABLE)
def test_an_order_that_does_not_repeat_goes_back_to_the_start_of_the_epoch(tmp_path, source):
    def run(number, *callbacks):
        model, seen = one_weight(0.0), []
        step = model.train_step
        model.train_step = lambda data: seen.extend(data[0][:, 0].numpy()) or step((data[1], data[1]))
        count = keras.callbacks.LambdaCallback(lambda *_: model.optimizer.learning_rate.assign_add(1))
        callbacks = [count, Checkpoint(tmp_path, 0), *callbacks]
        with contextlib.suppress(InterruptedError):
            model.fit(**UNREPEATABLE[source](number), epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return sorted(seen), int(model.optimizer.iterations), float(model.optimizer.learning_rate)

    tf.random.set_seed(None)
    run(0, Crash(1, 3))
    assert run(1) == (list(range(12)), 12, 2)


def test_batches_that_are_augmented_without_a_seed_are_known_by_their_labels(tmp_path):
    def batches():
        for labels in np.arange(48, dtype="float32").reshape(3, 16, 1):
            yield np.random.default_rng().random((16, 1), "float32"), labels

    def run(*callbacks):
        seen = []
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
        one_weight().fit(batches(), shuffle=False, verbose=0, callbacks=[note, Checkpoint(tmp_path, 0), *callbacks])
        return seen

    with pytest.raises(InterruptedError):
        run(Crash(0, 2))
    assert run() == [2]


def test_what_the_chiefs_callback_does_after_the_last_epoch_is_saved(tmp_path):
    model = one_weight()
    slow_down = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.optimizer.learning_rate.assign(0.125))
    halve(model, 1, *[slow_down] * (RANK == 0), Checkpoint(tmp_path))
    model = one_weight()
    halve(model, 2, Checkpoint(tmp_path))
    assert model.get_weights()[0].tolist() == [[0.5 * 0.75]]


@pytest.mark.three_workers
def test_a_save_and_a_resume_while_other_workers_have_run_out_of_batches(tmp_path):
    """Only the last worker has more than two. Its callback ends the fit, which does not end the run."""

    def arguments():
        x, y = samples(12 if RANK == 2 else 4)
        return {"x": x, "y": y, "batch_size": 2}

    class Pause(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 3

    _, result = train(tmp_path / "whole", arguments, epochs=2, run_eagerly=True)
    train(tmp_path / "parts", arguments, Pause(), epochs=2, run_eagerly=True)
    assert train(tmp_path / "parts", arguments, seed=7, epochs=2, run_eagerly=True)[1] == result


def test_other_batches_go_back_to_the_start_of_the_epoch(tmp_path, capfd):
    def larger():
        return SOURCES["arrays"]() | {"batch_size": 3}

    train(tmp_path / "clean", SOURCES["arrays"], epochs=1, run_eagerly=True)
    expected = train(tmp_path / "clean", larger, seed=7, run_eagerly=True)[0]
    train(tmp_path / "cut", SOURCES["arrays"], Crash(1, 2), run_eagerly=True)
    assert train(tmp_path / "cut", larger, seed=7, run_eagerly=True)[0] == expected
    assert ("goes back to the weights of that epoch's start" in capfd.readouterr().err) == (RANK == 0)


def one_weight(rate=0.25):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(DistributedOptimizer(keras.optimizers.SGD(rate)), "mse", run_eagerly=True)
    return model


def halve(model, epochs, *callbacks, batches=1, **options):
    x = np.ones((batches, 1), "float32")
    return model.fit(x, 0 * x, 1, epochs, 0, list(callbacks), **options).epoch


def test_a_stored_file_from_within_an_epoch_of_two_workers_resumes_at_that_epochs_start(tmp_path):
    """It has a batch of the second epoch. Each of the two in an epoch halves the weight."""
    folder = shutil.copytree(Path(__file__).parents[3] / "checkpoints/format2/keras", tmp_path / "saved")
    model = one_weight(9.0)
    assert (halve(model, 2, Checkpoint(folder), batches=2), model.get_weights()[0].tolist()) == ([1], [[1 / 16]])


@pytest.mark.parametrize("batches", [1, 3])
def test_a_run_that_diverges_is_not_done_and_keeps_its_good_checkpoints(tmp_path, batches):
    def poison(epoch, logs):
        if epoch == 2:
            model.set_weights([np.full((1, 1), np.nan)])

    callbacks = [keras.callbacks.LambdaCallback(poison), Checkpoint(tmp_path, 0, keep=1)]
    model = one_weight()
    assert halve(model, 4, *callbacks, keras.callbacks.TerminateOnNaN(), batches=batches) == [0, 1, 2]
    model = one_weight()
    with pytest.raises(poseidon.SaveFailed, match="not finite"):
        halve(model, 4, callbacks[0], Checkpoint(tmp_path, 0, keep=1), batches=batches)
    model = one_weight()
    assert halve(model, 4, Checkpoint(tmp_path), batches=batches) == [2, 3]
    assert model.get_weights()[0].tolist() == [[0.5 ** (4 * batches)]]


def test_early_stopping_remembers_its_best_weights(tmp_path):
    def fit(*more):
        model, stop = one_weight(), keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        validation = (np.ones((1, 1)), np.ones((1, 1)))
        epochs = halve(model, 9, Checkpoint(tmp_path), *[stop] * (RANK == 0), *more, validation_data=validation)
        return epochs, model.get_weights()[0].tolist()

    with pytest.raises(InterruptedError):
        fit(Crash(2, 0))
    assert [fit(), fit()] == [([2, 3], [[0.5]]), ([], [[0.5]])]


def test_a_restart_resumes_the_fit_that_saved(tmp_path):
    model, checkpoint = one_weight(), Checkpoint(tmp_path)
    halve(model, 3, checkpoint)
    with pytest.raises(InterruptedError):
        halve(model, 2, checkpoint, Crash(1, 0))
    model, checkpoint = one_weight(), Checkpoint(tmp_path)
    assert [halve(model, 3, checkpoint), halve(model, 2, checkpoint)] == [[], [1]]
    assert model.get_weights()[0].tolist() == [[1 / 32]]


def test_an_optimizer_that_a_step_holds_resumes_too(tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.value, self.built = self.add_weight((), "ones"), True
            self.own = DistributedOptimizer(keras.optimizers.SGD(0.25, 0.5))
            self.compile(run_eagerly=True)

        def train_step(self, data):
            self.own.apply([self.value * 1], [self.value])
            return {"value": self.value * 1}

    whole, resumed = Own(), Own()
    halve(whole, 3)
    halve(Own(), 1, Checkpoint(tmp_path))
    halve(resumed, 3, Checkpoint(tmp_path))
    assert_equal_on_all_workers(resumed.get_weights())
    assert resumed.get_weights() == whole.get_weights()


def test_a_request_to_stop_saves_at_once_and_ends_the_program(tmp_path, monkeypatch):
    """The chief has run out of batches by then."""
    model, batches = one_weight(), 1 + 2 * bool(RANK)
    monkeypatch.setattr(poseidon.Session, "should_stop", property(lambda _: int(model.optimizer.iterations) == 2))
    with pytest.raises(SystemExit, match="0"):
        halve(model, 2, Checkpoint(tmp_path), batches=batches)
    monkeypatch.undo()
    model = one_weight()
    assert halve(model, 2, Checkpoint(tmp_path), batches=batches) == [0, 1]
    assert model.get_weights()[0].tolist() == [[1 / 64]]
