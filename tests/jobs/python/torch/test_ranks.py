"""Runs the tests in ranks/ on three workers and a server, under each scheme, and on doubles of the GPUs."""

import contextlib
import re
from pathlib import Path

import pytest

from ..ranks_job import fork_server, run_in_job

RANKS = Path(__file__).with_name("ranks")

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture(scope="module")
def forked():
    with fork_server("torch._dynamo") as command:
        yield command


def files_for(case, *names):
    """The named files, or else all that have tests for the case. Any file with a mark that names the case comes too."""
    files = []
    for file in sorted(RANKS.glob("test_*.py")):
        text = file.read_text()
        is_marked = re.search(rf'schemes\([^)]*"{case}"', text)
        is_for_all = not re.search(r"^pytestmark = .{0,30}schemes\(", text, re.MULTILINE | re.DOTALL)
        if file.stem != "test_gpu" and (is_marked or (file.name in names if names else is_for_all)):
            files.append(file)
    return files


@pytest.mark.parametrize(
    ("scheme", "names"),
    [("sfb", []), ("auto", []), ("ps", ["test_layers.py", "test_samples.py"]), ("allreduce", ["test_loops.py"])],
    ids=["sfb", "auto", "ps", "allreduce"],
)
def test_the_ranks_tests(mpirun, forked, tmp_path, scheme, names):
    """To the adapter, the two dense schemes look alike, and `auto` mostly takes one of them here."""
    assert "Plan for 3 workers" in run_in_job(mpirun, forked, tmp_path, scheme, files_for(scheme, *names))


def test_the_ranks_tests_of_staleness(mpirun, forked, tmp_path):
    output = run_in_job(
        mpirun, forked, tmp_path, "auto", files_for("staleness", "test_staleness.py"), POSEIDON_STALENESS=2
    )
    assert "add 1/3 of each worker's update" in output


def test_the_ranks_tests_of_compression(mpirun, forked, tmp_path, request):
    files = [RANKS / "test_coded_gradients.py", RANKS / "test_updates.py"]
    gpus = {}
    with contextlib.suppress(pytest.skip.Exception):
        gpus = {"CUDA_DOUBLES": request.getfixturevalue("doubles"), "FAKE_CUDA_UNIFIED": 1}
    output = run_in_job(mpirun, forked, tmp_path, "auto", files, POSEIDON_COMPRESSION=32, **gpus)
    assert "8 bits a value" in output
    assert "updates at 1 bit" in output


@pytest.mark.parametrize(
    ("scheme", "names"),
    [("sfb", ["test_gpu.py", "test_layers.py", "test_loops.py", "test_traffic.py"]), ("ps", ["test_gpu.py"])],
    ids=["sfb", "ps"],
)
def test_the_ranks_tests_on_doubles_of_the_gpus(mpirun, forked, tmp_path, doubles, scheme, names):
    files = [RANKS / name for name in names]
    output = run_in_job(mpirun, forked, tmp_path, scheme, files, CUDA_DOUBLES=doubles, FAKE_CUDA_UNIFIED=1)
    assert "Plan for 3 GPU workers" in output
