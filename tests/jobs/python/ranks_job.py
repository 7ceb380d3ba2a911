"""Runs a folder's tests inside a job: pytest on every worker at once, and a server beside them, under bare mpirun."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

# Without -I, the test folders named after the frameworks would be imported in their place.
FORK_SERVER = [sys.executable, "-I", Path(__file__).with_name("fork_server.py")]
INDUCTOR_CACHE = f"{sys.prefix}/inductor"  # Its first compilation takes half a minute.
PICK = """
if [ "$OMPI_COMM_WORLD_RANK" = "$1" ]; then exec "$0"; fi
shift
exec "$@" --junitxml="worker$OMPI_COMM_WORLD_RANK.xml"
"""


@contextlib.contextmanager
def fork_server(*modules):
    """Yields the command that runs pytest with those modules imported."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command, env = [*FORK_SERVER, "serve", f"{folder}/socket", *modules], os.environ | {"OMP_NUM_THREADS": "1"}
        env["TORCHINDUCTOR_CACHE_DIR"] = INDUCTOR_CACHE
        if modules:
            env["LD_PRELOAD"] = "libtcmalloc_minimal.so.4"  # Tracing would spend a tenth of its time in glibc's malloc.
        del env["PYTHON_LAZY_GC"]  # These tests meet the collector as users' programs do.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as server:
            # These jobs are the longest. Where root may give them more of the processors, they end when the others do.
            with contextlib.suppress(OSError):
                Path(f"/proc/{server.pid}/autogroup").write_text("-5")
            assert server.stdout.readline() == b"ready\n"
            yield [*FORK_SERVER, "run", f"{folder}/socket"]


def passed_tests(report):
    """The file and the name of each."""
    cases = ElementTree.parse(report).iter("testcase")
    return [(case.get("classname").split(".")[-1], case.get("name")) for case in cases if case.find("skipped") is None]


def run_in_job(mpirun, pytest, folder, scheme, files, workers=3, **variables):
    """Every worker must pass the same tests, and some of each file. Returns the job's output."""
    # The project's own options name a plugin, and these processes load none.
    tests = [
        *pytest,
        "-xqs",
        "-o",
        "addopts=--strict-markers",
        "-p",
        "no:cacheprovider",
        "--confcutdir",
        files[0].parent,
    ]
    env = {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": 1, "POSEIDON_TIMEOUT": 600} | variables
    env["TORCHINDUCTOR_CACHE_DIR"] = INDUCTOR_CACHE
    server = Path(sys.executable).with_name("ps_server")
    result = mpirun(workers + 1, "sh", "-c", PICK, server, workers, *tests, *files, env=env, timeout=2400, cwd=folder)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr
    chiefs, *others = (passed_tests(folder / f"worker{worker}.xml") for worker in range(workers))
    assert others == [chiefs] * (workers - 1)
    assert {stem for stem, _ in chiefs} == {file.stem for file in files}
    return result.stdout
