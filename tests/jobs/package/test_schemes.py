"""Runs the tests in ranks/ on three workers and a server, under bare mpirun and each scheme."""

import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks")


@pytest.mark.xdist_group("schemes")
@pytest.mark.parametrize("scheme", ["sfb", "auto", "ps", "allreduce"])
def test_the_ranks_tests(mpirun, tmp_path, scheme):
    tests = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", "--confcutdir", RANKS, RANKS]
    pick = ["sh", "-c", 'if [ "$OMPI_COMM_WORLD_RANK" = 3 ]; then exec "$0"; else exec "$@"; fi']
    settings = {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": 1, "POSEIDON_TIMEOUT": 600}
    result = mpirun(
        4, *pick, Path(sys.executable).with_name("ps_server"), *tests, env=settings, timeout=900, cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" passed") == 3
