"""Saves the state of `model.fit`, and resumes it."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import keras
import numpy as np

from poseidon._arrays import Array, as_bytes
from poseidon._native import CheckpointFolder, Error, Saved, SaveFailed
from poseidon._start import communicator, init
from poseidon._stores import stores_of
from poseidon.tensorflow._base import meeting
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.patching import replaced
from poseidon.tensorflow._base.variables import form_of
from poseidon.tensorflow._callbacks.logs import SameLogs, Tally, catch_up, numbers
from poseidon.tensorflow._checkpoint import shuffling
from poseidon.tensorflow._checkpoint import state as _progress
from poseidon.tensorflow._checkpoint.cursor import Place
from poseidon.tensorflow._step.distribution import optimizers_of
from poseidon.tensorflow._weights import preprocessing

Reason = Literal["interval", "callback", "stop"]

_START = "start of the epoch/"
_SNAPSHOT = "iterator"

_numbers = itertools.count()


def _on_all(holds: bool) -> bool:
    return all(communicator().allgather("Checkpoint", holds))


def _drop(values: dict[str, Any], *prefixes: str) -> None:
    for name in [name for name in values if name.startswith(prefixes)]:
        del values[name]


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the state of `fit` in a folder on the chief's host, and resumes from it. Every worker's `fit` gets one.

    It saves after each epoch, and at intervals within one. A resumed `fit` goes on with each worker's next batch.
    If the job is asked to stop, it saves, and ends the program. `keep` is the number of checkpoints that stay.
    """

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 60, keep: int = 2) -> None:
        super().__init__()
        self._folder = CheckpointFolder(communicator().settled(), os.fspath(folder), {}, keep)
        self._every_seconds = every_seconds
        self._number = next(_numbers)
        self._fits = 0
        self._forms: list[str] = []
        self._saved: Saved | None = None
        self._notes: dict[str, Any] = {}  # Of `_saved`.
        self._step = 0
        self._is_attached = False
        self._start: dict[str, Array] = {}  # The variables at the start of the epoch, for a resume with other workers.

    @contextlib.contextmanager
    def attached(self, model: Any, data: Any, callbacks: Sequence[Any], agreement: SameLogs | None) -> Iterator[None]:
        """Round `fit`, since Keras tells a callback nothing of the data or of the other callbacks."""
        self.set_model(model)
        self._callbacks, self._agreement = callbacks, agreement
        self._open()
        if self._is_resuming() and self._saved and self._saved.is_own and "shuffling" in self._notes:
            shuffling.restore(data, self._notes["shuffling"])
        self._shuffling = shuffling.state_of(data)
        build = model._maybe_symbolic_build

        def take_iterator(iterator: Any = None, **others: Any) -> Any:
            if not self._is_attached:  # Later ones are the validation's.
                self._place, self._is_attached = Place(iterator, data), True
            return build(iterator=iterator, **others)

        def result_or_logs(logs: Any) -> Any:
            """An epoch may have no batch left."""
            return type(model)._get_metrics_result_or_logs(model, logs or self._logs)

        meeting.savers[self._number] = self._save_in_epoch
        try:
            with (
                replaced(model, "_maybe_symbolic_build", take_iterator),
                replaced(model, "_get_metrics_result_or_logs", result_or_logs),
            ):
                yield
        finally:
            del meeting.savers[self._number]
            self._is_attached, self._start = False, {}
            self._fits += 1
            model._initial_epoch = None

    def _open(self) -> None:
        if not self.model.built:
            raise Error("Checkpoint needs a model that is built; give it a keras.Input, or call it once before fit")
        if self.model.optimizer is not None and not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        variables = _progress.model_variables(self.model)
        forms = [form_of(each) for each in variables.values()]
        if not self._forms:
            self._saved, self._forms = self._folder.resume(_progress.values_of(variables), set()), forms
            if self._saved:
                notes = self._saved.notes
                self._notes = {"fit": 0} | json.loads(notes.get("keras", "{}")) | {"epoch": int(notes["epoch"])}
        elif forms != self._forms:
            raise Error(
                "this Checkpoint has served a fit of another model or optimizer, which a restart could then not "
                "resume; give each phase a Checkpoint and a folder of its own"
            )

    def _is_resuming(self) -> bool:
        return self._saved is not None and self._notes["fit"] == self._fits

    def _steps_taken(self) -> int:
        if communicator().is_asynchronous:
            return init().global_step
        inner = (getattr(each, "inner_optimizer", each) for each in optimizers_of(self.model))
        return max((int(each._iterations) for each in inner if isinstance(each, keras.Optimizer)), default=0)

    def _variables(self) -> dict[str, Any]:
        """All that an epoch's start needs, and that is the same on every worker."""
        return _progress.model_variables(self.model) | _progress.other_optimizers(self.model)

    def _own_variables(self) -> dict[str, Any]:
        return _progress.seeds(self.model) | _progress.metrics(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_attached:
            raise Error("Checkpoint is a callback for Keras's own `model.fit`")
        self._start = _progress.values_of(self._variables())
        self._logs: dict[str, Any] = {}
        self._is_cut_short = self._has_diverged = self._is_done = False
        self._values: dict[str, Any] | None = None  # What the first epoch still has to restore.
        if self._saved:
            self._resume(self._saved)
        self._step_offset = self._step - self._steps_taken()
        self._saved_at = time.monotonic()

    def _resume(self, saved: Saved) -> None:
        notes, epochs = self._notes, self.params["epochs"]
        values: dict[str, Any] = saved.model() | saved.state()
        self._step = saved.step
        stores_of(communicator()).start_at(self._step)
        start: dict[str, Any] = {}
        if not self._is_resuming():  # A later fit has saved it.
            notes = {"epoch": epochs}
        else:
            self._saved = None
            start = {name: values.pop(_START + name, values[name]) for name in notes.get("start", ())}
            self._choose_place(notes, values, start, saved.is_own)
            self._start = {name: np.frombuffer(each, np.uint8) for name, each in start.items()}
            _progress.restore_callbacks(self.model, self._callbacks, notes.get("callbacks", {}), values)
        self._is_done = notes["epoch"] >= epochs
        # The callbacks begin the epoch on the weights of its start. Whether it goes on from later ones is known then.
        _progress.assign(self._variables(), values if self._is_done else values | start)
        preprocessing.refresh(self.model)
        self.model._initial_epoch, self._values = notes["epoch"], values
        if self._is_done:
            self._start = _progress.values_of(self._variables())
            communicator().warn(f"the checkpoint has done all {epochs} epochs, so this fit trains nothing")

    def _choose_place(self, notes: dict[str, Any], values: dict[str, Any], start: dict[str, Any], is_own: bool) -> None:
        """Leaves in `notes` and `values` only what holds for this worker's data."""
        size, mark = communicator().size, notes.get("mark")
        workers = notes.get("workers", size)
        is_alike = mark is not None and workers == size and (not is_own or mark["layout"] == self._place.mark["layout"])
        is_alike = _on_all(is_alike)
        if not (is_alike and is_own):
            _drop(values, "seed", "metric", _SNAPSHOT)
            notes.pop("tally", None)
        if is_alike:
            if not (is_own or init().is_chief):  # They are of the chief's batches.
                notes["mark"]["prints"] = []
            return
        if start:
            change = f"{workers} workers, and this job has {size}" if workers != size else "other batches"
            self._go_back(values, start, f"with {change}")
        if mark is None:  # Format 1 has only the epoch.
            past_batches = notes["epoch"] * (self.params["steps"] or 0)
        else:
            past_batches = sum(mark["past_calls"]) * mark["layout"][-1] * workers // size
        notes["mark"] = self._place.mark_at_epoch(past_batches)

    def _go_back(self, values: dict[str, Any], start: dict[str, Any], cause: str) -> None:
        communicator().warn(
            f"the checkpoint is from within epoch {self._notes['epoch'] + 1} {cause}, so training goes back to the "
            "weights of that epoch's start"
        )
        _drop(values, "optimizer", "metric")
        values |= start
        self._notes.update(start=[], logs={}, tally=None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._logs = epoch, {}
        if self._values is not None:
            self._enter_epoch(self._values)
            self._values = None

    def _enter_epoch(self, values: dict[str, Any]) -> None:
        """Keras makes metrics, and any optimizer but the model's, in the first step. They are needed before it."""
        notes, model = self._notes, self.model
        batch = self._place.go_to(notes["mark"], values.get(_SNAPSHOT), _on_all)
        if notes.get("start") and _on_all(not self._place.mark["calls"]):
            self._go_back(values, self._start, "of data whose order does not repeat, as without a seed")
        is_within = bool(notes.get("start"))
        # The callbacks have begun the epoch, as by setting its rate. Within one, they had done that already.
        begun = {} if is_within else _progress.values_of(self._variables())
        if self._lacks(values, "metric"):
            with contextlib.suppress(Exception):  # A step of the user's need not call the model as Keras would.
                model._symbolic_build(data_batch=self._place.any_batch() if batch is None else batch)
        lacks = self._lacks(values, "optimizer") or self._lacks(values, "metric")
        all_lack, all_empty = zip(*communicator().allgather("Checkpoint's resume", (lacks, batch is None)), strict=True)
        # Otherwise a step makes them, and is undone. It also prepares a worker with no batch left to stand by.
        if any(all_lack) or len(set(all_empty)) > 1:
            own = _progress.values_of(_progress.seeds(model))
            model.train_function(iter([self._place.any_batch() if batch is None else batch]))
            stores_of(communicator()).finish()
            stores_of(communicator()).start_at(self._step)
            model.reset_metrics()
            values = own | values
        _progress.assign(self._variables() | self._own_variables(), values | begun)
        self._step_offset = self._step - self._steps_taken()
        if not is_within:
            self._start = self._start or {
                name: np.frombuffer(values[name], np.uint8) for name in self._variables() if name in values
            }
        self._logs = notes.get("logs", {})
        if self._agreement:
            self._agreement.tally = notes.get("tally") or Tally(steps=0, samples=0, logs={})

    def _lacks(self, values: Collection[str], kind: str) -> bool:
        variables = self._variables() | self._own_variables()
        return any(name.startswith(kind) and name not in variables for name in values)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._place.count_call()
        self._logs = logs or {}
        reason: Reason | None = None
        if init().should_stop:
            reason = "stop"
        elif self.model.stop_training and not self._place.has_ended_epoch():
            reason = "callback"
        elif time.monotonic() - self._saved_at >= self._every_seconds and not self._place.has_ended_epoch():
            reason = "interval"
        if communicator().is_asynchronous:
            self._save_alone(reason)
        else:
            words = meet(communicator(), Stage.checkpoint, (self._number, reason))
            self._save_in_epoch({reason for _, reason in words.values()})

    def _save_alone(self, reason: Reason | None) -> None:
        """Under staleness the workers meet only at the epoch's end, which may be too late for a job that must stop."""
        if reason in ("stop", "callback"):
            self.model.stop_training = self._is_cut_short = True
        if reason in ("stop", "interval"):
            self._save(self._epoch, is_within=True, must=False, together=False)

    def _save_in_epoch(self, reasons: Collection[str | None]) -> None:
        """A collective, also of the workers that have run out of batches."""
        if not any(reasons):
            return
        catch_up(self.model)
        self._is_cut_short = self._is_cut_short or "callback" in reasons
        self._save(self._epoch, is_within=True, must="stop" in reasons)
        if "stop" in reasons:
            sys.exit(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        losses = [each for key, each in numbers(logs).items() if key in ("loss", "val_loss")]
        mine = (self._is_cut_short, init().should_stop, not np.isfinite(losses).all())
        everyones = list(meet(communicator(), Stage.end_of_epoch, mine).values())
        self._is_cut_short, is_asked, self._has_diverged = np.any(everyones, axis=0).tolist()
        is_last, is_stopped = epoch + 1 == self.params["epochs"], self.model.stop_training
        if self._is_cut_short:
            if communicator().is_asynchronous:
                self.model.reset_metrics()  # They may be the validation's by now.
                self._save(epoch, is_within=True, must=is_asked)
        elif not (is_stopped and self._has_diverged):
            self._place.end_epoch()
            self._save(epoch + 1, is_within=False, must=is_asked or (is_last and not is_stopped))
            self._is_done = is_last
        if is_asked and not self._is_done:
            sys.exit(0)

    def on_train_end(self, logs: Any = None) -> None:
        """The weights may have changed since the last epoch, to their average or to the best."""
        if self._saved or self._is_cut_short or (self.model.stop_training and self._has_diverged):
            return
        # Only on some, if they have just taken what a callback did on the chief.
        has_changed = self._is_done and self._changed(_progress.values_of(self._variables()))
        if not _on_all(not (self.model.stop_training or has_changed)):
            self._save(self.params["epochs"], is_within=False, must=True)

    def _changed(self, values: dict[str, Array]) -> dict[str, Array]:
        """Of the values at the epoch's start."""
        return {k: each for k, each in self._start.items() if not np.array_equal(as_bytes(each), as_bytes(values[k]))}

    def _save(self, epoch: int, *, is_within: bool, must: bool, together: bool = True) -> None:
        self._step = self._step_offset + self._steps_taken()
        model = _progress.values_of(_progress.model_variables(self.model))
        others = _progress.values_of(_progress.other_optimizers(self.model))
        callbacks, state = _progress.state_of_callbacks(self._callbacks)
        state |= others | _progress.values_of(self._own_variables() if is_within else _progress.seeds(self.model))
        notes = {"fit": self._fits, "workers": communicator().size, "mark": self._place.mark}
        notes |= {"shuffling": self._shuffling, "callbacks": callbacks}
        if together and (snapshot := self._place.snapshot()) is not None:
            state[_SNAPSHOT] = snapshot
        if is_within:
            notes |= {"start": list(self._start), "logs": numbers(self._logs)}
            if not communicator().is_asynchronous:
                notes["tally"] = self._agreement.tally if self._agreement else None
            state |= {_START + name: each for name, each in self._changed(model | others).items()}
        else:
            self._start = model | others
        save = self._folder.save_together if together else self._folder.save
        try:
            save(self._step, model, state, {"epoch": str(epoch), "keras": json.dumps(notes)})
        except SaveFailed as error:  # The disk may have room again next time, and a callback may restore good weights.
            if must:
                raise
            communicator().warn(str(error))
        self._saved_at = time.monotonic()
