"""An elastic job on five test hosts, and the ways in which they come and go. No host shares its checkpoints' folder."""

import abc
import contextlib
import os
import re
import signal
from pathlib import Path

from bench.elastic.replay import BATCH, write_problem
from bench.elastic.watched import Watched
from bench.jobs import BIN
from bench.lab import Lab

HOSTS = 5
TIMEOUT_S = 2
MOST_AWAY = 2


class ElasticJob(abc.ABC):
    def __init__(self, lab: Lab, cleanup: contextlib.ExitStack) -> None:
        self.lab = lab
        self.trainer = [BIN / "psd_worker", *write_problem(lab.folder)]
        self.folders = [lab.folder / f"disk{host}" for host in range(HOSTS)]
        self.started: list[Watched] = []
        self._cleanup = cleanup
        for host, folder in enumerate(self.folders):  # On a real disk, a save lasts long enough to be hit.
            folder.mkdir()
            lab.path(host, lab.private / "saved").symlink_to(folder)
        self._flags = ["--timeout", TIMEOUT_S, "--grace", 3, "--max_restarts", 10**6, "-x", "OMP_NUM_THREADS=1"]
        self._flags += ["-x", "HWLOC_PLUGINS_PATH=", "--", *self.trainer, "--batch", BATCH, "--max_steps", 10**9]
        self._flags += ["--checkpoint_dir", lab.private / "saved", "--checkpoint_steps", 20]

    def _psd_run(self, host: int, *arguments: object) -> Watched:
        env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.lab.private), "HOME": str(self.lab.private)}
        env |= {"POSEIDON_TOKEN": "0123456789abcdef", "HWLOC_PLUGINS_PATH": ""}
        argv = [*self.lab.enter(host, self.lab.folder), BIN / "psd_run", *arguments]
        self.started.append(Watched(argv, self._cleanup, env))
        return self.started[-1]

    @property
    def log(self) -> str:
        path = self.lab.folder / "poseidon_run.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def is_resizing(self) -> bool:
        stages = re.findall("preparing to go on|saving, to go on|the job has a checkpoint", self.log)
        return bool(stages) and "checkpoint" not in stages[-1]

    def files(self, pattern: str) -> set[Path]:
        return {path for folder in self.folders for path in folder.glob(pattern)}

    def processes(self, host: int, *names: str) -> list[int]:
        return [pid for pid, name in self.lab.programs(host).items() if name in names]

    @abc.abstractmethod
    def away(self) -> set[int]: ...

    def needed(self) -> set[int]:
        """Those that are away, and without which the job may have to wait."""
        return set()

    @abc.abstractmethod
    def join(self, host: int) -> None: ...

    @abc.abstractmethod
    def leave(self, host: int) -> None: ...

    @abc.abstractmethod
    def victims(self, host: int) -> list[int]:
        """The processes that may be killed."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Returns when the job has saved and ended."""


class JobOnHosts(ElasticJob):
    """psd_run is on node0, which has a server. It is never killed, since nothing would start it again."""

    def __init__(self, lab: Lab, cleanup: contextlib.ExitStack) -> None:
        super().__init__(lab, cleanup)
        hosts = ["--worker_nodes", ",".join(lab.names[1:]), "--server_nodes", "node0", "--scheme", "ps"]
        self._launcher = self._psd_run(0, *hosts, "--master_node", "node2", "--min_workers", 2, *self._flags)
        self._away: set[int] = set()

    def away(self) -> set[int]:
        return set(self._away)

    def join(self, host: int) -> None:
        self._away.remove(host)
        self._psd_run(0, "--add_host", self.lab.names[host])

    def leave(self, host: int) -> None:
        self._away.add(host)
        self._psd_run(0, "--drop_host", self.lab.names[host])

    def victims(self, host: int) -> list[int]:
        return self.processes(host, "psd_worker", "ps_server", "ps_master", "keeper", "orted", "prted", "mpirun")

    def stop(self) -> None:
        self._launcher.process.send_signal(signal.SIGUSR1)
        self._launcher.wait(-signal.SIGUSR1)


class JobOfTasks(ElasticJob):
    """Any task may go, and so may the chief."""

    def __init__(self, lab: Lab, cleanup: contextlib.ExitStack, meet: str) -> None:
        super().__init__(lab, cleanup)
        self._flags = [
            "--tasks",
            HOSTS,
            "--meet",
            meet,
            "--servers",
            0,
            "--min_workers",
            HOSTS - MOST_AWAY,
            *self._flags,
        ]
        self._tasks: dict[int, Watched] = {}
        self._leaving: set[int] = set()
        self._meets_at_address = meet.startswith("tcp://")
        for host in range(HOSTS):
            self.join(host)

    def away(self) -> set[int]:
        return {host for host, task in self._tasks.items() if not task.runs} | self._leaving

    def needed(self) -> set[int]:
        """A task is refused while the one that it replaces is cut off. At an address, newcomers know only task 0."""
        away = self.away()
        return away if len(away) > MOST_AWAY else away & {0} if self._meets_at_address else set()

    def join(self, host: int) -> None:
        if host in self._tasks:  # A scheduler starts a task again only when it has gone, and its patience has an end.
            self._tasks[host].process.kill()
            self._tasks[host].process.wait()
        self._leaving.discard(host)
        self._tasks[host] = self._psd_run(host, "--task_index", host, *self._flags)

    def leave(self, host: int) -> None:
        self._leaving.add(host)
        self._tasks[host].process.terminate()

    def victims(self, host: int) -> list[int]:
        task = [self._tasks[host].process.pid] * 2 * (len(self.away()) < MOST_AWAY and self._tasks[host].runs)
        return [*self.processes(host, "psd_worker", "keeper", "orted", "prted", "mpirun"), *task]

    def stop(self) -> None:
        running = [task for task in self._tasks.values() if task.runs]
        for task in running:
            task.process.send_signal(signal.SIGUSR1)
        for task in running:
            task.process.wait(60)
