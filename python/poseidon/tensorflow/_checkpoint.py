"""Saves the state of `model.fit`, and resumes it."""

import os
import sys
import time
from typing import Any

import keras
import numpy as np

from poseidon._arrays import Array, as_bytes, export
from poseidon._native import CheckpointFolder, Error, SaveFailed
from poseidon._start import init, link
from poseidon._values import ADDABLE
from poseidon.tensorflow._variables import Named, numbered


def _storable(variables: Named) -> dict[str, Array]:
    arrays = {name: np.asarray(each.numpy()) for name, each in variables.items()}
    return {name: export(each) if each.dtype.name in ADDABLE else as_bytes(each) for name, each in arrays.items()}


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the model's and its optimizer's variables in a folder on the chief's host. Every worker's `fit` gets one.

    It saves after each epoch, and at intervals within one. A resumed `fit` starts with the epoch that was unfinished.
    If the job is asked to stop, it saves, and ends the program.
    """

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 60, keep: int = 2) -> None:
        super().__init__()
        self._folder = CheckpointFolder(link().settled(), os.fspath(folder), {}, keep)
        self._every_seconds = every_seconds
        self._has_resumed = False
        self._step = 0

    def _variables(self) -> Named:
        return numbered("weight", self.model.weights) | numbered("optimizer", self.model.optimizer.variables)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise Error("Checkpoint needs a model that is built; give it a keras.Input, or call it once before fit")
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        if not self._has_resumed and (saved := self._folder.resume(_storable(self._variables()), set())):
            self._step, values, notes = saved.step, saved.model(), saved.notes
            for name, variable in self._variables().items():
                variable.assign(np.frombuffer(values[name], variable.numpy().dtype).reshape(variable.shape))
            self.model._initial_epoch = int(notes["epoch"])
            link().stores.start_at(self._step)
            if self.model._initial_epoch >= self.params["epochs"]:
                link().warn(f"the checkpoint has done all {self.params['epochs']} epochs, so this fit trains nothing")
        self._has_resumed = True
        self._step_offset = self._step - init().global_step
        self._saved_at = time.monotonic()
        self._is_cut_short = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if init().should_stop:
            self.model.stop_training = self._is_cut_short = True
            self._save(self._epoch)  # Keras validates before it ends the epoch, which may take too long.
        elif time.monotonic() - self._saved_at >= self._every_seconds:
            self._try_to_save(self._epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_cut_short, is_asked = init().allgather(np.array([self._is_cut_short, init().should_stop])).any(axis=0)
        is_last = epoch + 1 == self.params["epochs"]
        if is_cut_short or (is_asked and not is_last):
            self._save(epoch + (not is_cut_short))
            sys.exit(0)
        (self._save if is_last else self._try_to_save)(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        if self.model.stop_training:  # It has ended early, and may have gone back to its best weights.
            self._save(self.params["epochs"])

    def _save(self, epoch: int) -> None:
        self._step = self._step_offset + init().global_step
        if init().is_chief:
            self._folder.save(self._step, _storable(self._variables()), {}, {"epoch": str(epoch)})

    def _try_to_save(self, epoch: int) -> None:
        try:
            self._save(epoch)
        except SaveFailed as error:
            link().warn(str(error))
        self._saved_at = time.monotonic()
