"""Follows a process's backward passes, and ends each with the workers' agreement on what it exchanges.

That agreement covers all wrapped models at once. So it does not matter in which order a worker's backward reaches them,
or whether it reaches a model at all.
"""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from poseidon._native import Error
from poseidon._session import Link
from poseidon._start import link
from poseidon.torch import _engine, _exchange
from poseidon.torch._replica import Replica, Report
from poseidon.torch._slot import Slot, slot_of

_UNEVEN = "If the workers' data is uneven, train under `with model.join():`"


class Word(TypedDict):
    state: str  # "trains", "raised" or "joined".
    weight: int  # In the mean.
    reports: dict[str, Report]  # By the model's number.


class Step(NamedTuple):
    trainers: list[int]
    """The workers that have not run out of data."""
    replicas: list[Replica]


class Team:
    def __init__(self, joined: Link) -> None:
        self.link = joined
        self.on_uneven_step: list[Callable[[Step], None]] = []
        self._replicas: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()
        self._numbers = 0
        self._steps = 0
        self._backward: Callable[[], bool] | None = None
        self._reached: dict[Replica, bool] = {}  # With whether it synchronises.
        joined.unfinished.append(self.settle)

    def enrol(self, replica: Replica) -> None:
        """Every worker enrols the same models in the same order."""
        replica.number, self._numbers = self._numbers, self._numbers + 1
        self._replicas[replica.number] = replica

    def on_backward(self, replica: Replica, syncs: bool) -> None:
        self.settle()
        if self._backward is None:
            self._backward = _engine.at_end_of_backward(functools.partial(self._end, "trains"))
        self._reached[replica] = syncs or self._reached.get(replica, False)

    def settle(self) -> None:
        """Ends a backward that raised. Its gradients are dropped on every worker."""
        if self._backward is not None and not self._backward():
            self._end("raised")

    def shadow(self, weight: int) -> bool:
        """Takes part in the others' next step, without data. Returns False once they have all run out too."""
        self.settle()
        return bool(self._exchange("joined", [], weight).trainers)

    def _end(self, state: str) -> None:
        reached, self._reached, self._backward = self._reached, {}, None
        try:
            if synced := [replica for replica, syncs in reached.items() if syncs]:
                self._exchange(state, synced, weight=1)
        finally:
            for replica in reached:
                replica.forget_backward()

    def _exchange(self, state: str, reached: list[Replica], weight: int) -> Step:
        hooks: list[Callable[[], None]] = []
        with self.link.all_or_nothing(_UNEVEN), torch.no_grad():
            replicas, words = self._agree(state, reached, weight)
            step = Step([worker for worker, word in enumerate(words) if word["state"] != "joined"], replicas)
            reports = [{k: words[k]["reports"][str(each.number)] for k in step.trainers} for each in replicas]
            refusal = self._refusal(words, reports)
            for replica, its_reports in zip(replicas, reports, strict=True):
                if refusal is None:
                    divisor = sum(word["weight"] for word in words)
                    hooks += _exchange.finish(self.link, replica, its_reports, divisor, weight)
                replica.receive()
                replica.set_weight(1)
                replica.forget_backward()
                replica.went_forward = False
        if 0 < len(step.trainers) < len(words):
            for notify in self.on_uneven_step:
                notify(step)
        if refusal is not None and state == "trains":
            raise refusal
        with torch.no_grad():
            for hook in hooks:
                hook()
        return step

    def _agree(self, state: str, reached: list[Replica], weight: int) -> tuple[list[Replica], list[Word]]:
        """Completes the first round of every model that any worker has reached. Returns those, and each one's word."""
        self._steps += 1
        mine: Word = {"state": state, "weight": weight, "reports": {}}
        for replica in sorted(reached, key=lambda each: each.serial):
            if replica.number is None:
                self.enrol(replica)
        wanted = reached
        while True:
            for replica in wanted:
                if str(replica.number) not in mine["reports"]:
                    mine["reports"][str(replica.number)] = self._report(replica, replica in reached, state, weight)
            words = self.link.share(f"the gradients of step {self._steps}", mine)
            numbers = sorted({int(number) for word in words for number in word["reports"]})
            if not all(number in self._replicas for number in numbers):
                raise Error("another worker trains a DataParallel model that this one has not made, or has dropped")
            wanted = [self._replicas[number] for number in numbers]
            if all(len(word["reports"]) == len(numbers) for word in words):
                return wanted, words

    @staticmethod
    def _report(replica: Replica, was_reached: bool, state: str, weight: int) -> Report:
        replica.set_weight(weight)
        replica.send_rest(None if state == "trains" else ())
        for slot in replica.slots.values():
            slot.count_rows()
        return replica.report(was_reached, takes_part=state == "trains")

    def _refusal(self, words: list[Word], reports: list[dict[int, Report]]) -> Error | None:
        for worker, word in enumerate(words):
            if word["state"] == "raised":
                return Error(f"backward raised on {self.link.native.worker_name(worker)}, so this one has no result")
        return next(filter(None, (_exchange.check_paths(self.link, each) for each in reports)), None)


@torch.compiler.disable  # type: ignore[misc]
def _after_update(optimizer: Optimizer, *_: object) -> None:
    updated: dict[object, set[Slot]] = {}
    for group in optimizer.param_groups:
        for slot in filter(None, map(slot_of, group["params"])):
            updated.setdefault(slot.owner, set()).add(slot)
    for replica, slots in updated.items():
        assert isinstance(replica, Replica)
        replica.note_update(optimizer, slots)


@functools.cache
def team() -> Team:
    register_optimizer_step_post_hook(_after_update)
    return Team(link())
