"""Models on a GPU. With the doubles, which conftest.py sets up, tensors on the CPU stand in for those on one."""

import contextlib
import copy
import os
from types import SimpleNamespace

import pytest
import torch
from reference import (
    WIDTH,
    Net,
    assert_close,
    assert_equal_on_all_workers,
    batch,
    compare,
    linear,
    mlp,
    scheme_of,
    simple,
)
from torch import nn

import poseidon
from poseidon.torch import DataParallel
from poseidon.torch._base import cuda

IS_REAL = torch.cuda.is_available() and "CUDA_DOUBLES" not in os.environ
DEVICE = "cuda" if IS_REAL else "cpu"
pytestmark = pytest.mark.skipif(not IS_REAL and "CUDA_DOUBLES" not in os.environ, reason="there is no GPU here")
needs_real_gpu = pytest.mark.skipif(not IS_REAL, reason="there is no GPU here")


@pytest.fixture(autouse=True)
def on_gpu():
    with torch.device(DEVICE):
        yield


@pytest.fixture
def nccl_calls(tmp_path, monkeypatch):
    """Returns this worker's calls since it was last asked."""
    if IS_REAL:
        pytest.skip("only the doubles log their calls")
    log = tmp_path / "nccl.log"
    monkeypatch.setenv("FAKE_CUDA_LOG", str(log))

    def read():
        calls = [line.split()[1] for line in log.read_text().splitlines()] if log.exists() else []
        log.write_text("")
        return calls

    return read


def test_nccl_starts_with_the_first_wrapper_and_not_in_its_backward(nccl_calls):
    DataParallel(linear())
    assert {"ncclCommInitRankConfig", "ncclAllReduce", "ncclBroadcast"} <= set(nccl_calls())


def test_all_buffers_travel_in_one_call(session, nccl_calls):
    model = DataParallel(nn.Sequential(*(nn.BatchNorm1d(WIDTH) for _ in range(5))))
    for step in range(2):
        nccl_calls()
        simple(model, session.rank, step)
    assert nccl_calls().count("ncclBroadcast") == 1


def test_linear_layers(pytestconfig):
    model = compare(mlp)
    assert pytestconfig.scheme in (scheme_of(model, "0.weight"), "auto")


@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding(sparse):
    def backward(model, rank, step):
        model(torch.randint(20, (5 + rank, 7))).square().mean().backward()

    compare(lambda: nn.Sequential(nn.Embedding(2000, WIDTH, padding_idx=3, sparse=sparse), linear()), backward)


def test_accumulation_onto_an_old_gradient():
    def backward(model, rank, step):
        with model.no_sync():
            simple(model, rank, step)
        simple(model, rank, step)

    compare(mlp, backward, clear=lambda model: model.zero_grad(set_to_none=False))


def test_a_frozen_model_takes_the_others_means_on_the_current_stream():
    model = compare(mlp, steps=1).requires_grad_(False)
    assert model._replica.summarise(False).stream == (torch.cuda.current_stream().cuda_stream if IS_REAL else 0)


@pytest.mark.skipif(IS_REAL, reason="its streams are stand-ins")
def test_a_refused_means_memory_is_kept_for_the_stream_that_writes_it(session, monkeypatch):
    class Handle(int):
        """The doubles get their null stream, and the adapter sees two streams."""

        def __ne__(self, other):
            return self is not other

    model, recorded = compare(lambda: linear(bias=False), steps=1), []
    model.zero_grad()
    layers, last = (SimpleNamespace(name=name, cuda_stream=Handle(), wait_stream=id) for name in ("layers", "last"))
    monkeypatch.setattr(cuda, "current_stream", lambda gpu: layers if torch._C._current_autograd_node() else last)
    monkeypatch.setattr(cuda, "stream_handle", lambda gpu: cuda.current_stream(gpu).cuda_stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: recorded.append((tensor.shape, stream)))
    model.set_samples(session.rank or None)
    with pytest.raises(poseidon.Error, match="has stated its count of samples"):
        simple(model, session.rank, 1)
    assert recorded == [((WIDTH, WIDTH), last)]


def test_autocast():
    def backward(model, rank, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch(rank)).float().square().mean()
        loss.backward()

    compare(mlp, backward, tolerance=2e-2)


