"""What staleness gains when workers are slow, and what it costs in accuracy."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.options import Options
from bench.table import Row

PATTERNS = {
    "pauses": ("each pauses for three steps in a random fifth of its steps", "5"),
    "slow": ("one is three times as slow", "unbounded"),
}


def _run(pattern: str, batches: int, staleness: str) -> dict[str, float]:
    psd_run = [Path(sys.executable).with_name("psd_run"), "-n", 3, "--servers", 1, "--staleness", staleness]
    job = [sys.executable, Path(__file__).parent / "workers/straggler_job.py", pattern, batches, staleness]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1] / "examples")}
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([*map(str, [*psd_run, "--", *job])], cwd=folder, env=env, text=True)
    figures: dict[str, float] = json.loads(output.splitlines()[-1])
    return figures


def stragglers(options: Options) -> Iterator[Row]:
    """Three PyTorch workers and a server train on four epochs of Fashion-MNIST. A step sleeps for 20 ms."""
    batches = 30 if options.quick else 3750
    for pattern, (what, staleness) in list(PATTERNS.items())[: 1 if options.quick else None]:
        synchronous, stale = _run(pattern, batches, "0"), _run(pattern, batches, staleness)
        yield {
            "workers": what,
            "staleness": staleness,
            "synchronous images/s": synchronous["images/s"],
            "images/s": stale["images/s"],
            "times as fast": stale["images/s"] / synchronous["images/s"],
            "synchronous accuracy %": 100 * synchronous["accuracy"],
            "accuracy %": 100 * stale["accuracy"],
        }
