"""What the callbacks for the trainer libraries share. Those keep checkpoints of their own, in a shared folder."""

import signal
import sys
from pathlib import Path
from typing import NoReturn

from poseidon import _native
from poseidon._native import Error
from poseidon._start import communicator, init
from poseidon.torch._step.reducer import reducer


def choose_checkpoint(folder: Path, newest: Path | None, given: object) -> object:
    """A collective. What to resume from: the `newest` in the folder, or else the one that the script has `given`."""
    expected_step = _native.declare_resumable()
    comm = communicator()
    everyones = comm.allgather("the search for a checkpoint", (newest and newest.name, expected_step))
    for worker, (name, _) in enumerate(everyones):
        if name != everyones[0][0]:
            raise Error(
                f"{comm.native.worker_name(worker)} and the chief see different checkpoints in {folder}; a trainer "
                "library needs that folder on storage that all hosts share"
            )
    if expected_step and newest is None:
        raise Error(
            f"this job has saved step {expected_step}, but {folder} has no checkpoint, and it does not start over"
        )
    if newest and given and Path(str(given)) != newest:
        comm.warn(f"the job goes on from {newest}, and not from {given}; to start from that, use an empty folder")
    return str(newest) if newest else given


def begin_training(step: int, has_own_checkpoint: bool) -> None:
    _native.intercept_stop_signal(signal.SIGTERM)  # The library may have set a handler, which would not save.
    if has_own_checkpoint:
        note_saved(step)


def note_saved(step: int) -> None:
    if init().is_chief:
        _native.note_saved(step)


def should_stop() -> bool:
    """After each step. The request travels with the gradients, or with a roll call if those take another way."""
    if not any(replica.is_attached for replica in reducer().replicas()):
        communicator().allgather("the end of a step", None)
    return init().should_stop


def end_after_save() -> NoReturn:
    init().barrier()
    sys.exit(0)
