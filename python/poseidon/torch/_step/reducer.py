"""Follows a process's backward passes, and answers the workers' roll calls for all of its wrapped models."""

import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from poseidon import _replica
from poseidon._communicator import Communicator
from poseidon._native import Error
from poseidon._replica import END_OF_BACKWARD, RollCall, roll_calls
from poseidon._start import communicator
from poseidon.torch._base import ddp, engine
from poseidon.torch._step.replica import Replica
from poseidon.torch._updates.updater import Updater

Value = TypeVar("Value")

_UNEVEN = "If the workers' data is uneven, train under `with model.join():`"


class Stage(enum.IntEnum):
    """Where a worker answers a roll call."""

    FORWARD = END_OF_BACKWARD - 3
    """A forward needs the chief's buffers. The note has the model's number and its buffers' checksum."""
    LAYER = END_OF_BACKWARD - 2
    """A layer needs the others' values. The note says where the worker is, in words, and has its values."""
    LONE_FORWARD = END_OF_BACKWARD - 1
    """In PyTorch's `Join`, a forward has ended that no synchronising backward follows. The note says so in words."""
    BACKWARD = END_OF_BACKWARD
    """The note says in words whether backward has ended or raised."""
    OWN_BACKWARD = END_OF_BACKWARD + 1
    """The same in a join, where the workers exchange updates. The note also has the models' numbers."""
    JOINED = END_OF_BACKWARD + 2
    """The worker has no data left."""


def _with_data(roll: RollCall) -> list[int]:
    return [worker for worker, stage in enumerate(roll.stages) if stage != Stage.JOINED]


def _replicas_in(roll: RollCall) -> list[Replica]:
    """Those whose step the roll call has ended."""
    numbers = sorted({number for _, theirs in roll.notes_at(Stage.OWN_BACKWARD).values() for number in theirs})
    return cast(list[Replica], roll.replicas or list(map(_replica.numbered, numbers)))


