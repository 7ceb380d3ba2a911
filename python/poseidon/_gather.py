"""An allgather of unequal amounts, for the rows of sparse gradients."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from poseidon._communicator import Communicator


def gather(comm: Communicator, mine: NDArray[np.uint8], sizes_bytes: Sequence[int]) -> NDArray[np.uint8]:
    """The workers' bytes, one's after another's."""
    everyones = np.empty((len(sizes_bytes), max(sizes_bytes)), np.uint8)
    padded = everyones[comm.rank]
    padded[: len(mine)], padded[len(mine) :] = mine, 0
    comm.native.allgather(padded, everyones)
    return np.concatenate([theirs[:size] for theirs, size in zip(everyones, sizes_bytes, strict=True)])
