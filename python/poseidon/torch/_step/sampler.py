"""A few of a model's weights, which the workers compare in every step to notice early that their replicas drift."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poseidon.torch._base.tensors import checksum, sample_of


class Sampler:
    def __init__(self) -> None:
        self._download: tuple[Tensor, torch.Event] | None = None

    def take(self, tensors: Sequence[Tensor], turn: int) -> int:
        """The sample's checksum. From a GPU it comes one call late, so that nobody waits for it."""
        values = sample_of(tensors, turn)
        if not values.is_cuda:
            return checksum(values)
        earlier = self._download
        self._download = values.to("cpu", non_blocking=True), torch.cuda.current_stream(values.device).record_event()
        if earlier is None:
            return 0
        earlier[1].synchronize()
        return checksum(earlier[0])
