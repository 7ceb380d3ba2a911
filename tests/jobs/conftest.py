"""Fixtures for the tests that start real jobs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

pytest.register_assert_rewrite("trainer")
from trainer import Trainer  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]

# Open MPI 5 ignores the oob variable. Its own, prte_if_include, refuses loopback, and one host has no daemon to call.
JOB_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMP_NUM_THREADS": "1",
}

QUICK_STARTS = {
    "HWLOC_PLUGINS_PATH": "",  # In a virtual machine, reading the PCI devices takes a third of the start of MPI.
    "PYTHON_LAZY_GC": "1",  # See tests/lazy_gc.pth.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def processes_of(job):
    """The ids of mpirun and all that it started. Each rank has a process group of its own, but mpirun's session."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == job.pid:
                members.append(int(entry.name))
    return members


def end(job):
    """Lets mpirun remove its ranks and its shared memory, then kills whatever is left."""
    job.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(timeout=5)
    for pid in processes_of(job):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    job.wait()


class Mpirun:
    """Starts jobs on this machine. `env` is added to the test's own environment, less its POSEIDON_* variables."""

    def __init__(self, cleanup):
        self._cleanup = cleanup

    def __call__(self, ranks, *argv, env=None, timeout=300, cwd=None):
        """Runs a job to its end. Fails the test if that takes more than `timeout` seconds."""
        job = self._launch(ranks, argv, env, cwd)
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            end(job)
            stdout, stderr = job.communicate()
            pytest.fail(f"{job.args} ran for more than {timeout} s\n-- stdout\n{stdout}\n-- stderr\n{stderr}")
        return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)

    def start(self, ranks, *argv, env=None, timeout=300, cwd=None):
        """Returns the running job, with text pipes for stdout and stderr. It is ended when the test ends.

        After `timeout` seconds it is ended too, so that a read from it returns, and the test fails.
        """
        job = self._launch(ranks, argv, env, cwd)
        overran = threading.Event()

        def expire():
            if job.poll() is None:
                overran.set()
            end(job)

        def disarm():
            timer.cancel()
            timer.join()
            assert not overran.is_set(), f"{job.args} ran for more than {timeout} s"

        timer = threading.Timer(timeout, expire)
        timer.start()
        self._cleanup.callback(disarm)
        return job

    def _launch(self, ranks, argv, env, cwd):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("POSEIDON_")}
        given = {name: str(value) for name, value in (env or {}).items()}
        job = subprocess.Popen(
            ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks), *map(str, argv)],
            env=inherited | JOB_ENVIRONMENT | given,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._cleanup.enter_context(job)
        self._cleanup.callback(end, job)
        return job


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder():
    """Tests run in several processes, and two mpiruns with one TMPDIR race to make and remove their session folder."""
    with tempfile.TemporaryDirectory(prefix="poseidon-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUICK_STARTS.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("POSEIDON_BUILD_DIR", ROOT / "build")).resolve() / "bin"


@pytest.fixture(scope="session")
def root():
    """For the tests that make hosts."""
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("only root can make test hosts")


@pytest.fixture(scope="session")
def doubles(bin_dir):
    """The module that has doubles of CUDA, cuBLAS and NCCL. Only a build with CUDA has it."""
    path = bin_dir.parent / "doubles" / "libposeidon_cuda.so"
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the build has no CUDA")
    return path


@pytest.fixture
def mpirun():
    with contextlib.ExitStack() as cleanup:
        yield Mpirun(cleanup)


@pytest.fixture
def trainer(bin_dir, mpirun, tmp_path):
    return Trainer(bin_dir / "psd_worker", mpirun, tmp_path)


@pytest.fixture
def bench(bin_dir, tmp_path):
    """Runs a suite's quick form, and returns its rows."""

    def run(suite, *flags, **variables):
        command = [sys.executable, "-m", "bench", suite, "--quick", "-o", tmp_path, *flags]
        env = os.environ | {"POSEIDON_BUILD_DIR": str(bin_dir.parent)} | variables
        subprocess.run(command, cwd=ROOT, env=env, check=True)
        return json.loads((tmp_path / f"{suite}.json").read_text())["rows"]

    return run
