"""The callback that decides when `fit` saves, and when a job that is asked to stop ends."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import keras
import numpy as np

from poseidon._native import CheckpointFolder, Error, SaveFailed, stop_can_wait
from poseidon._start import communicator, init
from poseidon.tensorflow._base import meeting
from poseidon.tensorflow._base.context import exchanges_updates, now
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.patching import replaced
from poseidon.tensorflow._base.variables import form_of
from poseidon.tensorflow._callbacks.logs import numbers
from poseidon.tensorflow._callbacks.weights import catch_up
from poseidon.tensorflow._checkpoint.cursor import Cursor, on_all
from poseidon.tensorflow._checkpoint.resume import Resume
from poseidon.tensorflow._checkpoint.state import FitState, model_variables, values_of

Reason = Literal["interval", "callback", "stop"]
"""For a save within an epoch: the time has come, a callback has set `stop_training`, or the job is asked to stop."""

_numbers = itertools.count()


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the state of `fit` in a folder on the chief's host, and resumes from it. Every worker's `fit` gets one.

    It saves in the background, after each epoch and at intervals. A resume goes on with each worker's next batch.
    If the job is asked to stop, it saves, and ends the program. `keep` is the number of checkpoints that stay.
    """

    _fit: FitState
    """Only while a `fit` lasts."""

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 60, keep: int = 2) -> None:
        super().__init__()
        self._folder = CheckpointFolder(communicator().settled(), os.fspath(folder), {}, keep)
        self._every_seconds = every_seconds
        self._number = next(_numbers)
        self._fit_numbers = itertools.count()
        self._forms: list[str] = []
        self._saved_step = 0
        self._found: Resume | None = None  # From the folder, until the `fit` that saved it begins.
        self._resume: Resume | None = None  # From then until that fit's first epoch.

    @contextlib.contextmanager
    def attached(self, model: Any, data: Any, callbacks: Sequence[Any]) -> Iterator[None]:
        """Round `fit`, since Keras tells a callback nothing of the data or of the other callbacks."""
        self.set_model(model)
        self._open(model)
        number = next(self._fit_numbers)
        if self._found and self._found.fit_number == number:
            self._found.restore_shuffling(data)
        fit = FitState(model, data, callbacks, number)
        build = model._maybe_symbolic_build

        def take_iterator(iterator: Any = None, **others: Any) -> Any:
            if not hasattr(fit, "cursor"):  # Later iterators are the validation's.
                fit.cursor = Cursor(iterator, data)
            return build(iterator=iterator, **others)

        def result_or_logs(logs: Any) -> Any:
            """A resumed epoch may have no batch left, and so no logs of its own."""
            return type(model)._get_metrics_result_or_logs(model, logs or fit.logs)

        meeting.savers[self._number] = self._save_in_epoch
        try:
            with (
                replaced(self, "_fit", fit),
                replaced(model, "_maybe_symbolic_build", take_iterator),
                replaced(model, "_get_metrics_result_or_logs", result_or_logs),
            ):
                yield
        finally:
            del meeting.savers[self._number]
            self._resume = model._initial_epoch = None
            with contextlib.suppress(SaveFailed):  # It has printed its warning.
                self._folder.wait()

    def _open(self, model: Any) -> None:
        if not model.built:
            raise Error("Checkpoint needs a model that is built; give it a keras.Input, or call it once before fit")
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = model_variables(model)
        forms = [form_of(each) for each in variables.values()]
        if not self._forms:
            saved = self._folder.resume(values_of(variables), set())
            self._found, self._forms = Resume(saved) if saved else None, forms
        elif forms != self._forms:
            raise Error(
                "this Checkpoint has served a fit of another model or optimizer, which a restart could then not "
                "resume; give each phase a Checkpoint and a folder of its own"
            )

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self, "_fit"):
            raise Error("Checkpoint is a callback for Keras's own `model.fit`")
        self._fit.epoch_start = values_of(self._fit.shared_variables())
        # A save within an epoch has the values of its start too.
        self._folder.reserve(2 * sum(each.nbytes for each in self._fit.epoch_start.values()))
        self._is_cut_short = self._has_diverged = self._is_done = False
        if found := self._found:
            epochs = self.params["epochs"]
            self.model._initial_epoch = found.begin_training(self._fit, epochs, self.params["steps"])
            self._saved_step, self._is_done = found.step, self.model._initial_epoch >= epochs
            if found.fit_number == self._fit.number:
                self._found, self._resume = None, found
                if now.updates:
                    now.updates.is_resumed = True
        self._fit.step = self._saved_step
        self._saved_at = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._fit.logs = epoch, {}
        if self._resume:
            self._resume.begin_epoch(self._fit)
            self._resume = None

    def _reason_to_save(self) -> Reason | None:
        """Each worker reads its own clock, since any worker may have run out of batches."""
        # With other data, a resize would go back to the epoch's start. So one that can wait takes place at its end.
        if init().should_stop and (self._fit.elastic or not stop_can_wait()):
            return "stop"
        if self._fit.cursor.has_ended_epoch():
            return None
        if self.model.stop_training:
            return "callback"
        return "interval" if time.monotonic() - self._saved_at >= self._every_seconds else None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._fit.cursor.count_call()
        self._fit.logs = logs or {}
        if communicator().is_asynchronous:
            self._save_alone(self._reason_to_save())
        else:
            meet(Stage.checkpoint, (self._number, self._reason_to_save()))  # It calls `_save_in_epoch`.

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
        if exchanges_updates():
            now.updates.show_all()
        self._is_cut_short = self._is_cut_short or "callback" in reasons
        self._save(self._epoch, is_within=True, must="stop" in reasons)
        if "stop" in reasons:
            sys.exit(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        losses = [each for key, each in numbers(logs).items() if key in ("loss", "val_loss")]
        mine = (self._is_cut_short, init().should_stop, not np.isfinite(losses).all())
        everyones = list(meet(Stage.end_of_epoch, mine).values())
        self._is_cut_short, must_stop, self._has_diverged = np.any(everyones, axis=0).tolist()
        is_last, is_stopped = epoch + 1 == self.params["epochs"], self.model.stop_training
        if self._is_cut_short:
            if communicator().is_asynchronous:
                self.model.reset_metrics()  # They may be the validation's by now.
                self._save(epoch, is_within=True, must=must_stop)
        elif not (is_stopped and self._has_diverged):
            self._fit.cursor.end_epoch()
            self._save(epoch + 1, is_within=False, must=must_stop or (is_last and not is_stopped))
            self._is_done = is_last
        if must_stop and not self._is_done:
            sys.exit(0)

    def on_train_end(self, logs: Any = None) -> None:
        """The weights may have changed since the last epoch, to their average or to the best."""
        if self._found or self._is_cut_short or (self.model.stop_training and self._has_diverged):
            return
        # They change only on the other workers, if those have just taken what a callback did on the chief.
        has_changed = self._is_done and self._fit.changed_in_epoch(values_of(self._fit.shared_variables()))
        if not on_all(not (self.model.stop_training or has_changed)):
            self._save(self.params["epochs"], is_within=False, must=True)

    def _save(self, epoch: int, *, is_within: bool, must: bool, together: bool = True) -> None:
        if exchanges_updates():
            self._fit.step = init().broadcast(self._fit.step)  # A loss scale makes one worker skip a step.
        self._saved_step = self._fit.step
        save = self._folder.save_together if together else self._folder.save
        try:
            save(self._saved_step, *self._fit.capture(epoch, is_within, together), waits=must)
        except SaveFailed as error:  # The disk may have room again next time, and a callback may restore good weights.
            if must:
                raise
            communicator().warn(str(error))
        self._saved_at = time.monotonic()
