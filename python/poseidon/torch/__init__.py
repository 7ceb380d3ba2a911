"""Poseidon for PyTorch: `DataParallel` takes the place of `DistributedDataParallel`."""

from poseidon.torch._data_parallel import DataParallel

__all__ = ["DataParallel"]
