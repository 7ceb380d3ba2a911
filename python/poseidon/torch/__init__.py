"""Poseidon for PyTorch: `DataParallel` takes the place of `DistributedDataParallel`."""

from poseidon import _start
from poseidon.torch._checkpoint.checkpoint import Checkpoint
from poseidon.torch._checkpoint.sampler import ElasticSampler
from poseidon.torch._data_parallel import DataParallel
from poseidon.torch._gradients.layers import register_layer
from poseidon.torch._loaders import spare_loaders

__all__ = ["Checkpoint", "DataParallel", "ElasticSampler", "register_layer"]

_start.offer_gpu()
spare_loaders()
