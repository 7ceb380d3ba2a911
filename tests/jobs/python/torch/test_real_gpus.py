"""Whole jobs on real GPUs. With too few of them, the workers share one."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from ..ranks_job import fork_server, run_in_job

HERE = Path(__file__).parent


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not shutil.which("nvidia-smi") or not importlib.import_module("torch").cuda.is_available():
        pytest.skip("there is no GPU here")


@pytest.mark.parametrize("scheme", ["sfb", "ps", "allreduce"])
def test_the_ranks_tests(mpirun, tmp_path, scheme):
    with fork_server() as forked:  # CUDA does not survive a fork, so nothing is imported before it.
        output = run_in_job(mpirun, forked, tmp_path, scheme, [HERE / "ranks/test_gpu.py"], NCCL_SOCKET_IFNAME="lo")
    assert "Plan for 3 GPU workers" in output


def test_compression(mpirun, tmp_path):
    files = [HERE / "ranks/test_coded_gradients.py", HERE / "ranks/test_updates.py"]
    with fork_server() as forked:
        output = run_in_job(mpirun, forked, tmp_path, "auto", files, POSEIDON_COMPRESSION=32, NCCL_SOCKET_IFNAME="lo")
    assert "Plan for 3 GPU workers" in output


def test_a_script_for_nccl_gets_ddps_result(here):
    script = ["--", "python", HERE / "scripts/ddp_on_gpus.py"]
    expected = json.loads(here.run("-n", 2, *script).stdout.splitlines()[-1])
    assert expected[-1] < 2**22
    for flags, arguments in [(["--scheme", "allreduce"], []), (["--scheme", "sfb"], ["compile"])]:
        job = here.run("-n", 2, "--replace_ddp", *flags, *script, *arguments)
        assert "Plan for 2 GPU workers" in job.stdout, job
        assert json.loads(job.stdout.splitlines()[-1]) == pytest.approx(expected, rel=0.01)


def test_a_worker_that_freezes_inside_nccl_leaves_the_other_its_gpu_and_its_weights(here):
    code = """
import os, signal, threading, torch, poseidon
from poseidon.torch import DataParallel
session = poseidon.init()
if torch.cuda.device_count() < 2: os.environ["NCCL_HOSTID"] = str(session.rank)
model = DataParallel(torch.nn.Linear(16384, 16384, bias=False, device="cuda"))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
model.module.weight.data.zero_()
steps = 0
try:
    while True:
        if steps == 2 and session.rank == 1: threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        optimizer.zero_grad()
        model(torch.ones(1, 16384, device="cuda")).sum().backward()
        optimizer.step()
        steps += 1
except poseidon.JobFailed:
    print("whole steps:", bool((model.module.weight == -steps).all()))
    raise
"""
    job = here.start("-n", 2, "--scheme", "allreduce", "--timeout", 6, "--grace", 3, "--", "python", "-c", code)
    assert job.status != 0
    assert "whole steps: True" in job.stdout, job
    assert "worker 1" in job.last_line, job
