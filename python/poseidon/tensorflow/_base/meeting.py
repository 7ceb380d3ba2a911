"""Where the workers meet, at points that not all of them need reach.

Each says which *stage* it has come to. Those at the earliest one go on, and the others ask again. So a worker that has
run out of data, or that traces a function again, never leaves the others waiting.
"""

import enum
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from poseidon._native import Error
from poseidon._start import communicator


class Stage(enum.IntEnum):
    start = enum.auto()
    changes = enum.auto()
    weights = enum.auto()
    batch = enum.auto()
    gradients = enum.auto()
    logs = enum.auto()
    checkpoint = enum.auto()
    end_of_epoch = enum.auto()


class Shadowed(Protocol):
    def shadow(self, words: Mapping[int, Any]) -> None: ...


exchanges: weakref.WeakValueDictionary[int, Shadowed] = weakref.WeakValueDictionary()
"""By the numbers that their steps' words carry."""
savers: dict[int, Callable[[set[Any]], None]] = {}
"""Those of the checkpoints in use. Each takes the reasons that the workers give for a save."""


def meet(stage: Stage, word: Any) -> dict[int, Any]:
    """Returns the words of the workers that are at this stage. Until then, it takes part in the others' steps."""
    comm = communicator()
    comm.settled()
    while True:
        everyones = comm.allgather("a step of DistributedOptimizer", (int(stage), word))
        earliest = min(theirs for theirs, _ in everyones)
        words = {worker: said for worker, (theirs, said) in enumerate(everyones) if theirs == earliest}
        if earliest == stage:
            return words
        if earliest == Stage.gradients:
            trainer, said = next(iter(words.items()))
            if said["number"] not in exchanges:
                raise Error(f"{comm.native.worker_name(trainer)} trains, but this worker has not had a single batch")
            exchanges[said["number"]].shadow(words)
        elif earliest == Stage.checkpoint:
            number, _ = next(iter(words.values()))
            if number not in savers:
                raise Error(f"{comm.native.worker_name(next(iter(words)))} has a Checkpoint, so every worker needs one")
            savers[number]({reason for _, reason in words.values()})
