"""The points at which the workers meet, of which not every worker need reach each.

A meeting is a roll call, in which each worker names its *stage*. Those at the earliest stage go on, and the others ask
again. So a worker that has run out of data, or that traces a function again, never leaves the others waiting.
"""

import enum
from collections.abc import Callable
from typing import Any

from poseidon._native import Error
from poseidon._replica import END_OF_BACKWARD, RollCall, roll_calls
from poseidon._start import communicator

UNEVEN = "If the workers' data is uneven, use `model.fit`, or give all the same number of steps"


class Stage(enum.IntEnum):
    start = END_OF_BACKWARD - 5
    changes = enum.auto()
    weights = enum.auto()
    batch = enum.auto()
    first_step = enum.auto()
    gradients = END_OF_BACKWARD
    own_step = enum.auto()  # In the place of `gradients`, while updates travel.
    logs = enum.auto()
    checkpoint = enum.auto()  # The message is a Checkpoint's number, and a reason to save or None.
    end_of_epoch = enum.auto()


savers: dict[int, Callable[[set[Any]], None]] = {}
"""By the numbers of the Checkpoints in use. Each takes the workers' reasons to save, also on a worker without data."""
stand_by: Callable[[], None] | None = None
"""Takes part in the others' own step."""
last_trainer: int | None = None
"""Set while some workers lag, because they have missed steps: a worker that took the last of those steps."""


def answer(stage: Stage, message: Any, **step: Any) -> RollCall:
    """Returns the roll call at which this worker may go on. Until then, it joins the others' steps and saves."""
    global last_trainer
    comm = communicator()
    comm.settled()
    for roll in roll_calls(comm, "a step of DistributedOptimizer", UNEVEN, stage, message, **step):
        messages = roll.notes_at(roll.stage)
        first = min(messages)
        if roll.stage in (Stage.gradients, Stage.own_step) and len(messages) < comm.size:
            last_trainer = first
        if roll.stage == Stage.own_step and comm.rank not in messages and stand_by:
            stand_by()
        elif roll.stage == Stage.checkpoint:
            number, _ = messages.get(comm.rank, messages[first])
            if number not in savers:
                raise Error(f"{comm.native.worker_name(first)} has a Checkpoint, so every worker needs one")
            savers[number]({reason for _, reason in messages.values()})
    return roll


def meet(stage: Stage, message: Any) -> dict[int, Any]:
    """Returns the messages of the workers that are at this stage."""
    return answer(stage, message).notes_at(stage)
