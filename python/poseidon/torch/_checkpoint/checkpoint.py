"""Saves a training loop's state, and resumes it."""

import json
import math
import os
import sys
from collections.abc import Collection, Generator, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.optim import Optimizer

from poseidon._interval import Interval
from poseidon._native import CheckpointFolder, Saved, SaveFailed, forbid_resize
from poseidon._start import communicator, init
from poseidon._stores import stores_of
from poseidon.torch._base.parts import parts_of
from poseidon.torch._base.state import encode, is_dense, is_wrapper, restored, storable
from poseidon.torch._checkpoint.generators import random_state, set_random_state
from poseidon.torch._checkpoint.own_states import SavedStates, is_place_in_data, path_of, state_of
from poseidon.torch._gradients.slot import Slot, slot_of
from poseidon.torch._join import Stateful
from poseidon.torch._step.reducer import reducer


class Checkpoint:
    """Keeps the model and the `states`, such as an optimizer and a scheduler, in a folder on the chief's host.

    Every worker makes one, after those objects and before training. They get the newest checkpoint's values, if any,
    and each worker gets its own. `keep` checkpoints stay. A state in `may_restart` starts anew if it is each worker's
    own and the number of workers has changed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        *states: Stateful,
        keep: int = 2,
        may_restart: Collection[Stateful] = (),
    ) -> None:
        if not isinstance(model, nn.Module) or not all(hasattr(each, "load_state_dict") for each in states):
            raise TypeError("Checkpoint takes a folder, a model, and objects that have a state_dict")
        self.step = 0
        """The step that was resumed from, or saved last."""
        self._comm = communicator()
        self._model = _unwrapped(model)
        stores_of(self._comm).finish()
        self._states = states
        self._is_saved = self._has_reserved = False
        for each in states:
            if is_place_in_data(each) and not any(each is other for other in may_restart):
                forbid_resize(
                    f"the place of its {type(each).__name__} holds for one number of workers; use an ElasticSampler, "
                    "or name that object in `may_restart`"
                )
        facts = {"the state beside the model": ", ".join(type(each).__name__ for each in states) or "nothing"}
        self._folder = CheckpointFolder(self._comm.settled(), os.fspath(folder), facts, keep)
        self._never_finite = self._not_finite()
        weights, _, _ = self._gather()  # What cannot be saved is refused now, and not after an hour.
        # Some buffers grow in the first steps, as those of quantization do.
        buffers = {name for name, _ in self._model.named_buffers(remove_duplicate=False) if name in weights}
        if saved := self._folder.resume(_storable(weights), buffers):
            self._restore(saved, may_restart)

    def steps(self, last: int, *, every_steps: int | None = None, every_seconds: float = 60) -> Iterator[int]:
        """Yields the number of each step that is left before `last`. It saves at intervals, and after the last step.

        A save at an interval is written in the background. If the job is asked to stop, it saves, and ends the program.
        """
        interval = Interval(self._comm, self.step, every_steps, every_seconds)
        if self.step > last:
            self._comm.warn(
                f"the checkpoint is of step {self.step}, past the last, {last}, so this loop trains nothing"
            )
        are_all_here = yield from (self._claim if self._comm.is_asynchronous else self._count)(last, interval)
        step = self._comm.global_step
        if step != self.step or not self._is_saved:
            self._write(step, together=are_all_here)
        if step < last:
            if self._comm.rank == 0:
                print(f"stopped after step {step}, which is saved", flush=True)
            sys.exit(0)

    def _count(self, last: int, interval: Interval) -> Generator[int, None, bool]:
        step = self.step
        while step < last and not init().should_stop:
            self._comm.global_step = step
            self._write_if_due(interval)
            yield step
            step += 1
        self._comm.global_step = step
        return True

    def _claim(self, last: int, interval: Interval) -> Generator[int, None, bool]:
        """Under staleness. The workers meet for each save, after whole rounds, as each step may hold a collective.

        Returns whether all have stayed in the loop to its end.
        """
        stores, workers = stores_of(self._comm), self._comm.size
        stores.finish()
        stores.start_at(self.step)
        stores.is_claiming = True
        until = self.step
        try:
            while True:
                rounds = max(1, math.ceil((interval.next_look - until) / workers))
                until = min(last, until + rounds * workers)
                while not init().should_stop and (step := stores.claim_step(until)) is not None:
                    yield step
                if are_all_here := stores.pause():
                    until = self._comm.global_step
                if until >= last or init().should_stop:
                    break
                if are_all_here:
                    self._write_if_due(interval)
        finally:
            stores.is_claiming = False
        if not are_all_here:
            stores.finish()
        return are_all_here

    def _write_if_due(self, interval: Interval) -> None:
        step = self._comm.global_step
        if step > self.step and not self._has_reserved:  # An optimizer has its state from the first step on.
            self._folder.reserve(self._size_bytes())
            self._has_reserved = True
        if not interval.has_passed(step):
            return
        try:
            self._write(step, waits=False)
        except SaveFailed as error:  # The disk may have room again next time, and a script may go back to good weights.
            self._comm.warn(str(error))
        interval.restart(step)

    def save(self, step: int, *, wait: bool = True) -> None:
        """Every worker calls it, with the count of steps or epochs that are done.

        Without `wait`, it returns once the state is copied in memory, and a write that fails prints a warning.
        """
        stores_of(self._comm).finish()
        self._write(step, waits=wait)

    def wait(self) -> None:
        """Every worker calls it. It returns when the last save is on the disk, and raises SaveFailed if that failed."""
        cause = None
        try:
            self._folder.wait()
        except SaveFailed as error:
            cause = str(error)
        stores_of(self._comm).clear_the_way()
        self._comm.settled()
        if chiefs := self._comm.allgather("Checkpoint.wait()", cause)[0]:
            raise SaveFailed(chiefs)

    def _write(self, step: int, together: bool = True, waits: bool = True) -> None:
        self._comm.settled()
        with reducer().updater.saving():
            self._write_file(step, together, waits)

    def _write_file(self, step: int, together: bool, waits: bool) -> None:
        diverged = sorted(self._not_finite() - self._never_finite)[:1]
        everyones = self._comm.allgather(f"Checkpoint.save({step})", diverged) if together else [diverged]
        for worker, names in enumerate(everyones):
            if names:
                raise SaveFailed(
                    f"cannot save step {step}: training has diverged, and '{names[0]}' is not finite on "
                    f"{self._comm.native.worker_name(worker)}; the earlier checkpoints are as they were"
                )
        weights, tensors, tree = self._gather()
        notes: dict[str, Any] = {
            "global_step": self._comm.global_step,
            "state": tree,
            "shapes": {name: each.shape for name, each in weights.items()},
            "factors": {name: slot.goes_by_factors for name, slot in self._slots().items()},
            "generators": random_state(),
        }
        if self._comm.is_asynchronous or reducer().updater.is_on:  # Each worker's optimizer has a state of its own.
            notes["asynchronous"] = True
        save = self._folder.save_together if together else self._folder.save
        save(step, _storable(weights), tensors, {key: json.dumps(each) for key, each in notes.items()}, waits)
        self.step, self._is_saved = step, waits

    def _not_finite(self) -> set[str]:
        """Of the weights that the runtime cannot judge: complex ones, and those of the models among the states."""
        found = {name: each for name, each in self._model.named_parameters() if each.is_complex()}
        for number, owner in enumerate(self._states):
            if isinstance(owner, nn.Module):
                found |= dict(owner.named_parameters(path_of(number, owner)))
        return {name for name, each in found.items() if is_dense(each) and not each.detach().isfinite().all()}

    def _size_bytes(self) -> int:
        """Of the models and the optimizers."""
        states = (state for each in self._states if isinstance(each, Optimizer) for state in each.state.values())
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        values += [*self._models().parameters(), *self._models().buffers()]
        return sum(each.numel() * each.element_size() for each in values if is_dense(each))

    def _models(self) -> nn.ModuleList:
        return nn.ModuleList(each for each in (self._model, *self._states) if isinstance(each, nn.Module))

    def _slots(self) -> dict[str, Slot]:
        return {name: slot for name, each in self._models().named_parameters() if (slot := slot_of(each)) is not None}

    def _gather(self) -> tuple[dict[str, Tensor], dict[str, Any], list[Any]]:
        whole = self._model.state_dict()
        weights = {name: each for name, each in whole.items() if is_dense(each)} | _wrapped_parts(whole)
        rest = {name: each for name, each in whole.items() if not (is_dense(each) or is_wrapper(each))}
        tensors: dict[str, Tensor] = {}
        tree = [encode(rest, "model", tensors)]
        tree += [encode(state_of(each), path_of(number, each), tensors) for number, each in enumerate(self._states)]
        return weights, tensors, tree

    def _restore(self, saved: Saved, may_restart: Collection[Stateful]) -> None:
        notes, comm = saved.notes, self._comm
        states = SavedStates(saved, comm)
        rest, owned = states.of_model(self._model), states.of(self._states, may_restart)
        self._load_model(saved, rest)
        for owner, state in owned:
            owner.load_state_dict(state)
            if comm.size > 1 and not saved.differences and is_place_in_data(owner):
                self._comm.warn(
                    f"the checkpoint has only the chief's {type(owner).__name__}, so all go on from its place"
                )
        # Evaluation sends nothing, and must have the chief's buffers as it would have had after the last step.
        modules = set(self._models().modules())
        for replica in reducer().replicas():
            if not modules.isdisjoint(replica.module.modules()):
                replica.buffers.keep(0)
        # The first step has no plan yet, and must round as the saved one would.
        factors = json.loads(notes["factors"])
        for name, slot in self._slots().items():
            if slot.scheme is None:
                slot.goes_by_factors = factors.get(name)
        if saved.is_own:
            set_random_state(json.loads(notes["generators"]))
        elif len(everyones := json.loads(notes.get("random", "[]"))) == comm.size:  # As format 1 has them.
            set_random_state(everyones[comm.rank])
        self.step, self._is_saved = saved.step, True
        stores_of(self._comm).start_at(int(notes["global_step"]))

    def _load_model(self, saved: Saved, rest: dict[str, Any]) -> None:
        whole, shapes = self._model.state_dict(), json.loads(saved.notes["shapes"])
        parts = _wrapped_parts(whole)
        for name, memory in saved.model().items():
            if name in parts:
                parts[name].data.copy_(restored(memory, parts[name].dtype, shapes[name]))
            else:
                whole[name] = restored(memory, whole[name].dtype, shapes[name])
        for name in [name for name, each in whole.items() if is_wrapper(each)]:
            del whole[name]
        whole.update(rest)
        self._model.load_state_dict(whole, strict=not parts)


def _wrapped_parts(state: dict[str, Any]) -> dict[str, Tensor]:
    return parts_of({name: each for name, each in state.items() if is_wrapper(each)})


def _storable(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: storable(each) for name, each in tensors.items()}


def _unwrapped(model: nn.Module) -> nn.Module:
    """The names must not depend on `DataParallel` or `torch.compile`."""
    inner = model._modules.get("module" if isinstance(model, DistributedDataParallel) else "_orig_mod")
    return model if inner is None else _unwrapped(inner)
