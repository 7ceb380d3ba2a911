"""How much this worker's loss weighs in a step."""

import operator

from poseidon._native import Error


class SampleCount:
    def __init__(self) -> None:
        self.count: int | None = None
        """None means that all workers weigh the same."""
        self._is_fixed = False
        self._stated_by: int | None = None

    @property
    def weight(self) -> int:
        return 1 if self.count is None else self.count

    def state(self, count: int | None, model: int, accumulates: bool) -> None:
        """`model` is the identity of the model that is told. `accumulates` says that the step has gradients already."""
        count = None if count is None else operator.index(count)
        if count is not None and count < 0:
            raise Error(f"a worker cannot have {count} samples")
        if count != self.count and (self._stated_by not in (None, model) or (self._is_fixed and accumulates)):
            raise Error(
                f"this step's count of samples is {self.count} already, and cannot become {count}. A step has one "
                "count, for all its models and accumulated batches: state it before the step's first backward"
            )
        self.count = count
        self._is_fixed |= count is not None
        self._stated_by = None if count is None else model

    def use(self) -> int | None:
        """For a gradient that depends on the count before the step's exchange does."""
        self._is_fixed = True
        return self.count

    def end_step(self) -> None:
        self._is_fixed, self._stated_by = False, None
