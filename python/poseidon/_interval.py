"""When the next checkpoint is due."""

import time

from poseidon._communicator import Communicator

_CLOSE_ENOUGH = 0.95


class Interval:
    """All workers must save at one step, so the chief's clock counts. They ask it only a few times in an interval."""

    def __init__(self, comm: Communicator, step: int, steps: int | None, seconds: float) -> None:
        if steps is not None and steps < 1:
            raise ValueError(f"every_steps is {steps}, but must be at least 1")
        self._comm = comm
        self._steps = steps
        self._seconds = seconds
        self._first_step = step
        self.restart(step)

    def restart(self, step: int) -> None:
        if self._steps is None:
            self.next_look = step + max(1, (step - self._first_step) // 2)
            """The first step at which it may have passed."""
        else:
            self.next_look = (step // self._steps + 1) * self._steps
        self._first_step, self._start = step, time.monotonic()

    def has_passed(self, step: int) -> bool:
        """A collective, from `next_look` on."""
        if step < self.next_look or self._steps is not None:
            return step >= self.next_look
        self._comm.settled()
        passed_s = self._comm.allgather("a look at the time since the last checkpoint", time.monotonic() - self._start)[
            0
        ]
        self.next_look = step + max(1, int((step - self._first_step) * min(1, self._seconds / passed_s - 1)))
        return passed_s >= _CLOSE_ENOUGH * self._seconds