class Reducer:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.roll_calls = 0
        """Their count so far, which is the same on every worker."""
        self.on_uneven_step: list[Callable[[int, Sequence[Replica]], None]] = []
        """Each is given the first worker that has trained in such a step, and the step's models."""
        self.uses_pytorchs_join = False
        self.updater = Updater(comm, self._updated_replicas)
        self._first_forward: weakref.ref[Replica] | None = None
        self._backward: Callable[[], bool] | None = None  # Says whether it still runs.
        self._reached: dict[Replica, bool] = {}  # With whether it synchronises.
        self._shadowed: weakref.WeakSet[_replica.Replica] = weakref.WeakSet()
        comm.unfinished.append(self.settle)

    def replicas(self) -> list[Replica]:
        return [each for each in _replica.replicas.values() if isinstance(each, Replica) and each.is_attached]

    def _updated_replicas(self) -> list[Replica]:
        """Under `--replace_ddp`, a model has no number before its first backward."""
        first = self._first_forward and self._first_forward()
        return self.replicas() or ([first] if first else [])

    def on_forward(self, replica: Replica) -> None:
        if self.updater.is_on:
            self._first_forward = self._first_forward or weakref.ref(replica)
            replica.keep_gradients()
            self.updater.on_forward(replica)

    def start_forward(self, replica: Replica) -> None:
        """Gives the model the chief's buffers."""
        if (checksum := replica.buffers.take_kept()) is not None:
            self._answer(Stage.FORWARD, (replica.enrol(), checksum))
            if replica.buffers.has_kept:
                replica.buffers.take_kept()

    def allgather_in_layer(self, call: str, mine: Value) -> list[Value]:
        """The values of the workers that have not run out of data."""
        self.settle()
        return [value for _, value in self._answer(Stage.LAYER, (f"in {call}", mine)).notes_at(Stage.LAYER).values()]

    def on_backward(self, replica: Replica, syncs: bool) -> None:
        self.settle()
        if self.updater.is_on:
            replica.keep_gradients()
            self.updater.resume_training()
        if self._backward is None:
            self._backward = engine.at_end_of_backward(functools.partial(self._end, False), ddp.is_in_use())
        if syncs and not self._reached.get(replica):
            replica.set_samples(self.comm.samples.weight)
        self._reached[replica] = syncs or self._reached.get(replica, False)

    def settle(self) -> None:
        """Ends a backward that raised. Its gradients are dropped on every worker."""
        if self._backward is not None and not self._backward():
            self._end(has_raised=True)

    def shadow(self, counts: bool) -> None:
        """Takes part in the others' steps, without data, until they have all run out too."""
        self.settle()
        self._answer(Stage.JOINED, None, counts_when_idle=counts)

    def shadow_iteration_of(self, replica: Replica, counts: bool) -> None:
        """Takes part, without data, until the others' backward or lone forward has ended.

        PyTorch's `Join` asks this for each model in turn, but one roll call ends all that a backward has reached.
        """
        self.settle()
        if replica not in self._shadowed:
            rolls = self._answers(Stage.JOINED, None, counts_when_idle=counts)
            self._shadowed.update(_replicas_in(next(roll for roll in rolls if roll.stage >= Stage.LONE_FORWARD)))
        self._shadowed.discard(replica)

    def end_lone_forward(self) -> None:
        self._answer(Stage.LONE_FORWARD, ["at the end of a forward"])

    def _end(self, has_raised: bool) -> None:
        reached, self._reached, self._backward = self._reached, {}, None
        try:
            synced = sorted((each for each, syncs in reached.items() if syncs), key=lambda each: each.serial)
            place = "after a backward that raised" if has_raised else "at the end of backward"
            if synced and self.updater.is_on:
                self._end_own_backward(synced, place)
            elif synced:
                roll = self._answer(
                    Stage.BACKWARD,
                    [place],
                    reached=synced,
                    samples=self.comm.samples.count,
                    has_raised=has_raised,
                    allows_updates=self.updater.could_begin(),
                )
                if roll.refusal is not None and not has_raised:
                    raise Error(roll.refusal)
        finally:
            for replica in reached:
                replica.forget_backward()

    def _end_own_backward(self, synced: Sequence[Replica], place: str) -> None:
        """Only in a join do the workers wait for each other here, so that one without data can follow the steps."""
        numbers = [replica.enrol() for replica in synced]
        if self.on_uneven_step or self.uses_pytorchs_join:
            self._answer(Stage.OWN_BACKWARD, [place, numbers])
        self.updater.end_step(self.comm.samples.weight)
        for replica in synced:
            replica.end_step()
            for slot in replica.slots.values() if self.comm.samples.weight == 0 else ():
                if slot.parameter.grad is not None:
                    slot.parameter.grad.detach().zero_()  # A NaN would stay in the optimizer's state.
        self.comm.samples.end_step()
        self.comm.ended_steps += 1

    def _answer(self, stage: Stage, note: object, **answer: Any) -> RollCall:
        """Returns the roll call at which this worker may go on."""
        *_, last = self._answers(stage, note, **answer)
        return last

    def _answers(self, stage: Stage, note: object, **answer: Any) -> Iterator[RollCall]:
        for roll in roll_calls(self.comm, "the gradients of step {step}", _UNEVEN, stage, note, **answer):
            self.roll_calls += 1
            if roll.stage == Stage.BACKWARD:
                self._end_step(roll)
            elif roll.stage == Stage.OWN_BACKWARD:
                self._report_uneven(_with_data(roll), _replicas_in(roll))
                if stage == Stage.JOINED:
                    self.updater.shadow_step(answer["counts_when_idle"] and self.comm.samples.count is None)
                    self.comm.ended_steps += 1
            elif roll.stage != Stage.JOINED:
                with self.comm.all_or_nothing(_UNEVEN):
                    (self._bring_buffers if roll.stage == Stage.FORWARD else self._check_same_layer)(roll)
            yield roll

    def _bring_buffers(self, roll: RollCall) -> None:
        notes = list(roll.notes_at(Stage.FORWARD).values())
        for number in sorted({number for number, _ in notes}):
            checksums = [checksum for theirs, checksum in notes if theirs == number]
            if checksums != checksums[:1] * self.comm.size:
                cast(Replica, _replica.numbered(number)).buffers.keep(_with_data(roll)[0])

    def _check_same_layer(self, roll: RollCall) -> None:
        places = {roll.notes[worker][0]: worker for worker in _with_data(roll)}
        if len(places) > 1:
            first, second, *_ = (f"{self.comm.native.worker_name(k)} is {place}" for place, k in places.items())
            raise Error(f"{first}, but {second}. All workers must pass through such a layer together")

    @torch.no_grad()
    def _end_step(self, roll: RollCall) -> None:
        trainers, replicas = _with_data(roll), _replicas_in(roll)
        hooks: list[Callable[[], object]] = []
        with self.comm.all_or_nothing(_UNEVEN):
            for replica in replicas:
                if roll.refusal is None:
                    hooks += replica.deliver(trainers)
                else:
                    replica.drop_means()
                replica.end_step()
        self.comm.samples.end_step()
        for replica in self.replicas() if self.updater.is_on else ():
            replica.keep_gradients()
        self._report_uneven(trainers, replicas)
        for hook in hooks:
            hook()

    def _report_uneven(self, trainers: Sequence[int], replicas: Sequence[Replica]) -> None:
        for notify in self.on_uneven_step if len(trainers) < self.comm.size else ():
            notify(trainers[0], replicas)


@functools.cache
def reducer() -> Reducer:
    return Reducer(communicator())
