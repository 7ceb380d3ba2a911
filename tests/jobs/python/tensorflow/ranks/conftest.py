"""These tests run on every worker of a job at once. ../test_ranks.py starts that job, once for each scheme."""

import gc
import os

import keras
import pytest
import tensorflow as tf

import poseidon
from poseidon.tensorflow._weights import first_call


def pytest_configure(config):
    config.scheme = os.environ.get("POSEIDON_SCHEME", "auto")
    config.addinivalue_line("markers", "three_workers: the others run on two, since each worker traces for itself")
    # An iterator that the collector frees late may wait for its autotuning thread to wake, which takes up to a minute.
    untuned = tf.data.Options()
    untuned.autotune.enabled = False
    untuned.experimental_optimization.apply_default_optimizations = False
    tf.data.Dataset._apply_debug_options = lambda dataset: dataset.with_options(untuned)


def pytest_collection_finish():
    gc.freeze()  # Or every collection walks through the whole framework.
    gc.enable()


def pytest_collection_modifyitems(config, items):
    if config.scheme == "sfb":
        has_three = poseidon.init().size == 3
        items[:] = [item for item in items if bool(item.get_closest_marker("three_workers")) == has_three]


@pytest.fixture(autouse=True)
def session():
    session = poseidon.init()
    assert session.size > 1
    yield session
    keras.mixed_precision.set_global_policy("float32")
    first_call.unused_optimizers.clear()  # Or a later reference, on the chief alone, would wait for the others.


@pytest.fixture(autouse=True, scope="module")
def forget_earlier_files():
    """The collector, and the adapter's searches for models, would walk through all that they have left."""
    gc.collect()
    gc.freeze()
