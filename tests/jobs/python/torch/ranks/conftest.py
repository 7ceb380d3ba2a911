"""These tests run on every worker of a job at once. ../test_ranks.py starts that job, once for each scheme."""

import contextlib
import ctypes
import gc
import os

import pytest
import torch
import torch._dynamo

import poseidon
from poseidon._samples import SampleCount
from poseidon.torch._base import cuda

SCHEME = os.environ.get("POSEIDON_SCHEME", "auto")


def pytest_configure(config):
    config.scheme = SCHEME
    config.addinivalue_line("markers", "schemes(*names): says nothing new under the other schemes")
    rank = os.environ["OMPI_COMM_WORLD_RANK"]
    if doubles := os.environ.get("CUDA_DOUBLES"):
        ctypes.CDLL(doubles)
        if "POSEIDON_COMPRESSION" not in os.environ:  # Those tests ask for a GPU one by one.
            cuda.index_of = lambda tensor: int(rank)
        cuda.current_stream = lambda gpu: None
        torch._C._cuda_getCurrentRawStream = lambda gpu: 0
    elif torch.cuda.device_count() < 3:
        os.environ["NCCL_HOSTID"] = rank  # NCCL then lets the workers share a GPU.


def pytest_collection_finish():
    gc.freeze()  # Or every collection walks through the whole framework.
    gc.enable()


def pytest_collection_modifyitems(items):
    case = next((each for each in ("staleness", "compression") if f"POSEIDON_{each.upper()}" in os.environ), SCHEME)
    items[:] = [item for item in items if all(case in mark.args for mark in item.iter_markers("schemes"))]
    items.sort(key=lambda item: "closing_the_session" in item.name)


@pytest.fixture(params=["host", "GPU"])
def anywhere(request, monkeypatch, session):
    has_doubles = "CUDA_DOUBLES" in os.environ
    if request.param == "GPU" and has_doubles:
        monkeypatch.setattr(cuda, "index_of", lambda tensor: session.rank)
    elif request.param == "GPU" and not torch.cuda.is_available():
        pytest.skip("there is no GPU here")
    with torch.device("cuda") if request.param == "GPU" and not has_doubles else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def session():
    session = poseidon.init()
    assert session.size == 3
    session._comm.samples = SampleCount()
    return session


@pytest.fixture(scope="module")
def process_group(tmp_path_factory):
    session = poseidon.init()
    store = session._comm.allgather("the store", str(tmp_path_factory.mktemp("store") / "file"))[0]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=session.rank, world_size=session.size)
    yield
    torch.distributed.destroy_process_group()
