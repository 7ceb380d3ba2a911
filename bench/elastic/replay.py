"""Checks the weights of a job that has been resized, against one process that is fed the same combined batches.

The model is linear, and learns noise at a low rate. So rounding does not grow, and a wrong step does not fade.
"""

import json
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.sites import BenchError

BATCH = 4
RATE = 0.0003


def write_problem(folder: Path) -> list[str]:
    """Returns psd_worker's flags for it, without the batch."""
    random = np.random.default_rng(0)
    for part, count in (("train", 1009), ("t10k", 10)):
        images, labels = random.integers(0, 256, (count, 12, 10)), random.integers(0, 10, count)
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    (folder / "linear.toml").write_text('[[layer]]\ntype = "flatten"\n[[layer]]\ntype = "linear"\noutputs = 10\n')
    return ["--model", str(folder / "linear.toml"), "--data", str(folder), "--lr", str(RATE), "--momentum", "0.5"]


def _opened(path: Path) -> Any:
    from safetensors import safe_open  # The GPU kit has none.

    return safe_open(path, "numpy")


def _metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return dict(file.metadata())


def _weights(path: Path) -> NDArray[np.float32]:
    with _opened(path) as file:
        return np.array(file.get_tensor("1.weight"))


def newest_checkpoint(folders: Iterable[Path]) -> Path:
    def age(path: Path) -> tuple[int, str]:
        return json.loads(_metadata(path)["origin"])["resumes"], path.name

    return max((path for folder in folders for path in folder.glob("step-*.safetensors")), key=age)


def _train_alone(command: Sequence[object], batches: Sequence[Sequence[int]], steps: int) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        for (_, batch), end in zip(batches, [first for first, _ in batches[1:]] + [steps], strict=True):
            argv = [*command, "--batch", batch, "--max_steps", end, "--checkpoint_dir", folder]
            subprocess.run(list(map(str, argv)), env={"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL)
        return _weights(newest_checkpoint([Path(folder)]))


def check_weights(command: Sequence[object], checkpoint: Path) -> list[list[int]]:
    """Returns each combined batch with its first step. The error must be far below what a single step changes."""
    metadata = _metadata(checkpoint)
    batches: list[list[int]] = json.loads(json.loads(metadata["notes"])["combined_batches"])
    steps, found = int(metadata["step"]), _weights(checkpoint)
    error = np.linalg.norm(found - _train_alone(command, batches, steps))
    with _opened(checkpoint) as file:
        one_step = RATE * np.linalg.norm(file.get_tensor("state/velocity/1.weight"))
    if not error < one_step / 10:
        raise BenchError(f"after {steps} steps of {batches}, the weights are off by {error / one_step:.2g} steps")
    return batches
