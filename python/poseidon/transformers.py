"""Lets a script under Hugging Face's Trainer stop, resume and resize: give the Trainer a `Checkpoint`."""

import functools
import re
from pathlib import Path
from typing import Any

import transformers

from poseidon._native import Error, forbid_resize
from poseidon.torch._checkpoint import library

__all__ = ["Checkpoint"]

_MISCOUNTS = "would miscount its epochs with another number of workers"


class Checkpoint(transformers.TrainerCallback):  # type: ignore[misc]
    """`train` resumes from the newest checkpoint in `output_dir`. If the job is asked to stop, the Trainer saves."""

    def __init__(self) -> None:
        self._is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.save_only_model:
            forbid_resize("the Trainer has `save_only_model`, and would lose its optimizer")
        if args.max_steps <= 0:
            forbid_resize(f"the Trainer {_MISCOUNTS}; give it `max_steps`")
            steps_per_epoch = state.max_steps / args.num_train_epochs
            if abs((state.epoch or 0) * steps_per_epoch - state.global_step) > 2:
                raise Error(f"the checkpoint has other batches, and the Trainer {_MISCOUNTS}; give it `max_steps`")
        library.begin_training(state.global_step, _newest_in(Path(args.output_dir)) is not None)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_stopping = not control.should_training_stop and library.should_stop()
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        library.note_saved(state.global_step)
        if self._is_stopping and not control.should_training_stop:
            library.end_after_save()


def _newest_in(folder: Path) -> Path | None:
    """The Trainer writes its state last, so a checkpoint that lacks it was cut short."""
    whole = (each.parent for each in folder.glob("checkpoint-*/trainer_state.json") if each.stat().st_size)
    steps = {int(found[1]): each for each in whole if (found := re.fullmatch(r"checkpoint-(\d+)", each.name))}
    return steps[max(steps)] if steps else None


_trainers_train = transformers.Trainer.train


@functools.wraps(_trainers_train)
def _train(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    """No callback is asked where to resume from."""
    if any(isinstance(each, Checkpoint) for each in trainer.callback_handler.callbacks):
        folder = Path(trainer.args.output_dir)
        given = None if resume_from_checkpoint is True else resume_from_checkpoint
        resume_from_checkpoint = library.choose_checkpoint(folder, _newest_in(folder), given)
    return _trainers_train(trainer, resume_from_checkpoint, *args, **kwargs)


transformers.Trainer.train = _train
