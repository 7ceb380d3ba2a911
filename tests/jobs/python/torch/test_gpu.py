"""The package beside CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest

import poseidon

from ..test_package import PACKAGE, libraries


@pytest.mark.usefixtures("doubles")
def test_only_the_module_needs_nvidias_libraries_and_it_takes_pytorchs_copies():
    assert not [name for name in libraries(poseidon._native.__file__) if "cu" in name or "nccl" in name]
    needed = {name.split(".")[0] for name in libraries(PACKAGE / "lib/libposeidon_cuda.so")}
    assert needed & {"libcublas", "libcudart", "libnccl"} == {"libnccl"}
    script = """
import poseidon, pathlib
session = poseidon.init()
import torch
try:
    session._comm.native.gpu_checksums([], 0, 0)
except poseidon.Error as error:
    print(error)
print(pathlib.Path("/proc/self/maps").read_text())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert output.startswith("CUDA finds no GPU: ")
    assert "libposeidon_cuda.so" in output
    loaded = {line.split()[-1] for line in output.splitlines() if "/libnccl." in line or "/libcublas." in line}
    assert [path.startswith(sys.prefix) for path in loaded] == [True, True], loaded


def test_a_backward_that_raises_on_a_devices_thread_is_settled(here):
    job = here.run("-n", 2, "--", "python", Path(__file__).with_name("scripts") / "device_thread.py")
    assert job.stdout.endswith("200 failures\n"), job
