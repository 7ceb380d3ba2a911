"""Follows how many factor rows a layer has in a step, and says when the plan is out of date."""

import statistics
from collections import deque

_PATIENCE_STEPS = 8
_TOLERATED_RATIO = 1.5


class RowHistory:
    def __init__(self) -> None:
        self._planned = 0
        self._recent: deque[int] = deque(maxlen=_PATIENCE_STEPS)

    def note(self, rows: int) -> None:
        """For each step in which the layer had a gradient. 0 means that factors could not carry it."""
        self._recent.append(rows)

    @property
    def has_changed(self) -> bool:
        """Whether the count has left the planned one for good, and not for an epoch's last batch."""
        return len(self._recent) == _PATIENCE_STEPS and all(
            max(rows, self._planned) > _TOLERATED_RATIO * min(rows, self._planned) for rows in self._recent
        )

    def plan(self) -> int:
        """The count for a new plan."""
        if self._recent:
            self._planned = statistics.median_low(self._recent)
        return self._planned
