"""Jobs on GPUs, seen from outside. CUDA and NCCL are the doubles of tests/gpu/doubles here."""

import re
import socket
import subprocess

import pytest

from bench.jobs import Job
from bench.lab import make_lab

from .test_runtime import errors, only_error

HOST = socket.gethostname()
pytestmark = pytest.mark.usefixtures("doubles")


@pytest.fixture
def log(tmp_path):
    """Each rank's calls to NCCL."""
    path = tmp_path / "nccl.log"
    path.touch()
    return path


@pytest.fixture
def job(mpirun, bin_dir, log):
    def run(*argv, scheme="sfb", servers=0, **settings):
        env = {f"POSEIDON_{key.upper()}": value for key, value in settings.items()}
        env |= {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": servers, "FAKE_CUDA_LOG": log}
        return mpirun(3 + servers, bin_dir / "gpu_scenario", *argv, env=env)

    return run


def aborted(log):
    return sorted(re.findall(r"^(\d) ncclCommAbort", log.read_text(), re.MULTILINE))


def hashes(result):
    assert result.returncode == 0, result.stderr
    return re.findall(r"^hash (\d+)$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("wait", ["follow", "lead"])
def test_the_suite_notices_a_missing_wait_for_an_event(mpirun, bin_dir, wait):
    tests = [bin_dir / "mpi_tests", "--gtest_filter=OwnGpu*RandomModels*/sfb"]
    result = mpirun(2, *tests, env={"FAKE_CUDA_BREAK": wait, "POSEIDON_SERVERS": 0})
    assert result.returncode != 0
    assert "1 FAILED TEST\n" in result.stdout


@pytest.mark.parametrize(("scheme", "call"), [("allreduce", "ncclAllReduce"), ("sfb", "ncclBroadcast")])
def test_the_workers_use_nccl_and_repeat_their_bits(job, log, scheme, call):
    first, second = job("own_gpus", scheme=scheme), job("own_gpus", scheme=scheme)
    assert hashes(first) == hashes(second) == hashes(first)[:1] * 3
    assert "Plan for 3 GPU workers and 0 servers (NCCL " in first.stdout
    assert first.stderr.startswith("poseidon: summary")
    assert f"2 {call} " in log.read_text()


def test_workers_that_share_a_gpu_go_through_the_host_and_say_so(job, log):
    result = job("one_gpu")
    assert hashes(result) == hashes(result)[:1] * 3
    assert result.stderr.count(f"worker 0 on {HOST} and worker 1 on {HOST} share a GPU") == 1
    assert log.read_text() == ""


def test_a_server_needs_no_gpu(mpirun, bin_dir):
    server = [":", "-np", 1, bin_dir / "ps_server"]
    env = {"POSEIDON_SCHEME": "ps", "POSEIDON_SERVERS": 1}
    assert len(hashes(mpirun(2, bin_dir / "gpu_scenario", "own_gpus", *server, env=env))) == 2


@pytest.mark.parametrize(
    ("fault", "scheme", "cause"),
    [
        ("cublasGemmEx:1", "sfb", "cuBLAS failed in cublasGemmEx"),
        ("cudaLaunchKernel:2", "allreduce", "CUDA failed in a kernel launch"),
        ("cudaEventQuery:3", "ps", "CUDA failed in work that was queued earlier"),
        ("cudaStreamWaitEvent:2", "sfb", "CUDA failed in cudaStreamWaitEvent"),
        ("ncclAllReduce:1", "allreduce", "NCCL failed in ncclAllReduce"),
        ("ncclBroadcast:2", "sfb", "NCCL failed in ncclBroadcast"),
        ("async:2", "sfb", "NCCL failed in nccl"),
    ],
)
def test_a_call_that_fails_ends_the_job_with_one_cause(job, log, fault, scheme, cause):
    result = job("own_gpus", fault, scheme=scheme, servers=int(scheme == "ps"))
    assert only_error(result).startswith(f"worker 1 on {HOST}: {cause}")
    assert aborted(log) == ["0", "1", "2"]


def test_a_peer_that_freezes_inside_nccl_is_named_and_the_others_abort(job, log):
    result = job("own_gpus", "stop:1", timeout=6)
    assert errors(result)[0].startswith(f"worker 1 on {HOST} has been silent for 6 s")
    assert {"0", "2"} <= set(aborted(log))


def test_a_call_to_nccl_that_never_ends_is_a_stall(job, log):
    error = errors(job("own_gpus", "hang:1", stall_timeout=12))[0]
    assert re.fullmatch(
        r"NCCL has kept worker \d on \S+ waiting for 12 s, for '.*' in step 3 \('stall_timeout'\)", error
    )
    assert aborted(log) == ["0", "1", "2"]


@pytest.mark.parametrize("scheme", ["sfb", "allreduce"])
def test_an_index_outside_the_table_ends_the_job(job, scheme):
    assert "holds the index 9, which is not a row of its table" in only_error(job("bad_index", scheme=scheme))


@pytest.fixture(scope="module")
def lab(root):
    with make_lab(2) as lab:
        yield lab


@pytest.mark.xdist_group("gpu_hosts")
def test_two_gpus_a_host_send_a_gradient_over_its_link_once(lab, doubles):
    """Half of it goes to the other host's server, and half of the result comes from this host's."""
    job = Job(2, lab, "ps", with_servers=True, workers_per_host=2, variables={"LD_PRELOAD": doubles})
    repeats, size_bytes = 2, 8 << 20
    before, after = (lab.sent_bytes(0) for _ in job.run("bench_exchange", "gradient", repeats, size_bytes, "cuda"))
    assert after - before == pytest.approx(repeats * size_bytes, rel=0.1)


@pytest.mark.xdist_group("gpu_hosts")
def test_hosts_of_several_workers_give_the_reference_through_the_servers(lab):
    tests = "--gtest_filter=*Random*/ps:*Half*/ps:*SampleCounts*/ps"
    command = Job(2, lab, "ps", with_servers=True, workers_per_host=2).command(["mpi_tests", tests])
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("6 tests.")) == (0, 6), result.stdout + result.stderr
