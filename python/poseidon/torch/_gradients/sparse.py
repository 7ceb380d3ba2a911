"""A sparse gradient travels as its rows under every scheme, since an optimizer such as SparseAdam needs it sparse.

The rows are gathered and added in host memory, so that every worker adds them in one order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from poseidon._communicator import Communicator
from poseidon._gather import gather
from poseidon.torch._base.tensors import as_bytes, packed

Extent = tuple[int, int]
"""The number of sparse dimensions, and of entries."""


def extent_of(coalesced: Tensor) -> Extent:
    return coalesced.sparse_dim(), coalesced.indices().shape[1]


def _gather(comm: Communicator, mine: Tensor, counts: Sequence[int]) -> Tensor:
    """Along the first axis, on which the workers have `counts` entries."""
    row_bytes = mine.shape[1:].numel() * mine.element_size()
    found = gather(comm, as_bytes(packed(mine).cpu()).numpy(), [count * row_bytes for count in counts])
    return torch.from_numpy(found).view(mine.dtype).view(sum(counts), *mine.shape[1:]) if len(found) else mine.cpu()


def sparse_mean(
    comm: Communicator, like: Tensor, mine: Tensor | None, extents: Sequence[Extent | None], weights: Sequence[int]
) -> Tensor:
    """`mine` is coalesced, and so is the result."""
    dimensions = next(extent[0] for extent in extents if extent)
    counts = [extent[1] if extent and weight else 0 for extent, weight in zip(extents, weights, strict=True)]
    if mine is None or not weights[comm.rank]:
        indices, values = (
            like.new_empty((0, dimensions), dtype=torch.int64),
            like.new_empty((0, *like.shape[dimensions:])),
        )
    else:
        indices, values = mine.indices().t(), mine.values() / (sum(weights) / weights[comm.rank])
    indices, values = _gather(comm, indices, counts), _gather(comm, values, counts)
    mean = torch.sparse_coo_tensor(indices.t(), values, like.shape, device="cpu", check_invariants=False)
    return mean.coalesce().to(like.device)
