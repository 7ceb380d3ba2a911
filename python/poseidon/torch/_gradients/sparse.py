"""Between a sparse gradient and the rows that the runtime takes: each entry's place as one number, and its values."""

from collections.abc import Callable

import torch
from torch import Tensor

from poseidon.torch._base.tensors import real


def _as_matrix(values: Tensor) -> Tensor:
    return real(values).reshape(len(values), real(values).shape[1:].numel())


def rows_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The places and the values, without repeats."""
    sparse = sparse.coalesce()
    places = sparse.indices().new_zeros(len(sparse.values()))
    for extent, indices in zip(sparse.shape, sparse.indices(), strict=False):
        places = places * extent + indices
    return places, _as_matrix(sparse.values().contiguous())


def from_rows(like: Tensor, sparse_dims: int, count: int, fill: Callable[[Tensor, Tensor], None]) -> Tensor:
    """`like` has the gradient's shape, type and device. `fill` writes the places and the values."""
    places, values = like.new_empty(count, dtype=torch.int64), like.new_empty((count, *like.shape[sparse_dims:]))
    fill(places, _as_matrix(values))
    indices = places.new_empty((sparse_dims, count))
    for dim in reversed(range(sparse_dims)):
        places, indices[dim] = places // like.shape[dim], places % like.shape[dim]
    return torch.sparse_coo_tensor(indices, values, like.shape, device=values.device, check_invariants=False)
