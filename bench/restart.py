"""Jobs on test hosts that lose processes and cables, and are restarted by psd_run."""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench.jobs import BIN
from bench.lab import Lab, make_lab
from bench.options import Options
from bench.table import Row

FAULTS = ["the chief is killed in mid-save", "a server is killed", "the master is killed", "a cable is pulled"]
FAULTS += ["a worker is killed"]
SEED = 1
TIMEOUT_S = 4
PATIENCE_S = 600


def _wait_until(condition: Callable[[], object], what: str, pause_s: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited in vain for {what}")
        time.sleep(pause_s)


class _Job:
    """The launcher has node0. The chief, whose disk alone has the checkpoints, has node1, and the master node2."""

    def __init__(self, lab: Lab, name: str, command: Sequence[object], cleanup: contextlib.ExitStack) -> None:
        self._lab = lab
        self._log = lab.folder / f"{name}.txt"
        self._checkpoints = lab.path(1, lab.private / name)
        hosts = ["--worker_nodes", "node1,node2", "--server_nodes", "node0,node2", "--master_node", "node2"]
        psd_run = [BIN / "psd_run", *hosts, "--scheme", "ps", "--timeout", TIMEOUT_S, "--max_restarts", 1000]
        argv = [*psd_run, "-x", "OMP_NUM_THREADS=1", "--", *command, "--checkpoint_dir", lab.private / name]
        with self._log.open("w") as log:
            self._launcher = subprocess.Popen([*lab.enter(0, lab.folder), *map(str, argv)], stdout=log, stderr=log)
        cleanup.callback(self._launcher.wait)
        cleanup.callback(self._launcher.kill)

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def is_over(self) -> bool:
        return self._launcher.poll() is not None

    def wait_for(self, text: str, count: int = 1) -> None:
        _wait_until(lambda: self.output().count(text) >= count or self.is_over(), text)

    def finish(self) -> None:
        if self._launcher.wait(PATIENCE_S) != 0:
            raise RuntimeError(f"the job has failed:\n{self.output()}")
        _wait_until(lambda: not any(map(self._lab.programs, range(3))), "the job's last process to end")

    def kill(self, hosts: Sequence[int], program: str, when: Callable[[], object] = lambda: True) -> bool:
        """Waits until there is one. Returns False if the job ends first."""
        while not self.is_over():
            pids = [pid for host in hosts for pid, name in self._lab.programs(host).items() if name == program]
            for _ in range(200 if pids else 0):
                if when():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pids[0], signal.SIGKILL)
                        return True
                time.sleep(0.001)
            time.sleep(0.02)
        return False

    def is_saving(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(each.stat().st_size for each in self._checkpoints.glob(".partial-*"))
        return False

    def suffer(self, fault: str, dice: random.Random) -> bool:
        """Returns whether it came about."""
        if "mid-save" in fault:
            _wait_until(lambda: not self.is_saving() or self.is_over(), "an earlier save's remains to go")
            is_killed = self.kill([1], "psd_worker", self.is_saving)
            time.sleep(0.1)
            return is_killed and self.is_saving()
        if "cable" in fault:
            host = dice.randrange(3)
            self._lab.cut(host)
            is_in_time = not self.is_over()
            time.sleep(dice.uniform(0, 3 * TIMEOUT_S))
            self._lab.reconnect(host)
            return is_in_time
        program = "ps_server" if "server" in fault else "ps_master" if "master" in fault else "psd_worker"
        return self.kill(dice.sample(range(3), 3), program)


def soak(options: Options) -> Iterator[Row]:
    """Faults at seeded random moments. Every job must end with the uninterrupted weights, and leave no process."""
    dice = random.Random(SEED)
    due = collections.deque(FAULTS[:4] if options.quick else dice.sample(FAULTS * 10, 50))
    counts = collections.Counter(due)
    with make_lab(3) as lab, contextlib.ExitStack() as cleanup:
        report = lab.folder / "report.json"
        command = ["psd_worker", "--batch", 8, "--max_steps", 100 if options.quick else 600, "--schedule", "cosine"]
        command += ["--checkpoint_steps", 10, "--report", report]
        expected, restarts = None, 0
        for number in itertools.count():
            job = _Job(lab, f"job{number}", command, cleanup)
            job.wait_for("the logs are in")
            while expected and due and not job.is_over():
                time.sleep(dice.uniform(0, 1 if options.quick else 6))
                if job.suffer(due[0], dice):
                    due.popleft()
            job.finish()
            checksums = json.loads(report.read_text())["checksums"]
            report.unlink()
            if checksums != (expected := expected or checksums):
                raise RuntimeError(f"the weights have checksums {checksums}, and not {expected}:\n{job.output()}")
            restarts += job.output().count("psd_run: restart ")
            if not due:
                break
    for what, count in sorted(counts.items()):
        yield {"what": what, "count": count}
    yield {"what": "restarts", "count": restarts}
    yield {"what": "jobs that ended with the uninterrupted weights", "count": number}


def restart(options: Options) -> Iterator[Row]:
    """From the kill of a worker until the restarted job has taken a step."""
    script = Path(__file__).parents[1] / "examples/long_job.py"
    programs: dict[str, tuple[str, list[object]]] = {
        "psd_worker": ("psd_worker", ["psd_worker", "--checkpoint_steps", 20, "--max_steps", 10**6]),
        "examples/long_job.py": (Path(sys.executable).name, [sys.executable, script, "--steps", 10**6]),
    }
    for name, (program, command) in list(programs.items())[: 1 if options.quick else None]:
        with make_lab(3) as lab, contextlib.ExitStack() as cleanup:
            job, times = _Job(lab, "job", command, cleanup), []
            job.wait_for("loss")
            for turn in range(1 if options.quick else 5):
                time.sleep(1 if options.quick else 12)  # For a checkpoint.
                start = time.monotonic()
                job.kill([1 + turn % 2], program)
                job.wait_for("psd_run: restart ", turn + 1)
                job.wait_for("loss", job.output().count("loss") + 1)
                times.append(time.monotonic() - start)
            if job.is_over():
                raise RuntimeError(f"the job has failed:\n{job.output()}")
        yield {"program": name, "median s": statistics.median(times), "longest s": max(times)}
