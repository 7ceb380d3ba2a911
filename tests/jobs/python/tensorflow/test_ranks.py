"""Runs the tests in ranks/ on workers and a server, under each scheme."""

from pathlib import Path

import pytest

from ..ranks_job import fork_server, run_in_job

RANKS = Path(__file__).with_name("ranks")
STALENESS, UPDATES = RANKS / "test_staleness.py", RANKS / "test_updates.py"

pytestmark = pytest.mark.xdist_group("tensorflow")


@pytest.fixture(scope="module")
def forked():
    with fork_server("tensorflow", "keras") as command:
        yield command


@pytest.mark.parametrize("workers", [2, 3])
def test_the_ranks_tests(mpirun, forked, tmp_path, workers):
    files = [file for file in sorted(RANKS.glob("test_*.py")) if file not in (STALENESS, UPDATES)]
    files = [file for file in files if workers == 2 or "mark.three_workers" in file.read_text()]
    # With one thread, TensorFlow runs an operation early only if it is made to.
    output = run_in_job(mpirun, forked, tmp_path, "sfb", files, workers, TF_NUM_INTEROP_THREADS=1)
    assert f"Plan for {workers} workers" in output


@pytest.mark.parametrize("scheme", ["auto", "ps"])
def test_the_three_styles_under_the_other_schemes(mpirun, forked, tmp_path, scheme):
    """To the adapter, the two dense schemes look alike."""
    assert "Plan for 2 workers" in run_in_job(mpirun, forked, tmp_path, scheme, [RANKS / "test_styles.py"], workers=2)


def test_the_ranks_tests_of_staleness(mpirun, forked, tmp_path):
    run_in_job(mpirun, forked, tmp_path, "auto", [STALENESS], POSEIDON_STALENESS=2)


def test_the_ranks_tests_of_updates(mpirun, forked, tmp_path):
    output = run_in_job(mpirun, forked, tmp_path, "allreduce", [UPDATES], workers=2, POSEIDON_COMPRESSION=32)
    assert "updates at 1 bit" in output
