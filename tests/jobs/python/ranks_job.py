"""Runs a folder's tests inside a job: pytest on every worker at once, and a server beside them, under bare mpirun."""

import sys
from pathlib import Path
from xml.etree import ElementTree

# Python's collector would walk the framework again and again as that is imported. The folder's conftest.py turns it on.
PYTEST = "import gc; gc.disable(); import pytest, sys; sys.exit(pytest.main())"
# These jobs are the longest by far. Where root may give them more of the processors, they end when the other tests do.
PICK = """
if [ "$OMPI_COMM_WORLD_RANK" = "$1" ]; then { echo -5 >/proc/self/autogroup; } 2>/dev/null; exec "$0"; fi
shift
exec "$@" --junitxml="worker$OMPI_COMM_WORLD_RANK.xml"
"""


def passed_tests(report):
    """The file and the name of each."""
    cases = ElementTree.parse(report).iter("testcase")
    return [(case.get("classname").split(".")[-1], case.get("name")) for case in cases if case.find("skipped") is None]


def run_in_job(mpirun, folder, scheme, files, workers=3, **variables):
    """Every worker must pass the same tests, and some of each file. Returns the job's output."""
    tests = [sys.executable, "-c", PYTEST, "-x", "-q", "-s", "-p", "no:cacheprovider", "--confcutdir", files[0].parent]
    env = {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": 1, "POSEIDON_TIMEOUT": 600} | variables
    env["TORCHINDUCTOR_CACHE_DIR"] = Path(sys.prefix, "inductor")  # Its first compilation takes half a minute.
    server = Path(sys.executable).with_name("ps_server")
    result = mpirun(workers + 1, "sh", "-c", PICK, server, workers, *tests, *files, env=env, timeout=2400, cwd=folder)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr
    chiefs, *others = (passed_tests(folder / f"worker{worker}.xml") for worker in range(workers))
    assert others == [chiefs] * (workers - 1)
    assert {stem for stem, _ in chiefs} == {file.stem for file in files}
    return result.stdout
