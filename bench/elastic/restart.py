"""A job on test hosts that loses a process, and is restarted by psd_run."""

import contextlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.elastic.watched import Watched
from bench.jobs import BIN
from bench.lab import make_lab
from bench.options import Options
from bench.table import Row

LONG_JOB = Path(__file__).parents[2] / "examples/long_job.py"


def restart(options: Options) -> Iterator[Row]:
    """From the kill of a worker until the restarted job has taken a step."""
    programs: dict[str, tuple[str, list[object]]] = {
        "psd_worker": ("psd_worker", ["psd_worker", "--checkpoint_steps", 20, "--max_steps", 10**6]),
        "examples/long_job.py": (Path(sys.executable).name, [sys.executable, LONG_JOB, "--steps", 10**6]),
    }
    hosts = ["--worker_nodes", "node1,node2", "--server_nodes", "node0,node2", "--master_node", "node2"]
    psd_run = [BIN / "psd_run", *hosts, "--scheme", "ps", "--max_restarts", 5, "-x", "OMP_NUM_THREADS=1"]
    for name, (program, command) in list(programs.items())[: 1 if options.quick else None]:
        with make_lab(3) as lab, contextlib.ExitStack() as cleanup:
            argv = [*lab.enter(0, lab.folder), *psd_run, "--", *command, "--checkpoint_dir", lab.private / "saved"]
            job, times = Watched(argv, cleanup), []
            job.wait_for("loss")
            for turn in range(1 if options.quick else 5):
                time.sleep(1 if options.quick else 12)  # For a checkpoint.
                victim = next(pid for pid, each in lab.programs(1 + turn % 2).items() if each == program)
                start = time.monotonic()
                os.kill(victim, signal.SIGKILL)
                restarted, _ = job.wait_for("psd_run: restart ", start)
                times.append(job.wait_for("loss", restarted)[0] - start)
        yield {"program": name, "median s": statistics.median(times), "longest s": max(times)}
