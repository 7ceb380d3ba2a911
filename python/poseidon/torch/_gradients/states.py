"""The states through which a parameter's gradient passes in one backward. slot.py explains the *base*."""

import dataclasses
import enum
import itertools

from torch import Tensor

from poseidon.torch._gradients.accumulation import Factors


class Progress(enum.Enum):
    """Of one backward's gradient."""

    COLLECTING = enum.auto()
    SENT = enum.auto()
    """A part that comes now needs a round of its own."""
    SENT_WITH_BASE = enum.auto()
    """So the mean takes the base's place, and is not added to it."""


class Accumulator(enum.Enum):
    """What autograd's node for `.grad` is doing."""

    IDLE = enum.auto()
    UNDISTURBED = enum.auto()
    """It adds to the base what the first hook has left it, which is nothing in a backward that synchronises."""
    DIVERTED = enum.auto()
    """The base is hidden, so that `.grad` gets the new part alone, as the user's hooks leave it."""


# Looking a member up takes as long as a call.
IDLE, UNDISTURBED, DIVERTED = Accumulator
COLLECTING, SENT, SENT_WITH_BASE = Progress


@dataclasses.dataclass(slots=True)
class Pending:
    """What one backward has brought, from its first part until `.grad` has the mean."""

    progress: Progress = COLLECTING
    dense: Tensor | None = None
    factors: Factors = ()
    sparse: Tensor | None = None
    """These three have not left yet."""
    graph: Tensor | None = None
    """This worker's gradient, if it has a graph of its own."""
    parts: int = 0
    arrivals: int = 0
    """At the accumulator. Reentrant checkpoints that share a weight make several."""
    buffer: Tensor | None = None
    """The last one that was given to the runtime."""
    mean: Tensor | None = None
    sparse_mean: Tensor | None = None

    def dense_tensors(self) -> list[Tensor]:
        held = self.dense, self.buffer, self.mean, *itertools.chain(*self.factors)
        return [each for each in held if each is not None]
