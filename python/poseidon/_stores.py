"""Asynchronous training, for both adapters: which parameters the servers hold, and from when to when.

The servers get a model's weights at its first update, and not before, so a script can load weights after wrapping. The
workers are *level* from `finish` until their next update: they all have the same weights.
"""

import abc
import functools
import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypedDict

from poseidon import _native
from poseidon._communicator import Communicator
from poseidon._native import Error

Aim = Literal["wishes", "finishes", "pauses", "collects"]

_UNEVEN = "Under 'staleness', end the training on every worker with `session.barrier()`"


class Stored(abc.ABC):
    """One model's parameters. Every worker makes the same ones in the same order."""

    def __init__(self, stores: "Stores") -> None:
        self.names: list[str] = []
        """Those that the servers hold."""
        self.is_level = True
        self._stores = stores
        self._store: _native.Store | None = None
        self._level_sums: list[int] = []
        self.number = stores.enrol(self)

    @abc.abstractmethod
    def parameters(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def on_host(self, parameter: Any) -> Any:
        """Its values as the runtime takes them. They can be written to, and may be its own memory."""

    @abc.abstractmethod
    def assign(self, parameter: Any, values: Any) -> None: ...

    @abc.abstractmethod
    def share_the_rest(self) -> None:
        """A collective: all take the chief's values of what the servers do not hold."""

    def prepare(self, trained: Collection[str]) -> None:
        """Before an update. It waits for the others only if the servers lack some of these, or have old values."""
        if self.is_level:
            self._stores.check_apart(self)
            if self._sums() != self._level_sums:
                self.names = []
        while not set(trained) <= set(self.names):
            self._stores.meet("wishes", (self.number, list(trained)))

    def exchange(self, updated: Sequence[Any], fresh: Sequence[Any]) -> None:
        """After an update. Both lists follow `names`."""
        assert self._store is not None
        self.is_level = False
        with self._stores.comm.all_or_nothing(_UNEVEN):
            self._store.exchange(updated, fresh)

    def read(self) -> list[Any]:
        parameters = self.parameters()
        return [self.on_host(parameters[name]) for name in self.names]

    def write(self, values: Sequence[Any]) -> None:
        parameters = self.parameters()
        for name, each in zip(self.names, values, strict=True):
            self.assign(parameters[name], each)

    def open(self, names: Collection[str]) -> None:
        """A collective, while it is level."""
        self.names = [name for name in self.parameters() if name in names or name in self.names]
        values = self.read()
        self._store = self._stores.comm.native.add_store(list(zip(self.names, values, strict=True)))
        self.write(values)
        self._level_sums = self._sums()

    def finish(self) -> None:
        """A collective."""
        assert self._store is not None
        values = self.read()
        self._store.finish(values)
        self.write(values)
        self.share_the_rest()
        self.is_level, self._level_sums = True, self._sums()

    def _sums(self) -> list[int]:
        return [_native.checksum(each) for each in self.read()]


class _Word(TypedDict):
    aim: Aim
    wish: tuple[int, list[str]] | None  # A model's number, and the names that the servers must hold of it.
    moved: list[int]  # The models that are not level.
    steps: int  # That it has claimed since all were level.


class Stores:
    """All of a worker's models, and the global step."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.is_claiming = False
        """Whether a loop claims each step before it is taken. Otherwise the adapters count it afterwards."""
        self._models: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._counter = 0
        self._level_step = 0
        self._own_steps = 0

    def enrol(self, stored: Stored) -> int:
        number = next(self._numbers)
        self._models[number] = stored
        return number

    def start_at(self, step: int) -> None:
        """All workers come here together."""
        self.comm.global_step = self._level_step = step
        self._counter, self._own_steps = self._counter + 1, 0

    def claim_step(self, last: int | None) -> int | None:
        number = self.comm.native.claim_step(self._counter, None if last is None else last - self._level_step)
        if number is None:
            return None
        self._own_steps += 1
        self.comm.global_step = self._level_step + number
        return self.comm.global_step

    def count_step(self) -> None:
        """The steps that all workers have begun count too, so a loop that ends at a global step takes none too many."""
        if not self.is_claiming:
            self.claim_step(None)
            self.comm.global_step += self.comm.size

    def _moved(self) -> list[Stored]:
        return [each for each in self._models.values() if not each.is_level]

    def check_apart(self, stored: Stored) -> None:
        mine = {id(each): name for name, each in stored.parameters().items()}
        for other in self._moved():
            theirs = other.parameters()
            if shared := [mine[id(theirs[name])] for name in other.names if id(theirs[name]) in mine]:
                raise Error(
                    f"under 'staleness', '{shared[0]}' cannot be trained as part of two models at once; "
                    "call `session.barrier()` between them"
                )

    def finish(self) -> None:
        """A collective. Every worker gets the final parameters of every model. Without staleness, it has them."""
        while self.comm.is_asynchronous and self.meet("finishes") & {"wishes", "pauses"}:
            pass

    def pause(self) -> bool:
        """As `finish`, in mid-training. It does nothing, and returns False, if a worker has come for something else."""
        while "wishes" in (aims := self.meet("pauses")):
            pass
        return aims == {"pauses"}

    def clear_the_way(self) -> None:
        """Before one of the user's collectives, for which others may come only after their first update."""
        while self.comm.is_asynchronous and self.meet("collects") & {"wishes", "pauses"}:
            pass

    def meet(self, aim: Aim, wish: tuple[int, list[str]] | None = None) -> set[Aim]:
        """Returns what the workers have come for. It grants the first of their wishes."""
        moved = [each.number for each in self._moved()]
        mine: _Word = {"aim": aim, "wish": wish, "moved": moved, "steps": self._own_steps}
        with self.comm.all_or_nothing(_UNEVEN):
            words = self.comm.allgather("a meeting in asynchronous training", mine)
            aims: dict[Aim, int] = {word["aim"]: worker for worker, word in enumerate(words)}
            if aims.keys() == {"collects", "finishes"}:
                caller, finisher = map(self.comm.native.worker_name, (aims["collects"], aims["finishes"]))
                raise Error(
                    f"{caller} calls a collective, but {finisher} has ended its training. Under 'staleness', each "
                    "worker takes other steps, so a collective cannot depend on the step"
                )
            if "wishes" in aims or aims.keys() in ({"finishes"}, {"pauses"}):
                self._level(words)
        return set(aims)

    def _level(self, words: Sequence[_Word]) -> None:
        wishes = [word["wish"] for word in words if word["wish"] is not None]
        moved = sorted({number for word in words for number in word["moved"]})
        wanted = sorted({number for number, _ in wishes})[:1]
        if not all(number in self._models for number in (*moved, *wanted)):
            raise Error("another worker trains a model that this one has not made, or has dropped")
        for number in moved:
            self._models[number].finish()
        self.start_at(self._level_step + sum(word["steps"] for word in words))
        for number in wanted:
            self._models[number].open({name for wished, names in wishes if wished == number for name in names})


stores_of = functools.cache(Stores)


def together(comm: Communicator) -> _native.Session:
    """The session, made ready for one of the user's collectives."""
    stores_of(comm).clear_the_way()
    return comm.settled()
