"""Poseidon for TensorFlow and Keras: `DistributedOptimizer` makes an optimizer apply the workers' mean gradient."""

import os

import keras

from poseidon import _start

# Earlier optimizers keep no count of their own steps, so a loop on `global_step` would never end.
if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 5):
    raise ImportError(f"Poseidon needs Keras 3.5 or later, and this is {keras.__version__}")

from poseidon.tensorflow import _fit
from poseidon.tensorflow._base import gpus
from poseidon.tensorflow._checkpoint.callback import Checkpoint
from poseidon.tensorflow._checkpoint.elastic import ElasticDataset
from poseidon.tensorflow._optimizer import DistributedOptimizer
from poseidon.tensorflow._weights import preprocessing, replicated

__all__ = ["Checkpoint", "DistributedOptimizer", "ElasticDataset"]

# The session may start only with the optimizer, when the model is on a GPU already. psd_run says the ranks before that.
gpus.take(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
_start.offer_gpu()

# A script that resumes from a file may never call DistributedOptimizer, and `adapt` comes before it.
if keras.backend.backend() == "tensorflow":
    _fit.install()
    replicated.install()
    preprocessing.install()
