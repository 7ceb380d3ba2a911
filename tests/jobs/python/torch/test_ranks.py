"""Runs the tests in ranks/ on three workers and a server, under bare mpirun and each scheme."""

import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks")


def run_ranks_tests(mpirun, folder, scheme, which=("",), top=RANKS, workers=3, **variables):
    """`which` names files in the folder `top`."""
    tests = [sys.executable, "-m", "pytest", "-x", "-q", "-s", "-p", "no:cacheprovider", "--confcutdir", top]
    tests += [top / name for name in which]
    pick = ["sh", "-c", f'if [ "$OMPI_COMM_WORLD_RANK" = {workers} ]; then exec "$0"; else exec "$@"; fi']
    env = {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": 1, "POSEIDON_TIMEOUT": 600} | variables
    server = Path(sys.executable).with_name("ps_server")
    result = mpirun(workers + 1, *pick, server, *tests, env=env, timeout=900, cwd=folder)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr
    assert result.stdout.count(" passed") == workers
    return result.stdout


@pytest.mark.xdist_group("schemes")
@pytest.mark.parametrize("scheme", ["sfb", "auto", "ps", "allreduce"])
def test_the_ranks_tests(mpirun, tmp_path, scheme):
    """To the adapter, the two dense schemes look alike, and `auto` mostly takes one of them here."""
    which = [""] if scheme in ("sfb", "auto") else ["test_layers.py", "test_loops.py", "test_samples.py"]
    assert "Plan for 3 workers" in run_ranks_tests(mpirun, tmp_path, scheme, which)


def test_the_ranks_tests_of_staleness(mpirun, tmp_path):
    output = run_ranks_tests(mpirun, tmp_path, "auto", ["test_staleness.py"], POSEIDON_STALENESS=2)
    assert "add 1/3 of each worker's update" in output
