"""The adapter's calls to CUDA, against stand-ins."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence

import poseidon
from poseidon.torch._base import cuda

pytestmark = pytest.mark.schemes("auto")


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
    streams = cuda.Streams(0)
    for stream in (first, first, second):
        monkeypatch.setattr(cuda, "current_stream", lambda gpu, stream=stream: stream)
        monkeypatch.setattr(cuda, "stream_handle", lambda gpu, stream=stream: stream.cuda_stream)
        assert streams.enter(lambda: [tensor]) == stream.cuda_stream
    assert calls == [first, second]
