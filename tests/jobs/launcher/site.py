"""A user's folder, in which a test runs psd_run and looks at what it did.

No speed is asserted: a job that should end would otherwise go on for an hour. `./dev bench launch` has the times.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from bench.lab import USER_ID

PATIENCE_S = 300
# From the launcher's end to that of the job's last process. It is under a second on an idle machine.
LINGERING_S = 20


def wait_until(condition, explain=lambda: "", patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.05)
    return value


def read_proc(pid, name):
    """The words of one of a process's files. There are none once it has ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace").split("\0")
    return []


class Job:
    def __init__(self, site, argv, environment):
        self._site = site
        self._mark = "POSEIDON_TEST_MARK=" + os.urandom(8).hex()
        streams = Path(site.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._files = [site.cleanup.enter_context((streams / name).open("wb")) for name in ("out", "err")]
        self.launcher = subprocess.Popen(
            argv,
            env=environment | dict([self._mark.split("=")]),
            cwd=site.folder,
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            start_new_session=True,
        )
        site.cleanup.callback(self._end)

    def __repr__(self):
        log = self._site.folder / "poseidon_run.log"
        return f"-- stdout\n{self.stdout}\n-- stderr\n{self.stderr}\n-- log\n{log.read_text() if log.exists() else ''}"

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text(errors="replace")

    @property
    def stderr(self):
        return Path(self._files[1].name).read_text(errors="replace")

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]

    @property
    def status(self):
        """Waits for the launcher's end."""
        wait_until(lambda: self.launcher.poll() is not None, self.__repr__)
        return self.launcher.returncode

    def wait_for(self, text):
        wait_until(lambda: text in self.stdout + self.stderr or self.launcher.poll() is not None, self.__repr__)
        assert text in self.stdout + self.stderr, repr(self)
        return self

    def succeeded(self):
        assert self.status == 0, repr(self)
        return self

    def processes(self):
        """All that have the launcher's variables: on any host, its ranks and whatever they started."""
        pids = [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]
        return [pid for pid in pids if self._mark in read_proc(pid, "environ")]

    def process(self, program, *variables):
        def matches(pid):
            return read_proc(pid, "comm") == [program + "\n"] and set(variables) <= set(read_proc(pid, "environ"))

        return next(filter(matches, self.processes()))

    def signal_all(self, sent):
        """As scancel and systemd do. The launcher comes last, so that it hears of the others first."""
        for pid in sorted({*self.processes(), *self._site.logins(), *self._site.ssh_sessions()}, reverse=True):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, sent)

    def assert_nothing_survives(self):
        def survivors():
            return [read_proc(pid, "cmdline") for pid in self.processes() + self._site.logins()]

        wait_until(lambda: not survivors(), lambda: f"{survivors()}\n{self!r}", LINGERING_S)

    def _end(self):
        self.launcher.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(10)
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.launcher.wait()


class Site:
    def __init__(self, programs, cleanup, lab=None):
        self.programs = programs
        self.cleanup = cleanup
        self.lab = lab
        self.path = f"{programs}:{os.environ['PATH']}"
        # Not under pytest's own folder, which other accounts cannot enter.
        self._top = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="poseidon-", dir="/tmp")))
        self.folder = self._top / "work"
        self.folder.mkdir()
        for folder in (self._top, self.folder):
            folder.chmod(0o1777)

    def start(self, *arguments, env=None, as_user=False, through=(), host=0, program="psd_run"):
        """`through` is a command that runs the rest of its line."""
        enter = self.lab.enter(host, self.folder) if self.lab else []
        if as_user:
            enter += ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"]
        environment = {
            "PATH": self.path,
            "OMP_WAIT_POLICY": "passive",  # Each test host takes all the cores for its own.
            "HOME": str(self.lab.private if self.lab else self._top),
            "TMPDIR": str(self.lab.private if self.lab else self._top),
        }
        environment |= {
            name: os.environ[name] for name in ("HWLOC_PLUGINS_PATH", "PYTHON_LAZY_GC") if name in os.environ
        }
        return Job(self, [*enter, *through, program, *map(str, arguments)], environment | (env or {}))

    def run(self, *arguments, **options):
        """Runs a job that must succeed."""
        return self.start(*arguments, **options).succeeded()

    def refusal(self, *arguments, **options):
        """The error of a job that must not start."""
        job = self.start(*arguments, **options)
        assert job.status == 2, repr(job)
        assert not list(self.folder.rglob("poseidon_log_*"))
        return job.stderr

    def config(self, workers, servers=(), **settings):
        """The arguments that name a new config. A number stands for that test host's address."""
        lists = {"worker_nodes": workers, "server_nodes": servers}
        for key, hosts in lists.items():
            settings[key] = [self.lab.addresses[host] if isinstance(host, int) else host for host in hosts]
        (self.folder / "config.json").write_text(json.dumps({"username": "root"} | settings))
        return "-c", "config.json"

    def script(self, name, body):
        (self.folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (self.folder / name).chmod(0o755)
        return f"./{name}"

    def log(self, name):
        """Waits for it to exist."""
        (path,) = wait_until(lambda: list(self.folder.rglob(f"poseidon_log_*/{name}.log")))
        return path.read_text()

    def stop_training(self):
        """For `scenario until_stopped`."""
        (self.folder / "stop").touch()

    def ssh_sessions(self):
        return [pid for pid in self._on_hosts() if "@notty" in "".join(read_proc(pid, "cmdline"))]

    def _on_hosts(self):
        return [pid for host in range(len(self.lab.names)) for pid in self.lab.processes(host)] if self.lab else []

    def logins(self):
        """What runs on the test hosts, apart from sshd, which does not notice a pulled cable."""
        return [pid for pid in self._on_hosts() if not "".join(read_proc(pid, "comm")).startswith("sshd")]
