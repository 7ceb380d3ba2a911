"""These share a job with test_updates.py, whose `compression` is 32. Here, gradients travel all the same."""

import copy

import pytest
import torch
from reference import Net, assert_equal_on_all_workers, bytes_sent, seed
from torch import nn

from poseidon.torch import Checkpoint, DataParallel
from poseidon.torch._step.reducer import reducer

pytestmark = pytest.mark.schemes("compression")


@pytest.fixture(autouse=True)
def _without_updates(monkeypatch):
    monkeypatch.setattr(reducer().updater, "could_begin", lambda: False)


def build(dtype=torch.float32):
    seed(0)
    layers = {"a": nn.Linear(80, 80), "unused": nn.Linear(80, 80), "frozen": nn.Linear(80, 80).requires_grad_(False)}
    return Net(lambda net, x: net.frozen(net.a(x)).square().mean(), **layers).to(dtype)


def inputs(rank, step, dtype=torch.float32):
    seed(rank, step)
    return torch.randn(200, 80).to(dtype)


def exact_gradient(*steps):
    plain = build()
    sum(plain(inputs(rank, step)) / 3 for rank in range(3) for step in steps).backward()
    return plain.a.weight.grad, plain.a.bias.grad


def error_of(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accumulated_gradients_are_equal_and_their_errors_do_not_add_up(session, dtype):
    model, total = DataParallel(build(dtype)), 0
    net = model.module
    for step in range(0, 24, 2):
        model.zero_grad()
        with model.no_sync():
            model(inputs(session.rank, step, dtype)).backward()
        model(inputs(session.rank, step + 1, dtype)).backward()
        assert_equal_on_all_workers([net.a.weight.grad])
        total += net.a.weight.grad.float()
    weight, bias = exact_gradient(22, 23)
    assert error_of(net.a.bias.grad, bias) < (1e-6 if dtype == torch.float32 else 0.03)
    assert 0.1 < error_of(net.a.weight.grad, weight) < 0.8
    assert error_of(total, exact_gradient(*range(24))[0]) < 0.06
    assert (net.unused.weight.grad, net.frozen.weight.grad) == (None, None)
    assert session.compression == "gradients at 2 bits"
    assert bytes_sent(model, "a.weight") < 12 * 80 * 80 * 4 * 4 / 3 / 14


def test_an_overflow_is_skipped_by_all_and_a_lower_scale_finds_no_trace_of_it(session):
    model = DataParallel(build())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-16)
    for step in range(4):
        optimizer.zero_grad()
        x = inputs(session.rank, step)
        x[0, 0] = torch.inf if (step, session.rank) == (1, 2) else x[0, 0]
        scaler.scale(model(x)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == (2.0**20 if step == 0 else 16)
        assert step == 1 or error_of(model.module.a.weight.grad, exact_gradient(step)[0]) < 0.8


@pytest.mark.usefixtures("anywhere")
def test_a_resumed_run_has_the_carried_error(session, tmp_path_factory):
    folder = session._comm.allgather("a folder", str(tmp_path_factory.mktemp("saved")))[0]

    def train(last):
        model = DataParallel(build())
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = Checkpoint(folder, model, optimizer)
        for step in range(checkpoint.step, last):
            optimizer.zero_grad()
            model(inputs(session.rank, step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            if step == 2:
                checkpoint.save(3)
        model._replica.drop_plan()  # Or it might live on, and the next model would count as a second one.
        return copy.deepcopy(model.state_dict())

    whole, resumed = train(6), train(6)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
