"""Poseidon for TensorFlow and Keras: `DistributedOptimizer` makes an optimizer apply the workers' mean gradient."""

import keras

from poseidon.tensorflow import _fit
from poseidon.tensorflow._checkpoint.callback import Checkpoint
from poseidon.tensorflow._optimizer import DistributedOptimizer
from poseidon.tensorflow._weights import preprocessing, replicated

__all__ = ["Checkpoint", "DistributedOptimizer"]

# A script that resumes from a file may never call DistributedOptimizer, and `adapt` comes before it.
if keras.backend.backend() == "tensorflow":
    _fit.install()
    replicated.install()
    preprocessing.install()
