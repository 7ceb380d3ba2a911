"""What a resize and a save cost a job."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.elastic.restart import LONG_JOB
from bench.elastic.watched import Watched
from bench.jobs import BIN
from bench.lab import Lab, make_lab
from bench.options import Options
from bench.table import Row

WORKERS = Path(__file__).parents[1] / "workers"
CHANGES = ["1 to 2", "2 to 3", "3 to 2"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "POSEIDON_TOKEN": "0123456789abcdef"}


def _task(index: int, meet: str, *flags: object) -> list[object]:
    tasks = ["--tasks", 3, "--task_index", index, "--meet", meet, "--servers", 0]
    return [BIN / "psd_run", *tasks, "--min_workers", 1, *flags]


def joins(options: Options) -> Iterator[Row]:
    """psd_worker in three terminals: task 0 starts, 1 and 2 join 20 and 40 s later, and 1 gets SIGTERM after 60 s."""
    apart_s, epochs = (4, 2) if options.quick else (20, 20)
    command = ["--", "psd_worker", "--epochs", epochs, "--schedule", "cosine", "--checkpoint_dir", "saved"]
    for name, flags in {"synchronous": [], "staleness 2": ["--staleness", "2"]}.items():
        for changes in (True, False):
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
                tasks = []
                for index in range(3 if changes else 2):
                    tasks.append(Watched(_task(index, "meeting", *flags, *command), cleanup, ENVIRONMENT, Path(folder)))
                    time.sleep(apart_s * changes)
                if changes:
                    tasks[1].process.terminate()
                    tasks.pop(1).wait(-signal.SIGTERM)
                for task in tasks:
                    task.wait(patience_s=1200)
                workers = re.findall(r"batch \d+ x (\d+)", tasks[0].output)
                accuracy = float(tasks[0].wait_for(r"test accuracy ([\d.]+)")[1][1])
            yield {"training": name, "workers": ", ".join(workers), "test accuracy, %": accuracy}


def _poseidons(lab: Lab, cleanup: contextlib.ExitStack, command: Sequence[object], stay_s: float) -> Iterator[Row]:
    """The pause counts from psd_run's request to stop, which is a step or two before the last step ends."""

    def start(host: int) -> Watched:
        argv = [*_task(host, "tcp://node0:2222"), "--", *command, "--checkpoint_dir", lab.private / "saved"]
        return Watched([*lab.enter(host, lab.folder), *argv], cleanup, ENVIRONMENT)

    tasks = [start(0)]
    chief = tasks[0]
    stepped, _ = chief.wait_for("loss")
    for change in CHANGES:
        time.sleep(stay_s)
        tasks[1].process.terminate() if len(tasks) == 3 else tasks.append(start(len(tasks)))
        asked, _ = chief.wait_for("saving, to go on", stepped)
        resumed, resume = chief.wait_for(r"resumed from step (\d+)", asked)
        stepped, _ = chief.wait_for("loss", resumed)
        _, last = chief.wait_for(r"stopped after step (\d+)", asked)
        yield {"change": change, "pause, s": stepped - asked, "steps lost": int(last[1]) - int(resume[1])}


def _peers(lab: Lab, cleanup: contextlib.ExitStack, peer: str, stay_s: float) -> Iterator[Row]:
    """The pause is the longest time between two steps."""
    env = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0", "TORCHFT_LIGHTHOUSE": "http://node0:29510"}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Otherwise PyTorch 2.16's agents hang when the second comes.
    flags = ["--nnodes", "1:3", "--max-restarts", "9", "--rdzv-backend", "c10d", "--rdzv-endpoint", "node0:29400"]
    flags += ["--rdzv-id", "job", "--rdzv-conf", "last_call_timeout=1"]  # By default, it would wait for 30 s.
    if peer == "torchft":
        flags = ["--nnodes", "1", "--master-port", "29400"]
        (lab.folder / "lighthouse.py").write_text("from torchft._torchft import lighthouse_main\nlighthouse_main()")
        lighthouse = [sys.executable, "lighthouse.py", "--min_replicas", 1, "--join_timeout_ms", 100]
        Watched([*lab.enter(0, lab.folder), *lighthouse], cleanup, env)

    def start(host: int) -> Watched:
        own = ["--master-addr", lab.names[host]] * (peer == "torchft")  # Each replica is a job of its own.
        torchrun = [sys.executable, "-m", "torch.distributed.run", *flags, *own, WORKERS / "elastic_job.py", peer]
        return Watched([*lab.enter(host, lab.folder), *torchrun], cleanup, env)

    agents = [start(0)]
    stepped, _ = agents[0].wait_for("of 1 workers")
    for change in CHANGES:
        time.sleep(stay_s)
        agents[1].process.terminate() if len(agents) == 3 else agents.append(start(len(agents)))
        since = stepped
        stepped, _ = agents[0].wait_for(f"of {change[-1]} workers", stepped)
        time.sleep(1)
        steps = [(at, int(found[1])) for at, line in agents[0].lines if (found := re.match(r"step (\d+)", line))]
        pairs = list(itertools.pairwise(each for each in steps if each[0] >= since))
        yield {
            "change": change,
            "pause, s": max(after - before for (before, _), (after, _) in pairs),
            "steps lost": sum(max(0, before + 1 - after) for (_, before), (_, after) in pairs),
        }


def resize(options: Options) -> Iterator[Row]:
    """A job on one host takes in a second and a third. Then the second gets SIGTERM. Each has one worker."""
    stay_s = 1 if options.quick else 7
    programs: dict[str, list[object]] = {
        "psd_worker": ["psd_worker", "--max_steps", 10**6],
        "examples/long_job.py": [sys.executable, LONG_JOB, "--steps", 10**6],
    }
    peers = ["torchrun", "torchrun-saving", *["torchft"] * bool(importlib.util.find_spec("torchft"))]
    for name in ["psd_worker"] if options.quick else [*programs, *peers]:
        with make_lab(3) as lab, contextlib.ExitStack() as cleanup:
            rows = (
                _poseidons(lab, cleanup, programs[name], stay_s)
                if name in programs
                else _peers(lab, cleanup, name, stay_s)
            )
            yield from ({"program": name, **row} for row in rows)


def saving(options: Options) -> Iterator[Row]:
    """Six saves of 1 GB of PyTorch's state, ten steps apart, into the folder of results."""
    for workers in (1, 2):
        with tempfile.TemporaryDirectory(dir=options.out.absolute()) as folder, contextlib.ExitStack() as cleanup:
            script = [sys.executable, WORKERS / "saving_job.py", "saved", 10**7 if options.quick else 10**9]
            job = Watched([BIN / "psd_run", "-n", workers, "--", *script], cleanup, cwd=Path(folder))
            job.wait()
        saves = [json.loads(line) for _, line in job.lines if line.startswith("{")]
        for name, some in {"the first": saves[:1], "the others' median": saves[1:]}.items():
            held_s, written_s = (statistics.median(each[key] for each in some) for key in ("held_s", "written_s"))
            yield {
                "workers": workers,
                "save": name,
                "held up, s": held_s,
                "written, s": written_s,
                "ratio": held_s / written_s,
            }
