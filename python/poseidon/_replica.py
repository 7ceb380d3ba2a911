"""What every adapter builds on to train synchronously: runtime/step/, in Python's terms.

An adapter gives each parameter a `Slot`, which adds the parts of its gradient to the model's `Replica` as they come. At
the end of backward, the adapter answers a roll call. The runtime then does the rest of the step, and calls the methods
below to fetch what it lacks and to hand back the means.
"""

import abc
import itertools
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from poseidon import _native
from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints
from poseidon._native import Error, FactorKind

END_OF_BACKWARD = 0
"""The stage at which a roll call ends a step. An adapter numbers its earlier stages below it, and later ones above."""

_keys = itertools.count()
_numbers = itertools.count()
replicas: "weakref.WeakValueDictionary[int, Replica]" = weakref.WeakValueDictionary()
"""By their numbers."""


class Slot(abc.ABC):
    """One parameter's gradient."""

    why_no_factors = ""
    """What the plan says if there are none."""
    stays_exact = False
    """Whatever the compression."""

    def __init__(self) -> None:
        self.key = next(_keys)
        self.scheme: str | None = None
        """None while the plan has no place for a dense gradient or for factors."""
        self.goes_by_factors: bool | None = None
        """Before the first plan, only a checkpoint can tell."""

    @abc.abstractmethod
    def describe(self) -> tuple[str, Sequence[int], FactorKind]:
        """The gradient's type and shape, and its kind of factors."""

    @abc.abstractmethod
    def add_empty(self) -> None:
        """Adds a part without values, whose buffer can take the others' mean."""

    @abc.abstractmethod
    def add_common(self) -> None:
        """Adds the common part, since the workers' have turned out to differ."""

    @abc.abstractmethod
    def receive(self, buffer: Any) -> None:
        """Takes back a buffer that holds the mean of one round's parts."""

    @abc.abstractmethod
    def receive_rows(self, sparse_dims: int, count: int) -> None:
        """Takes the mean of one round's sparse parts, by `copy_rows`."""


class Summary(NamedTuple):
    """What a worker knows of a model at the end of backward. runtime/step/replica.h explains the fields."""

    common: dict[int, int]
    starts_step: bool
    sample: int
    note: str
    stream: int | None


class Replica(_native.Replica):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.native)
        self.comm = comm
        self.number: int | None = None
        """The same on every worker."""
        self.slots_by_key: dict[int, Slot] = {}
        """The model's, and those that it has lost but the plan still has."""
        self._declared: dict[int, Slot] = {}

    def enrol(self) -> int:
        """Returns the model's number. Every worker enrols the same models in the same order."""
        if self.number is None:
            self.number = next(_numbers)
            replicas[self.number] = self
        return self.number

    def set_slots(self, slots: Mapping[str, Slot]) -> None:
        """In the order of forward, and by names that are the same on every worker."""
        self._declared = {slot.key: slot for slot in slots.values()}
        self.slots_by_key = {key: slot for key, slot in self.slots_by_key.items() if slot.scheme} | self._declared
        self.declare(
            [(slot.key, name, *slot.describe(), slot.why_no_factors, slot.stays_exact) for name, slot in slots.items()]
        )

    # The runtime calls these. runtime/step/replica.h says when.

    def add_parts(self, keys: Sequence[int], are_common: bool) -> None:
        for key in keys:
            slot = self.slots_by_key[key]
            (slot.add_common if are_common else slot.add_empty)()

    def follow_plan(self, schemes: Mapping[int, tuple[str, bool]]) -> None:
        for key, slot in self.slots_by_key.items():
            slot.scheme, slot.goes_by_factors = schemes.get(key, (None, None))
        self.slots_by_key = dict(self._declared)

    def receive(self, means: Sequence[tuple[int, Any]]) -> None:
        for key, buffer in means:
            if key in self.slots_by_key:
                self.slots_by_key[key].receive(buffer)

    def receive_whole(self, means: Sequence[tuple[int, Any]]) -> None:
        self.receive(means)

    def receive_rows(self, key: int, sparse_dims: int, count: int) -> None:
        if key in self.slots_by_key:
            self.slots_by_key[key].receive_rows(sparse_dims, count)

    def warn(self, text: str) -> None:
        self.comm.warn(text)

    def gpu_of(self, keys: Sequence[int]) -> int | None:
        return None

    def written_since_update(self) -> set[str]:
        return set()

    @abc.abstractmethod
    def summarise(self, takes_part: bool) -> Summary: ...

    @abc.abstractmethod
    def check(self, notes: Sequence[str], trainers: Sequence[int]) -> str | None: ...

    @abc.abstractmethod
    def fingerprints(self) -> Fingerprints: ...

    @abc.abstractmethod
    def copy_from_chief(self, names: Sequence[str]) -> None: ...


class RollCall(NamedTuple):
    stages: list[int]
    notes: list[Any]
    """By worker, as the stages are."""
    replicas: list[Replica]
    """Those whose step this roll call has ended."""
    refusal: str | None
    """Why that step has no result."""

    @property
    def stage(self) -> int:
        """The earliest. The workers that are at it go on."""
        return min(self.stages)

    def notes_at(self, stage: int) -> dict[int, Any]:
        return {worker: note for worker, note in enumerate(self.notes) if self.stages[worker] == stage}


def numbered(number: int) -> Replica:
    if number not in replicas:
        raise Error("another worker trains a model that this one has not made or never trained, or has dropped")
    return replicas[number]


def roll_calls(
    comm: Communicator,
    call: str,
    remedy_for_uneven_data: str,
    stage: int,
    note: object = None,
    *,
    reached: Sequence[Replica] = (),
    samples: int | None = None,
    has_raised: bool = False,
    counts_when_idle: bool = False,
    allows_updates: bool = False,
) -> Iterator[RollCall]:
    """Answers until this worker's stage is the earliest, and yields each roll call. runtime/step/step.h has the rules.

    `call` names it in errors, and may hold "{step}". The `note` goes by way of JSON.
    """
    found: dict[int, Replica] = {}  # This keeps them alive while the runtime uses them.
    numbers = [replica.enrol() for replica in reached]
    mine = int(stage), json.dumps(note), numbers, samples, has_raised, counts_when_idle, allows_updates
    while True:
        with comm.all_or_nothing(remedy_for_uneven_data):
            stages, notes, ended, refusal = comm.native.answer_roll_call(
                call.format(step=comm.ended_steps + 1), *mine, lambda number: found.setdefault(number, numbered(number))
            )
        comm.ended_steps += bool(ended)
        yield RollCall(stages, [json.loads(each) for each in notes], [found[number] for number in ended], refusal)
        if min(stages) == stage:
            return
