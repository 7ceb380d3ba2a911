"""Keeps the callbacks of several workers from writing to one file."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from poseidon._start import communicator
from poseidon.tensorflow._base.patching import replaced

_PATHS = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.BackupAndRestore: "backup_dir",
}


def _path_of(callback: Any) -> str | None:
    """None for a subclass, which may do more than write."""
    if type(callback) not in _PATHS:
        return None
    path = str(getattr(callback, _PATHS[type(callback)]))
    return path if "://" in path else os.path.realpath(path)


def _taken(paths: Sequence[str]) -> set[str]:
    """A collective. Returns the paths that an earlier worker has too, on storage where its marker file shows."""
    with contextlib.ExitStack() as stack:
        markers: dict[str, str | None] = {}
        for path in paths:
            if "://" in path:
                markers[path] = None
                continue
            with contextlib.suppress(OSError):  # The callback will say why it cannot write there.
                folder = next(each for each in Path(path).parents if each.is_dir())
                markers[path] = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".poseidon")).name
        earlier = communicator().allgather("the files of fit()", markers)[: communicator().rank]
        taken = {path for theirs in earlier for path, each in theirs.items() if each is None or Path(each).exists()}
        communicator().allgather("the files of fit()", None)  # The markers stay until all have looked.
    return taken


def _without_saving(should_save: Callable[..., bool]) -> Callable[..., bool]:
    """ModelCheckpoint still follows the best value."""
    return lambda *args, **kwargs: should_save(*args, **kwargs) and False


def with_one_writer(callbacks: Sequence[Any], stack: contextlib.ExitStack) -> list[Any]:
    """A collective. Returns the callbacks that this worker runs while the stack lasts."""
    paths = [_path_of(each) for each in callbacks]
    taken, kept = _taken(list(filter(None, paths))), []
    for callback, path in zip(callbacks, paths, strict=True):
        if path in taken:
            if not isinstance(callback, keras.callbacks.ModelCheckpoint):
                continue
            stack.enter_context(replaced(callback, "_should_save_model", _without_saving(callback._should_save_model)))
        kept.append(callback)
    return kept
