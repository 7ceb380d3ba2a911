"""The package beside CUDA."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence

import poseidon
from poseidon.torch._base import cuda

from ..test_package import PACKAGE, libraries
from .test_ranks import RANKS, run_ranks_tests


@pytest.mark.xdist_group("doubles")
@pytest.mark.parametrize(
    ("scheme", "tests"),
    [("sfb", ["test_gpu.py", "test_layers.py", "test_loops.py", "test_traffic.py"]), ("ps", ["test_gpu.py"])],
)
def test_the_ranks_tests_on_doubles_of_the_gpus(mpirun, tmp_path, doubles, scheme, tests):
    output = run_ranks_tests(mpirun, tmp_path, scheme, tests, CUDA_DOUBLES=doubles, FAKE_CUDA_UNIFIED=1)
    assert "Plan for 3 GPU workers" in output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU here")
@pytest.mark.parametrize("scheme", ["sfb", "ps", "allreduce"])
def test_on_real_gpus(mpirun, tmp_path, scheme):
    output = run_ranks_tests(mpirun, tmp_path, scheme, ["test_gpu.py"], NCCL_SOCKET_IFNAME="lo")
    assert "Plan for 3 GPU workers" in output


@pytest.mark.usefixtures("doubles")
def test_only_the_module_needs_nvidias_libraries_and_it_takes_pytorchs_copies():
    assert not [name for name in libraries(poseidon._native.__file__) if "cu" in name or "nccl" in name]
    assert {"libcublas", "libnccl"} <= {name.split(".")[0] for name in libraries(PACKAGE / "lib/libposeidon_cuda.so")}
    script = """
import poseidon, pathlib
session = poseidon.init()
import torch
try:
    session._comm.native.add_model([], 0)
except poseidon.Error as error:
    print(error)
print(pathlib.Path("/proc/self/maps").read_text())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert output.startswith("CUDA finds no GPU: ")
    assert "libposeidon_cuda.so" in output
    loaded = {line.split()[-1] for line in output.splitlines() if "/libnccl." in line or "/libcublas." in line}
    assert [path.startswith(sys.prefix) for path in loaded] == [True, True], loaded


def test_cuda_starts_on_the_gpu_of_the_local_rank(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    cuda.take(6)
    assert taken == []
    for call, _ in torch.cuda._queued_calls:
        call()
    assert taken == [2]


def test_a_model_on_two_devices_is_refused():
    with FakeTensorMode():
        tensors = {"table": torch.empty(1), "head": torch.empty(1, device="cuda:1")}
    assert cuda.common_index({"head": tensors["head"]}) == 1
    with pytest.raises(poseidon.Error, match="'table' is on cpu and 'head' is on cuda:1"):
        cuda.common_index(tensors)


def test_inputs_move_wherever_they_are_nested():
    packed = PackedSequence(torch.zeros(2, 3), torch.tensor([2]))
    (inner, moved), named = cuda.moved((([torch.zeros(1), "text"], packed), {"mask": torch.zeros(1)}), "meta")
    assert (inner[0].is_meta, inner[1], named["mask"].is_meta) == (True, "text", True)
    assert (moved.data.is_meta, moved.batch_sizes.is_meta) == (True, False)


def test_a_change_of_stream_waits_for_the_last_one_and_keeps_the_tensors(monkeypatch):
    calls = []
    first, second = (SimpleNamespace(cuda_stream=k, wait_stream=calls.append) for k in (11, 12))
    tensor = SimpleNamespace(record_stream=calls.append)
    order = iter([first, first, second])
    monkeypatch.setattr(cuda, "current_stream", lambda gpu: next(order))
    streams = cuda.Streams(0)
    assert [streams.enter([tensor, None]) for _ in range(3)] == [11, 11, 12]
    assert calls == [first, second]


def test_a_backward_that_raises_on_a_devices_thread_is_settled(here):
    job = here.run("-n", 2, "--", "python", RANKS.with_name("scripts") / "device_thread.py")
    assert job.stdout.endswith("200 failures\n"), job