def test_weights_and_buffers_follow_the_chief(session):
    torch.manual_seed(session.rank)
    model = DataParallel(nn.Sequential(nn.Linear(WIDTH, 500), nn.BatchNorm1d(500)))
    assert_equal_on_all_workers(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        simple(model, session.rank, step)
        optimizer.step()
        model.module[0].weight.data[-1, -1] += session.rank * (step == 0)
    model.eval()(batch(0))
    assert_equal_on_all_workers([*model.parameters(), *model.buffers()])


def test_synchronised_batch_norm(session):
    torch.manual_seed(0)
    alone, x = nn.Sequential(linear(bias=False), nn.BatchNorm1d(WIDTH)), torch.randn(9, WIDTH)
    model = DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)))
    mine = x.split([2, 3, 4])[session.rank]
    model.set_samples(len(mine))
    for _ in range(2):
        alone(x).sin().mean().backward()
        model(mine).sin().mean().backward()
    assert_close(model.module[0].weight.grad, alone[0].weight.grad, 1e-4)
    assert_close(model.module[1].running_var, alone[1].running_var)


@pytest.mark.schemes("sfb")
def test_tf32_follows_pytorchs_setting(session):
    def gradient():
        model.zero_grad()
        model(torch.full((1, WIDTH), 1 + 2**-13)).sum().backward()
        return model.module.weight.grad[0, 0].item()

    model = DataParallel(linear())
    assert gradient() == pytest.approx(1 + 2**-13, abs=1e-6)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", False)
        torch.backends.cuda.matmul.allow_tf32 = True
        # TF32 has no room for the 2**-13, and rounds each worker's share of 1/3. The real cuBLAS may be more precise.
        assert gradient() == pytest.approx(1 - 2**-12, abs=2**-11 if IS_REAL else 1e-6)
    assert gradient() == pytest.approx(1 + 2**-13, abs=1e-6)


@needs_real_gpu
def test_the_worker_has_the_gpu_of_its_local_rank(session):
    assert torch.empty(1).device.index == session.local_rank % torch.cuda.device_count()


@needs_real_gpu
def test_a_layer_on_a_stream_of_its_own():
    side = torch.cuda.Stream()

    def forward(net, x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            y = net.first(x)
        x.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        y.record_stream(torch.cuda.current_stream())
        return net.second(y)

    compare(lambda: Net(forward, first=linear(), second=linear()))


@needs_real_gpu
def test_the_host_settles_the_step_while_the_gpu_is_still_in_backward(session, monkeypatch):
    def forward(net, x):
        x = net.first(x)
        x.register_hook(lambda _: torch.cuda._sleep(1_000_000_000))
        return net.norm(x)

    model = DataParallel(Net(forward, first=linear(bias=False), norm=nn.BatchNorm1d(WIDTH)))
    optimizer, check, was_idle = torch.optim.SGD(model.parameters(), lr=0.01), model._replica.check, []
    stream = torch.cuda.current_stream()
    monkeypatch.setattr(model._replica, "check", lambda *args: was_idle.append(stream.query()) or check(*args))
    for step in range(4):
        optimizer.zero_grad()
        simple(model, session.rank, step)
        optimizer.step()
    assert was_idle[2:] == [False, False]


@needs_real_gpu
def test_drift_shows_in_the_sample_that_comes_a_step_late(session):
    model = DataParallel(linear(bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(9):
        optimizer.zero_grad()
        simple(model, session.rank, step)
        model.module.weight.grad += session.rank * (step == 3)
        optimizer.step()
    assert_equal_on_all_workers(model.parameters())


@needs_real_gpu
@pytest.mark.schemes("sfb")
def test_longer_factors_find_room_though_pytorchs_cache_holds_all_memory(session):
    model = DataParallel(nn.Linear(2048, 2048))

    def step(rows):
        model.zero_grad()
        model(torch.ones(rows, 2048)).mean().backward()
        assert_close(model.module.weight.grad, torch.full((2048, 2048), 1 / 2048), 1e-3)

    step(2)
    step(2)
    model.module(torch.ones(8192, 2048).detach()).sum().item()  # Loading a kernel takes memory too.
    for worker in range(session.size):
        session.barrier()
        if worker == session.rank:
            torch.empty(torch.cuda.mem_get_info()[0] // (session.size - worker) - (64 << 20), dtype=torch.uint8)
    session.barrier()
    cached = torch.cuda.memory_reserved()
    step(8192)
    assert session.allreduce(int(torch.cuda.memory_reserved() < cached)) > 0


@needs_real_gpu
def test_device_ids_move_the_inputs():
    model = DataParallel(linear(), device_ids=[torch.cuda.current_device()])
    assert model(torch.zeros(2, WIDTH, device="cpu")).is_cuda
