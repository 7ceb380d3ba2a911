"""Whole training loops: accumulation, clipping, scaling, buffers and uneven data."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from reference import WIDTH, Net, assert_close, assert_equal_on_all_workers, batch, compare, linear, mlp, seed, simple
from torch import nn

import poseidon
from poseidon.torch import DataParallel


def assert_same_weights(model, alone):
    assert_equal_on_all_workers(model.state_dict().values())
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(mine, expected)


def with_table(sparse=False):
    return Net(lambda net, x: net.b(net.a(x.argmax(1)) + x), a=nn.Embedding(500, WIDTH, sparse=sparse), b=mlp())


CLEARS = {
    "to None": nn.Module.zero_grad,
    "to zero": lambda model: model.zero_grad(set_to_none=False),
    "not at all": lambda model: None,
}


@pytest.mark.parametrize("clear", CLEARS)
@pytest.mark.parametrize("sparse", [False, True])
def test_accumulation_over_counts_that_differ(clear, sparse):
    def backward(model, rank, step):
        for _ in range(rank):
            with model.no_sync():
                simple(model, rank, step)
        simple(model, rank, step)

    compare(lambda: with_table(sparse), backward, steps=4, clear=CLEARS[clear])


@pytest.mark.parametrize("change", [lambda gradient: gradient.data.zero_(), lambda gradient: gradient.data.neg_()])
def test_a_gradient_that_is_changed_behind_autograds_back_while_it_accumulates(change):
    def backward(model, rank, step):
        x = batch(rank)
        for count in range(3):
            model.require_backward_grad_sync = count == 2
            model(x.normal_()).square().mean().backward()
            if count == rank < 2:
                for parameter in model.parameters():
                    change(parameter.grad)

    compare(with_table, backward)


def test_ten_batches_accumulated_four_at_a_time_for_two_epochs(session):
    seed(0)
    alone, x = mlp(), torch.randn(10, 3, 4, WIDTH)
    model = DataParallel(copy.deepcopy(alone))
    for net, data in ((alone, x), (model, x[:, session.rank])):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            for index, inputs in enumerate(data):
                steps = index % 4 == 3
                with model.no_sync() if not steps else contextlib.nullcontext():
                    net(inputs).square().mean().backward()
                if steps:
                    optimizer.step()
                    optimizer.zero_grad()
    assert_same_weights(model, alone)


def test_clipping_acts_on_the_mean(session):
    model = DataParallel(nn.Linear(2, 1, bias=False))
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([[3.0, 4.0], [-3.0, 4.0], [0.0, 4.0]])[session.rank]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert model.module.weight.grad.tolist() == [pytest.approx([0, 1], abs=1e-6)]


def test_a_loss_scaler_that_meets_inf_on_one_worker_skips_the_step_on_all(session):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for step in range(4):
        before = model.module[0].weight.detach().clone()
        optimizer.zero_grad()
        overflow = torch.inf if (step, session.rank) == (2, 1) else 1
        scaler.scale(model(batch(session.rank)).sum() * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, model.module[0].weight) == (step == 2)
    assert scaler.get_scale() == 4
    assert_equal_on_all_workers(model.parameters())


def test_sparse_adam(session):
    seed(0)
    alone, x = nn.Embedding(50, 4, sparse=True), torch.randint(50, (4, 3, 5))
    model = DataParallel(copy.deepcopy(alone))
    for net, data in ((alone, x), (model, x[:, session.rank])):
        optimizer = torch.optim.SparseAdam(list(net.parameters()))
        for inputs in data:
            optimizer.zero_grad()
            net(inputs).square().mean().backward()
            optimizer.step()
    assert_same_weights(model, alone)


@pytest.mark.parametrize("shares", [True, False])
def test_batch_norm_evaluates_alike_on_every_worker(session, shares):
    model = DataParallel(nn.Sequential(nn.BatchNorm1d(WIDTH), linear()), broadcast_buffers=shares)
    model.module.register_buffer("cache", torch.zeros(session.rank))
    model.module.register_buffer("expanded", torch.tensor([session.rank]).expand(3, 2))
    for _ in range(3):
        model(batch(session.rank) + 10 * session.rank).sum().backward()
    answers = session.allgather(model.eval()(torch.ones(1, WIDTH)).sum().item())
    assert len(set(answers)) == (1 if shares else 3)
    assert (model.module[0].running_mean.mean() < 1) == (shares or session.is_chief)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.module, lambda model: model.module[0]])
def test_evaluation_takes_the_chiefs_buffers_and_sends_nothing(session, part):
    model = DataParallel(nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1)))
    norm = model.module[0]
    for _ in range(2):
        model.train()(torch.tensor([[0.0], [2.0]]) + session.rank).sum().backward()
        assert norm.running_mean == 1 + session.rank
        assert b"poseidon" not in pickle.dumps(model.module)
        for evaluator in range(3):
            if session.rank == evaluator:
                with torch.inference_mode():
                    part(model.eval())(torch.ones(1, 1))
                assert norm.running_mean == 1
            session.barrier()


def test_buffers_of_any_layout_follow_the_chief_and_those_of_other_shapes_stay(session):
    def forward(net, x):
        if net.training:
            net.transposed += session.rank + 1
            net.expanded = torch.full((1,), session.rank + 1.0).expand(3)
            net.flags[session.rank] = True
        return net.layer(x)

    net = Net(forward, layer=linear())
    net.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
    net.register_buffer("transposed", torch.arange(6.0).view(2, 3).t())
    net.register_buffer("expanded", torch.zeros(3))
    model = DataParallel(net)
    net.register_buffer("cache", torch.full((1 + session.rank,), session.rank))
    for step in range(2):
        simple(model, session.rank, step)
    net.eval()(batch(0))
    assert net.flags.tolist() == [True, False, False]
    assert net.transposed.t().tolist() == [[2, 3, 4], [5, 6, 7]]
    assert net.expanded.tolist() == [1, 1, 1]
    assert net.cache.tolist() == [session.rank] * (1 + session.rank)


def test_buffers_that_are_loaded_after_a_backward_stay(session):
    model = DataParallel(nn.BatchNorm1d(WIDTH))
    simple(model, session.rank, 0)
    model.module.running_mean.fill_(7)
    model.eval()(batch(0))
    assert model.module.running_mean.unique() == 7


def test_workers_may_take_different_forwards_of_models_with_buffers(session):
    models = [DataParallel(nn.BatchNorm1d(WIDTH, momentum=0)) for _ in range(2)]
    for step in range(2):
        for model in models:
            model.module.running_mean.fill_(step + 10 * session.rank)
        used = [models[index] for index in [[0], [1, 0, 1], [0, 1]][session.rank]]
        sum(model(batch(0)).sum() for model in used).backward()
        assert {model.module.running_mean[0].item() for model in used} == {step}


def test_training_that_looked_like_evaluation_is_refused_if_buffers_differed(session):
    model = DataParallel(nn.BatchNorm1d(WIDTH)).eval()
    model.module.running_var += session.rank
    with pytest.raises(poseidon.Error, match="in eval mode, where nothing is sent, and the buffer 'running_var'"):
        simple(model, 0, 0)


def test_join_hands_on_no_pickle(session):
    model, state = DataParallel(linear()), SimpleNamespace(state_dict=lambda: {"hook": print}, load_state_dict=None)

    def epoch():
        with model.join(state):
            for step in range(1 + session.rank):
                simple(model, 0, step)

    with pytest.raises(poseidon.Error, match="hook is <built-in function print>"):
        epoch()


@pytest.mark.parametrize(("counts", "by_all"), [((10, 10, 11), False), ((3, 1, 2), True), ((0, 2, 2), False)])
def test_uneven_data_for_two_epochs(session, counts, by_all):
    seed(0)
    alone, x = with_table(sparse=by_all), torch.randn(11, 3, 4, WIDTH)
    model = DataParallel(copy.deepcopy(alone))

    def optimizer_and_scheduler(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def train(loss, optimizer, scheduler):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    theirs, mine = optimizer_and_scheduler(alone), optimizer_and_scheduler(model)
    for _ in range(2):
        for index in range(max(counts)):
            losses = [alone(x[index, rank]).square().mean() for rank in range(3) if index < counts[rank]]
            train(sum(losses) / (3 if by_all else len(losses)), *theirs)
        # Only a worker that has not stepped its optimizer must name it.
        with model.join(*mine[0 not in counts :], divide_by_initial_world_size=by_all):
            for index in range(counts[session.rank]):
                train(model(x[index, session.rank]).square().mean(), *mine)
    assert_same_weights(model, alone)


def test_an_update_after_an_uneven_epoch(session):
    model = DataParallel(mlp())
    with model.join():
        for step in range(2 + session.rank):
            simple(model, session.rank, step)
            if step == 2:
                model.zero_grad()
    assert_equal_on_all_workers(each.grad for each in model.parameters())


def test_uneven_data_can_be_refused(session):
    model = DataParallel(mlp())

    def epoch():
        with model.join(throw_on_early_termination=True):
            for step in range(2 + session.rank):
                simple(model, 0, step)

    with pytest.raises(poseidon.Error, match="a worker has run out of data"):
        epoch()


def test_a_plateau_scheduler_that_is_fed_each_workers_own_loss_is_reported(session, capsys):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3)
    for step in range(6):
        assert "diverged" not in capsys.readouterr().err
        optimizer.zero_grad()
        simple(model, session.rank, step)
        optimizer.step()
        scheduler.step(1.0 if session.rank == 2 else 1 / (1 + step))
    simple(model, session.rank, 6)
    assert (
        "diverged in 5 of 5 parameters, first in '0.weight' on worker 2" in capsys.readouterr().err
    ) == session.is_chief
    assert_equal_on_all_workers(model.parameters())


@pytest.mark.parametrize("put_back", ["before the update", "after the update"])
def test_weights_that_are_changed_for_a_moment_are_left_alone(session, capsys, put_back):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    weight = model.module[2].weight.data
    for step in range(6):
        optimizer.zero_grad()
        before = weight.clone()
        weight[-1] += session.rank / (1 + step)
        noisy = weight.clone()
        simple(model, session.rank, step)
        assert torch.equal(weight, noisy)
        if put_back == "before the update":
            weight.copy_(before)
        optimizer.step()
        if put_back == "after the update":
            weight[-1] -= session.rank / (1 + step)
        assert_close(weight, before - 0.1 * model.module[2].weight.grad)
    assert ("the replicas differ" in capsys.readouterr().err) == (put_back == "after the update" and session.is_chief)


def test_an_offset_that_is_taken_away_after_each_update_is_left_alone(session):
    model = DataParallel(Net(lambda net: net.weight.square().sum() / 2, weight=nn.Parameter(torch.tensor([7.0]))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    weight = model.module.weight.detach()
    for expected in (3, 1, 0, -0.5):  # The mean gradient is the weight plus 1.
        optimizer.zero_grad()
        weight += session.rank
        model().backward()
        optimizer.step()
        weight -= session.rank
        assert weight.item() == expected


@pytest.mark.parametrize("rate", [None, lambda step: 0.1, torch.ones(2), torch.tensor(0.1)])
def test_an_optimizer_may_have_any_kind_of_rate(session, rate):
    class Descent(torch.optim.Optimizer):
        def step(self):
            weight.detach().sub_(weight.grad)

    weight = nn.Parameter(torch.zeros(2))
    model, optimizer = DataParallel(Net(lambda net: net.weight.sum(), weight=weight)), Descent([weight], {"lr": rate})
    for _ in range(2):
        optimizer.zero_grad()
        (model() * session.rank).backward()
        optimizer.step()
    assert weight.tolist() == [-2, -2]


def test_a_step_along_the_workers_own_gradient_is_left_alone(session, capsys):
    model = DataParallel(linear())
    inner, outer = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    for step in range(4):
        start = copy.deepcopy(model.state_dict())
        with model.no_sync():
            simple(model, session.rank, step)
        inner.step()
        inner.zero_grad()
        adapted = model.module.weight.detach().clone()
        simple(model, session.rank, step)
        assert torch.equal(model.module.weight, adapted)
        model.load_state_dict(start)
        outer.step()
        outer.zero_grad()
    assert "replicas" not in capsys.readouterr().err
    assert_equal_on_all_workers(model.parameters())


def test_a_lasting_change_on_one_worker_is_mended(session):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        for _ in range(1 + step):
            simple(model, session.rank, step)
        optimizer.step()
        model.module[2].weight.data[-1, -1] += session.rank * (step == 0)
    assert_equal_on_all_workers(model.parameters())
