"""Lets a script under Lightning stop, resume and resize: give its Trainer a `Checkpoint`."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

import lightning

from poseidon._interval import Interval
from poseidon._start import communicator
from poseidon.torch._checkpoint import library

__all__ = ["Checkpoint"]


class Checkpoint(lightning.Callback):  # type: ignore[misc]
    """Keeps Lightning's checkpoint in the folder, and `fit` resumes from it.

    It saves at intervals and at the end. If the job is asked to stop, it saves, and ends the program.
    """

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 60) -> None:
        self.path = Path(folder, "poseidon.ckpt")
        self._every_seconds = every_seconds

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step
        self._interval = Interval(communicator(), self._step, None, self._every_seconds)
        library.begin_training(self._step, self.path.exists())

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        if trainer.global_step == self._step:  # The gradients are being accumulated.
            return
        self._step = trainer.global_step
        if self._step != trainer.max_steps and library.should_stop():
            self._save(trainer)
            library.end_after_save()
        if self._interval.has_passed(self._step):
            self._save(trainer)
            self._interval.restart(self._step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Any) -> None:
        """Lightning's own writing is whole or not at all only if TMPDIR is on the folder's file system."""
        draft = self.path.with_suffix(".partial")
        trainer.save_checkpoint(draft, weights_only=False)
        if trainer.is_global_zero:
            draft.replace(self.path)
        library.note_saved(trainer.global_step)


_lightnings_fit = lightning.Trainer.fit


@functools.wraps(_lightnings_fit)
def _fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """No callback is asked where to resume from."""
    call = inspect.signature(_lightnings_fit).bind(trainer, *args, **kwargs)
    for path in (each.path for each in trainer.callbacks if isinstance(each, Checkpoint)):
        given = call.arguments.get("ckpt_path")
        call.arguments["ckpt_path"] = library.choose_checkpoint(path.parent, path if path.exists() else None, given)
    return _lightnings_fit(*call.args, **call.kwargs)


lightning.Trainer.fit = _fit
