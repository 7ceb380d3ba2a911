"""What Keras is doing at this moment. The layers, losses and metrics that Keras calls are not told."""

from dataclasses import dataclass
from typing import Any

from poseidon._start import communicator


@dataclass
class Batch:
    samples: int
    all_samples: int | None = None
    """Of the combined batch. It is known once the workers have met in this step."""


@dataclass
class TrainStep:
    """The `train_step` of a `fit`, while it is being traced or run eagerly."""

    graph: Any
    is_own: bool
    """Whether its optimizers apply this worker's own gradients."""


@dataclass
class Context:
    model: Any = None
    """The replicated model whose `train_step` or `test_step` is being traced, or run eagerly."""
    batch: Batch | None = None
    """The batch that such a step is running on. A script may also run the step's trace by itself, without one."""
    train_step: TrainStep | None = None
    updates: Any = None
    """The `Updates` of the replicated model whose `fit` is running."""
    is_alone: bool = False
    """Within an `evaluate`, or the `fit` of a model that is not replicated."""
    is_building: bool = False
    """A layer is being called only to make its weights."""
    is_updating: bool = False
    """An optimizer or Poseidon is writing to variables, and not the script."""


now = Context()


def samples() -> int:
    """The weight of this worker's gradient: its batch's size in `fit`, and 1 in a loop of the user's."""
    return now.batch.samples if now.batch else 1


def exchanges_updates() -> bool:
    return now.updates is not None and bool(now.updates.is_on)


def has_own_optimizers() -> bool:
    """Whether the state of each worker's optimizers is its own."""
    return communicator().is_asynchronous or exchanges_updates()


def is_combined() -> bool:
    """Whether the caller is part of a step that the workers take together."""
    return now.model is not None and not now.is_alone and communicator().size > 1
