"""Brings a `fit` to the state that a checkpoint holds.

Keras resets things when training begins and again when an epoch does, so the state comes back in three parts.
"""

import contextlib
import json
from typing import Any

import numpy as np

from poseidon._native import Saved
from poseidon._start import communicator, init
from poseidon._stores import stores_of
from poseidon.tensorflow._callbacks.logs import Progress
from poseidon.tensorflow._callbacks.weights import share_state
from poseidon.tensorflow._checkpoint import shuffling
from poseidon.tensorflow._checkpoint.cursor import on_all
from poseidon.tensorflow._checkpoint.state import EPOCH_START, SNAPSHOT, FitState, assign, values_of
from poseidon.tensorflow._weights import preprocessing


class Resume:
    def __init__(self, saved: Saved) -> None:
        self._notes: dict[str, Any] = json.loads(saved.notes.get("keras", "{}"))
        self._values: dict[str, Any] = saved.model() | saved.state()
        self._is_own = saved.is_own
        self._has_exact_place = False
        self._epoch = int(saved.notes["epoch"])
        self.step = saved.step
        self.fit_number: int = self._notes.get("fit", 0)

    def restore_shuffling(self, data: Any) -> None:
        """Before Keras looks into the data."""
        if self._is_own:
            shuffling.restore(data, self._notes.get("shuffling", {}))

    def begin_training(self, fit: FitState, epochs: int, steps_per_epoch: int | None) -> int:
        """Returns the first epoch to train. A `fit` before the one that saved has none left."""
        epoch = epochs
        stores_of(communicator()).start_at(self.step)
        if fit.number == self.fit_number:
            epoch, values = self._epoch, self._values
            start = {name: values.pop(EPOCH_START + name, values[name]) for name in self._notes.get("start", ())}
            fit.epoch_start = {name: np.frombuffer(each, np.uint8) for name, each in start.items()}
            self._choose_position(fit, steps_per_epoch or 0)
            fit.restore_callbacks(self._notes.get("callbacks", {}), self._values)
        # The callbacks begin an epoch on the weights of its start. `begin_epoch` brings those from within the epoch.
        assign(fit.shared_variables(), self._values | (fit.epoch_start if epoch < epochs else {}))
        preprocessing.refresh(fit.model)
        if epoch >= epochs:
            fit.epoch_start = values_of(fit.shared_variables())
            communicator().warn(f"the checkpoint has done all {epochs} epochs, so this fit trains nothing")
        return epoch

    def _drop(self, *prefixes: str) -> None:
        self._values = {name: each for name, each in self._values.items() if not name.startswith(prefixes)}

    def _choose_position(self, fit: FitState, steps_per_epoch: int) -> None:
        """Keeps only the notes and values that hold for this worker's data."""
        size, position = communicator().size, self._notes.get("mark")
        workers = self._notes.get("workers", size)
        has_same_batches = on_all(
            position is not None
            and workers == size
            and (not self._is_own or position["layout"] == fit.cursor.position["layout"])
        )
        if not (has_same_batches and self._is_own):
            self._drop("seed", "metric", SNAPSHOT)
            self._notes.pop("tally", None)
        if fit.elastic and "elastic" in self._notes:
            fit.elastic.go_on_from(self._epoch, self._notes["elastic"])
            self._notes["mark"] = fit.cursor.position_after(0) | dict.fromkeys(("calls", "taken"), fit.elastic.skipped)
            self._has_exact_place = True
            return
        if has_same_batches:
            if not (self._is_own or init().is_chief):  # The checksums are those of the chief's batches.
                self._notes["mark"]["prints"] = []
            return
        if fit.epoch_start:
            change = f"{workers} workers, and this job has {size}" if workers != size else "other batches"
            self._go_back(fit, f"with {change}")
        if position is None:  # Format 1 has only the epoch.
            past_batches = self._epoch * steps_per_epoch
        else:
            past_batches = sum(position["past_calls"]) * position["layout"][-1] * workers // size
        self._notes["mark"] = fit.cursor.position_after(past_batches)

    def _go_back(self, fit: FitState, cause: str) -> None:
        communicator().warn(
            f"the checkpoint is from within epoch {self._epoch + 1} {cause}, so training goes back to the weights of "
            "that epoch's start"
        )
        self._drop("optimizer", "metric")
        self._values |= fit.epoch_start
        self._notes.update(start=[], logs={}, tally=None)

    def begin_epoch(self, fit: FitState) -> None:
        """After the other callbacks have begun the first epoch."""
        batch = fit.cursor.seek(self._notes["mark"], self._values.get(SNAPSHOT))
        if self._notes.get("start") and not self._has_exact_place and on_all(not fit.cursor.position["calls"]):
            self._go_back(fit, "of data whose order does not repeat, as without a seed")
        is_within = bool(self._notes.get("start"))
        # The callbacks may have set the epoch's rate. A checkpoint from within the epoch has that already.
        begun = {} if is_within else values_of(fit.shared_variables())
        seeds = values_of(fit.seeds())
        self._make_variables(fit, batch)
        assign(fit.shared_variables() | fit.own_variables(), seeds | self._values | begun)
        if fit.same_logs:
            share_state(fit.model)
        fit.step, fit.logs = self.step, self._notes.get("logs", {})
        if not (is_within or fit.epoch_start):
            names = fit.shared_variables().keys() & self._values.keys()
            fit.epoch_start = {name: np.frombuffer(self._values[name], np.uint8) for name in sorted(names)}
        if fit.same_logs:
            fit.same_logs.progress = Progress(**self._notes.get("tally") or {})

    def _lacks(self, fit: FitState, *prefixes: str) -> bool:
        variables = fit.shared_variables() | fit.own_variables()
        return any(name.startswith(prefixes) and name not in variables for name in self._values)

    def _make_variables(self, fit: FitState, batch: Any) -> None:
        """Keras makes the metrics, and any optimizer but the model's, only in the first step."""
        if self._lacks(fit, "metric"):
            with contextlib.suppress(Exception):  # A step of the user's need not call the model as Keras would.
                fit.model._symbolic_build(data_batch=fit.cursor.any_batch() if batch is None else batch)
        mine = self._lacks(fit, "optimizer", "metric"), batch is None
        lacking, out_of_batches = zip(*communicator().allgather("Checkpoint's resume", mine), strict=True)
        # Otherwise a step makes them, and is undone. It also prepares a worker with no batch left to stand by.
        if any(lacking) or len(set(out_of_batches)) > 1:
            fit.model.train_function(iter([fit.cursor.any_batch() if batch is None else batch]))
            stores_of(communicator()).finish()
            stores_of(communicator()).start_at(self.step)
            fit.model.reset_metrics()
