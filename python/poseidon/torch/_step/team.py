"""Follows a process's backward passes, and ends each with the workers' agreement on what it exchanges.

That agreement covers all wrapped models at once. So it does not matter in which order a worker's backward reaches them,
or whether it reaches a model at all.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict, TypeVar

import torch

from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon._start import communicator
from poseidon.torch._base import ddp, engine
from poseidon.torch._step import exchange
from poseidon.torch._step.meeting import Meetings, State, Word
from poseidon.torch._step.replica import Replica, Report

Value = TypeVar("Value")

_UNEVEN = "If the workers' data is uneven, train under `with model.join():`"


class _Part(TypedDict):
    """A worker's part in an exchange."""

    samples: int | None
    weight: int  # In the mean.
    reports: dict[str, Report]  # By the model's number.


class Step(NamedTuple):
    trainers: list[int]
    """The workers that have not run out of data."""
    replicas: list[Replica]


def _trainers(words: list[Word]) -> list[int]:
    return [worker for worker, word in enumerate(words) if word["state"] != "joined"]


class Team:
    def __init__(self, joined: Communicator) -> None:
        self.comm = joined
        self.on_uneven_step: list[Callable[[Step], None]] = []
        self._replicas: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()
        self._numbers = 0
        self._meetings = Meetings(joined, self._bring_buffers)
        self._backward: Callable[[], bool] | None = None
        self._reached: dict[Replica, bool] = {}  # With whether it synchronises.
        joined.unfinished.append(self.settle)

    @property
    def meetings(self) -> int:
        """Their count so far, which is the same on every worker."""
        return self._meetings.count

    def replicas(self) -> list[Replica]:
        return [each for each in self._replicas.values() if each.is_attached]

    def enrol(self, replica: Replica) -> None:
        """Every worker enrols the same models in the same order."""
        replica.number, self._numbers = self._numbers, self._numbers + 1
        self._replicas[replica.number] = replica

    def _numbered(self, numbers: Iterable[int]) -> list[Replica]:
        if not all(number in self._replicas for number in numbers):
            raise Error("another worker trains a DataParallel model that this one has not made, or has dropped")
        return [self._replicas[number] for number in sorted(numbers)]

    # Forward

    def start_forward(self, replica: Replica) -> None:
        """Gives the model the chief's buffers."""
        if fingerprints := replica.buffers.take_kept():
            if replica.number is None:
                self.enrol(replica)
            with self.comm.all_or_nothing(_UNEVEN):
                self._meetings.meet({"state": "starts", "subject": replica.number, "content": fingerprints})
            if replica.buffers.has_kept:
                replica.buffers.take_kept()

    def _bring_buffers(self, words: list[Word]) -> None:
        numbers = [word["subject"] if word["state"] == "starts" else None for word in words]
        for replica in self._numbered({number for number in numbers if number is not None}):
            if all(number == replica.number for number in numbers):
                replica.buffers.keep(0, [word["content"] for word in words])
            else:
                self.keep_buffers(replica, _trainers(words)[0])

    def keep_buffers(self, replica: Replica, root: int = 0) -> None:
        """A collective. The model's next forward starts from `root`'s buffers, even if it sends nothing."""
        replica.buffers.keep(root, self.comm.allgather("the buffers", replica.buffers.fingerprints()))

    def share_within_step(self, call: str, mine: Value) -> list[Value]:
        """The values of the workers that have not run out of data."""
        self.settle()
        with self.comm.all_or_nothing(_UNEVEN):
            words = self._meetings.meet({"state": "shares", "subject": call, "content": mine})
        return [words[worker]["content"] for worker in _trainers(words)]

    # Backward

    def on_backward(self, replica: Replica, syncs: bool) -> None:
        self.settle()
        if self._backward is None:
            self._backward = engine.at_end_of_backward(functools.partial(self._end, "trains"), ddp.is_in_use())
        if syncs and not self._reached.get(replica):
            replica.set_weight(self.comm.samples.weight)
        self._reached[replica] = syncs or self._reached.get(replica, False)

    def settle(self) -> None:
        """Ends a backward that raised. Its gradients are dropped on every worker."""
        if self._backward is not None and not self._backward():
            self._end("raised")

    def shadow(self, weight: int) -> bool:
        """Takes part in the others' next step, without data. Returns False once they have all run out too."""
        self.settle()
        return bool(self._exchange("joined", [], weight).trainers)

    def _end(self, state: State) -> None:
        reached, self._reached, self._backward = self._reached, {}, None
        try:
            if synced := [replica for replica, syncs in reached.items() if syncs]:
                self._exchange(state, synced, self.comm.samples.weight)
        finally:
            for replica in reached:
                replica.forget_backward()

    def _exchange(self, state: State, reached: list[Replica], weight: int) -> Step:
        hooks: list[Callable[[], object]] = []
        with self.comm.all_or_nothing(_UNEVEN), torch.no_grad():
            replicas, words = self._agree(state, reached, weight)
            step = Step(_trainers(words), replicas)
            weights = [word["content"]["weight"] for word in words]
            reports = [[word["content"]["reports"][str(each.number)] for word in words] for each in replicas]
            refusal = self._refusal(words, reports)
            for replica, its_reports in zip(replicas, reports, strict=True):
                if refusal is None:
                    hooks += exchange.finish(self.comm, replica, its_reports, step.trainers, weights)
                replica.receive()
                replica.end_step()
            self._meetings.step += 1
            self.comm.samples.end_step()
        if 0 < len(step.trainers) < len(words):
            for notify in self.on_uneven_step:
                notify(step)
        if refusal is not None and state == "trains":
            raise refusal
        with torch.no_grad():
            for hook in hooks:
                hook()
        return step

    def _agree(self, state: State, reached: list[Replica], weight: int) -> tuple[list[Replica], list[Word]]:
        """Completes the first round of every model that any worker has reached. Returns those, and each one's word."""
        mine: _Part = {"samples": self.comm.samples.count, "weight": weight, "reports": {}}
        for replica in sorted(reached, key=lambda each: each.serial):
            if replica.number is None:
                self.enrol(replica)
        wanted = reached
        while True:
            for replica in wanted:
                if (key := str(replica.number)) not in mine["reports"]:
                    mine["reports"][key] = self._report(replica, replica in reached, state, mine["weight"])
            words = self._meetings.meet({"state": state, "subject": None, "content": mine})
            parts: list[_Part] = [word["content"] for word in words]
            if state == "joined" and any(parts[worker]["samples"] is not None for worker in _trainers(words)):
                mine["weight"] = 0
            wanted = self._numbered({int(number) for part in parts for number in part["reports"]})
            if all(len(part["reports"]) == len(wanted) for part in parts):
                return wanted, words

    @staticmethod
    def _report(replica: Replica, was_reached: bool, state: State, weight: int) -> Report:
        replica.set_weight(weight)
        replica.send_rest(None if state == "trains" else ())
        for slot in replica.slots.values():
            slot.count_rows()
        return replica.report(was_reached, takes_part=state == "trains")

    def _refusal(self, words: list[Word], reports: list[list[Report]]) -> Error | None:
        name_of = self.comm.native.worker_name
        for worker, word in enumerate(words):
            if word["state"] == "raised":
                return Error(f"backward raised on {name_of(worker)}, so this one has no result")
        trainers = _trainers(words)
        have_counts = {words[worker]["content"]["samples"] is not None: worker for worker in trainers}
        if len(have_counts) > 1:
            return Error(
                f"{name_of(have_counts[True])} has stated its count of samples, but {name_of(have_counts[False])} "
                "has not. Call set_samples on every worker, or on none"
            )
        for each in reports:
            if refusal := exchange.check(self.comm, {worker: each[worker] for worker in trainers}, True in have_counts):
                return refusal
        return None


@functools.cache
def team() -> Team:
    return Team(communicator())
