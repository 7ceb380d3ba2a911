"""These run in a job of their own, with a staleness of 2."""

import copy
import time

import pytest
import torch
from reference import Net
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import poseidon
from poseidon.torch import Checkpoint, DataParallel

pytestmark = pytest.mark.schemes("staleness")


class Tally(nn.Module):
    """Under SGD at a rate of 3, value k counts the steps of worker k."""

    def __init__(self):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(3))

    def forward(self):
        return -self.counts[poseidon.init().rank]


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).sum().backward()
    optimizer.step()


def tally():
    model = DataParallel(Tally())
    return model, torch.optim.SGD(model.parameters(), lr=3)


def assert_same_everywhere(session, module):
    for values in module.state_dict().values():
        assert torch.equal(values, session.broadcast(values))


def test_the_bound_holds_and_all_end_with_every_update(session):
    model, optimizer = tally()
    start = session.global_step
    with model.join():
        for done in range(1, 13):
            time.sleep(0.03 * (done % 3 == session.rank))
            step(model, optimizer)
            counts = model.module.counts.round()
            assert done - 2 <= counts.min() <= counts[session.rank] == done
    assert model.module.counts.round().tolist() == [12, 12, 12]
    assert session.global_step == start + 36


def test_uneven_workers_block_nobody_and_a_barrier_levels_them(session):
    model, optimizer = tally()
    for epoch in (1, 2):
        for _ in range(7 * session.rank):
            step(model, optimizer)
        session.barrier()
        assert model.module.counts.round().tolist() == [0, 7 * epoch, 14 * epoch]


def test_the_job_stops_at_a_global_step(session):
    model, optimizer = tally()
    last = session.global_step + 50
    with model.join():
        while session.global_step < last:
            step(model, optimizer)
    assert (model.module.counts.sum().round(), session.global_step) == (50, last)


def test_weights_that_are_loaded_while_all_are_level_count_in_full(session):
    model, optimizer = tally()
    for start in (100.0, 200.0):
        model.module.load_state_dict({"counts": torch.full([3], start)})
        with model.join():
            step(model, optimizer)
            assert model.module.counts.min() >= start
        assert model.module.counts.round().tolist() == 3 * [start + 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_optimizers_first_update_is_divided_by_the_workers(session, dtype):
    """With channels last, a frozen layer that thaws, and BatchNorm."""
    torch.manual_seed(session.rank)
    network = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 2))
    model = DataParallel(network.to(dtype, memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    network[0].requires_grad_(False)
    alone, inputs = copy.deepcopy(network), session.broadcast(torch.randn(4, 2, 5, 5, dtype=dtype))
    step(alone, torch.optim.AdamW(alone.parameters(), lr=0.1 / 3), inputs)
    with model.join():
        if session.is_chief:
            step(model, optimizer, inputs)
    torch.testing.assert_close(network.state_dict(), alone.state_dict())
    network[0].requires_grad_(True)
    with model.join():
        for _ in range(2 + session.rank):
            step(model, optimizer, inputs + session.rank)
    assert not torch.equal(network[0].weight, alone[0].weight)
    assert_same_everywhere(session, network)


def test_optimizers_that_step_inside_backward(session):
    model = DataParallel(Net(lambda net: net.a() + net.b(), a=Tally(), b=Tally()))
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 3})
    start = session.global_step
    with model.join():
        for _ in range(2 + session.rank):
            model().backward()
    assert [each.round().tolist() for each in model.parameters()] == [[2, 3, 4]] * 2
    assert session.global_step == start + 9


def test_synchronised_batch_norm_is_refused():
    with pytest.raises(poseidon.Error, match="'0' is a SyncBatchNorm, but under 'staleness'"):
        DataParallel(nn.Sequential(nn.SyncBatchNorm(2)))


def test_an_update_by_hand_is_refused_rather_than_kept_to_one_worker():
    model, _ = tally()

    def train():
        for _ in range(5):
            model().backward()
            model.module.counts.data -= model.module.counts.grad

    with pytest.raises(poseidon.Error, match=r"must be updated by a torch\.optim\.Optimizer"):
        train()


def test_a_checkpoint_has_the_global_step_and_the_final_weights(session, tmp_path):
    for last in (20, 45):
        model, optimizer = tally()
        checkpoint = Checkpoint(tmp_path, model, optimizer)
        assert model.module.counts.sum().round() == checkpoint.step == (last > 20) * 20
        taken = torch.zeros(last)
        for number in checkpoint.steps(last, every_steps=7):
            step(model, optimizer)
            taken[number] += 1
        assert session.allreduce(taken).tolist() == [0] * (last > 20) * 20 + [1] * (25 if last > 20 else 20)
        assert model.module.counts.sum().round() == last


@pytest.mark.parametrize(("optimizers", "every", "updates"), [(2, 1, 48), (1, 4, 6)])
def test_a_step_may_have_several_updates_or_none(session, tmp_path, optimizers, every, updates):
    model, optimizer = tally()
    for number in Checkpoint(tmp_path, model).steps(24):
        for _ in range(optimizers * (number % every == 0)):
            step(model, optimizer)
    assert (model.module.counts.sum().round(), session.global_step) == (updates, 24)


def test_a_collective_in_each_step_works_though_one_skips_its_first_update(session, tmp_path):
    model, optimizer = tally()
    checkpoint = Checkpoint(tmp_path, model)
    for number in range(3):
        if number > 0 or session.rank != 1:
            step(model, optimizer)
        assert session.allreduce(1) == 3
    checkpoint.save(1)
    assert model.module.counts.round().tolist() == [3, 2, 3]


def test_a_save_at_an_interval_has_every_update_and_each_workers_optimizer(session, tmp_path):
    model, _ = tally()
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=1)
    for number in Checkpoint(tmp_path, model, optimizer).steps(100, every_steps=5):
        if number >= 6:
            break
        step(model, optimizer)
        assert session.allreduce(1) == 3
    session.barrier()
    resumed = torch.optim.SGD(model.parameters(), lr=0, momentum=1)
    assert Checkpoint(tmp_path, model, resumed).step == 6
    torch.testing.assert_close(resumed.state_dict(), optimizer.state_dict(), rtol=0, atol=0)
    assert session.allreduce(resumed.state[model.module.counts]["momentum_buffer"]).abs().tolist() == [2, 2, 2]


def test_a_worker_that_leaves_the_loop_holds_up_no_save(session, tmp_path):
    model, optimizer = tally()
    for _ in Checkpoint(tmp_path, model).steps(30, every_steps=6):
        step(model, optimizer)
        if session.rank == 1:
            session.barrier()
            break
    assert model.module.counts.sum().round() == 30


def test_closing_the_session_gives_all_the_final_weights(session):
    model, optimizer = tally()
    for _ in range(1 + 6 * session.rank):
        step(model, optimizer)
    session.close()
    session.close()
    assert model.module.counts.round().tolist() == [1, 7, 13]
