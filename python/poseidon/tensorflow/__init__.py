"""Poseidon for TensorFlow and Keras: `DistributedOptimizer` makes an optimizer apply the workers' mean gradient."""

import keras

# Earlier ones shuffle in an order that a resume cannot repeat, and differ in the private calls that are wrapped here.
if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
    raise ImportError(f"Poseidon needs Keras 3.16 or later, and this is {keras.__version__}: `pip install -U keras`")

from poseidon.tensorflow import _fit, _lineage, _preprocessing
from poseidon.tensorflow._checkpoint import Checkpoint
from poseidon.tensorflow._optimizer import DistributedOptimizer

__all__ = ["Checkpoint", "DistributedOptimizer"]

# A script that resumes from a file may never call DistributedOptimizer, and `adapt` comes before it.
if keras.backend.backend() == "tensorflow":
    _fit.install()
    _lineage.install()
    _preprocessing.install()
