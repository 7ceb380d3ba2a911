"""The choice of a GPU, against stand-ins for TensorFlow's list of them, and the oldest Keras."""

import importlib

import keras
import pytest
import tensorflow as tf

import poseidon.tensorflow
from poseidon import _start


@pytest.fixture
def config(monkeypatch):
    state = {"all": [], "visible": [], "grows": []}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: state["all"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: state["visible"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpu, kind: state.update(visible=[gpu]))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, grows: state["grows"].append(gpu))
    return state


@pytest.mark.parametrize(("gpus", "shares"), [(["a", "b", "c", "d"], False), (["a"], True)])
def test_each_worker_sees_the_gpu_of_its_local_rank(config, gpus, shares):
    config.update(all=gpus, visible=gpus)
    _start.offer_gpu()
    own = gpus[poseidon.init().local_rank % len(gpus)]
    assert (config["visible"], config["grows"]) == ([own], [own] * shares)


def test_the_scripts_own_choice_of_gpus_stands(config):
    config.update(all=["a", "b", "c"], visible=["b", "c"])
    _start.offer_gpu()
    assert config["visible"] == ["b", "c"]


def test_an_old_keras_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.4.1")
    with pytest.raises(ImportError, match=r"Keras 3\.5 or later, and this is 3\.4\.1"):
        importlib.reload(poseidon.tensorflow)
