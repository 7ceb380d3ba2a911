"""All that the adapter asks of `torch.cuda`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from poseidon import _native
from poseidon._native import Error

Inputs = TypeVar("Inputs")


def index_of(tensor: Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def common_index(tensors: Mapping[str, Tensor]) -> int | None:
    names = {index_of(tensor): name for name, tensor in tensors.items()}
    if len(names) > 1:
        first, second, *_ = (f"'{name}' is on {tensors[name].device}" for name in names.values())
        raise Error(f"{first} and {second}, but a model trains on one device; wrap its parts separately")
    return next(iter(names), None)


def current_stream(gpu: int) -> Any:
    return torch.cuda.current_stream(gpu)


def stream_handle(gpu: int | None) -> int | None:
    """It takes a fiftieth of the time of `current_stream`."""
    return None if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)


def make_room() -> None:
    """PyTorch gives its cache back only when an allocation of its own fails. From now on, one of Poseidon's counts."""
    torch.cuda.empty_cache()
    _native.empty_torchs_cache_when_full()


def allows_tf32() -> bool:
    """Since PyTorch 2.9, the older flag raises if the newer setting has been used."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def take(local_rank: int) -> None:
    """Makes "cuda" mean the GPU of the local rank, once the program starts CUDA. If it has, its choice stands."""
    if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda._lazy_call(lambda: torch.cuda.set_device(local_rank % torch.cuda.device_count()))  # type: ignore[no-untyped-call]


def moved(inputs: Inputs, device: torch.device) -> Inputs:
    def is_movable(value: object) -> bool:
        return isinstance(value, Tensor | PackedSequence)

    result: Inputs = tree_map(lambda each: each.to(device) if is_movable(each) else each, inputs, is_leaf=is_movable)
    return result


class Streams:
    """Orders one parameter's work. Its layer, its accumulator and the end of backward may each have a stream."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self._last: Any = None
        self._handle: int | None = None

    def enter(self, held: Callable[[], Iterable[Tensor]]) -> int | None:
        """Lets the current stream, whose handle it returns, use the tensors that earlier ones have made."""
        assert self.gpu is not None
        if (handle := stream_handle(self.gpu)) != self._handle:
            last, self._last, self._handle = self._last, current_stream(self.gpu), handle
            if last is not None:
                self._last.wait_stream(last)
                for tensor in held():
                    tensor.record_stream(self._last)  # Or the allocator would hand it out as soon as it is dropped.
        return handle
