"""Makes the workers' tensors equal, and sends only those that are not."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints, differing
from poseidon.torch._base.tensors import as_bytes, checksums, export, packed, type_name

_SMALL_BYTES = 64 << 10


def form_of(tensor: Tensor) -> str:
    return f"{type_name(tensor.dtype)} {list(tensor.shape)}{' on a GPU' * tensor.is_cuda}"


def fingerprints_of(tensors: Mapping[str, Tensor]) -> Fingerprints:
    values = list(tensors.values())
    return dict(zip(tensors, zip(map(form_of, values), checksums(values), strict=True), strict=True))


def _broadcast(comm: Communicator, root: int, contiguous: Tensor) -> None:
    on_host = contiguous.cpu()
    comm.native.broadcast(export(as_bytes(on_host)), root)
    if on_host is not contiguous and comm.rank != root:
        contiguous.copy_(on_host)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Out of autograd's sight."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # It may be expanded.
    tensor.data[once].copy_(values[once])


@torch.no_grad()
def copy_from(comm: Communicator, root: int, tensors: Sequence[Tensor]) -> None:
    values = [packed(tensor) for tensor in tensors]
    for is_cuda in (False, True):
        if small := [as_bytes(each) for each in values if each.nbytes < _SMALL_BYTES and each.is_cuda == is_cuda]:
            together = torch.cat(small)
            _broadcast(comm, root, together)
            torch._foreach_copy_(small, together.split([len(each) for each in small]))  # type: ignore[no-untyped-call]
    for tensor, each in zip(tensors, values, strict=True):
        if each.nbytes >= _SMALL_BYTES:
            _broadcast(comm, root, each)
        if each.data_ptr() != tensor.data_ptr() and comm.rank != root:
            overwrite(tensor, each)


def make_equal(comm: Communicator, root: int, tensors: Mapping[str, Tensor], call: str) -> list[Fingerprints]:
    """Returns each worker's fingerprints from before."""
    everyones = comm.allgather(call, fingerprints_of(tensors))
    copy_from(comm, root, [tensors[name] for name in differing(everyones)])
    return everyones
