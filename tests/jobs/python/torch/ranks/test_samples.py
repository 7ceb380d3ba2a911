"""Batches of unequal size, and layers that see all workers' batches."""

import contextlib
import copy

import pytest
import torch
from reference import WIDTH, Net, assert_close, assert_equal_on_all_workers, linear, mlp, seed, simple
from torch import nn
from torch.utils.checkpoint import checkpoint

import poseidon
from poseidon.torch import DataParallel

COUNTS = [(3, 1, 5), (0, 4, 2), (2, 2, 2), (6, 0, 0)]


def assert_same_gradients(model, alone, tolerance=1e-5):
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(mine.grad, expected.grad, tolerance)


def loss_of(y):
    """NaN for an empty batch, with a gradient that is NaN too."""
    return y.sin().sum() / torch.tensor(float(len(y)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("accumulates", [None, "locally", "in every backward"])
def test_unequal_batches_give_the_combined_batchs_gradient(session, sparse, accumulates):
    seed(0)
    alone = Net(lambda net, x: net.b(net.a(x.argmax(1)) + x), a=nn.Embedding(500, WIDTH, sparse=sparse), b=mlp())
    model = DataParallel(copy.deepcopy(alone))
    for counts in COUNTS:
        alone.zero_grad()
        model.zero_grad()
        x = torch.randn(sum(counts), WIDTH)
        loss_of(alone(x)).backward()
        mine = x.split(counts)[session.rank]
        model.set_samples(len(mine))
        parts = mine.tensor_split(2 if accumulates else 1)
        for part in parts:
            with model.no_sync() if accumulates == "locally" and part is parts[0] else contextlib.nullcontext():
                loss = model(part).sin().sum() + 0 * model.module.b[2].bias.sum()
                (loss / torch.tensor(float(len(mine)))).backward()
        assert_same_gradients(model, alone)
        assert_equal_on_all_workers(each.grad for each in model.parameters())


def test_a_dense_gradient_without_samples_gives_way_to_the_others_sparse_mean(session):
    model = DataParallel(nn.Embedding(5, 1))
    model.module.sparse = session.rank > 0
    model.set_samples(int(session.rank > 0))
    for _ in range(2):
        model.zero_grad()
        with model.no_sync():
            model(torch.tensor([session.rank])).sum().backward()
        model(torch.tensor([session.rank])).sum().backward()
        assert_close(model.module.weight.grad, torch.tensor([[0.0], [1], [1], [0], [0]]).to_sparse(1))


def test_a_step_without_any_samples_has_no_gradient():
    model = DataParallel(mlp())
    model.set_samples(0)
    for _ in range(2):
        loss_of(model(torch.empty(0, WIDTH))).backward()
        assert [each.grad for each in model.parameters()] == [None] * 5


def test_gathered_features_weigh_as_their_workers_losses(session):
    seed(0)
    alone, x, counts = mlp(), torch.randn(3, 2, WIDTH), [3, 1, 5]
    model = DataParallel(copy.deepcopy(alone))
    model.set_samples(counts[session.rank])
    every, own = alone(x), model(x[session.rank])
    sum(count / 9 * (every * every[rank]).sin().sum() for rank, count in enumerate(counts)).backward()
    (session.allgather(own) * own).sin().sum().backward()
    assert_same_gradients(model, alone)


@pytest.mark.schemes("sfb")
def test_counts_that_cannot_be_right_are_refused(session):
    model, other = DataParallel(mlp()), DataParallel(mlp())
    with pytest.raises(poseidon.Error, match="cannot have -1 samples"):
        model.set_samples(-1)
    if session.rank == 1:
        model.set_samples(2)
    with pytest.raises(poseidon.Error, match=r"worker 1 on .* has stated its count of samples, but worker 0"):
        simple(model, 0, 0)
    assert model.module[0].weight.grad is None
    model.set_samples(3)
    with pytest.raises(poseidon.Error, match="is 3 already, and cannot become 4"):
        other.set_samples(4)
    with model.no_sync():
        simple(model, 0, 0)
    with pytest.raises(poseidon.Error, match="is 3 already, and cannot become 5"):
        model.set_samples(5)


@pytest.mark.schemes("sfb")
def test_a_count_that_was_taken_back_leaves_the_next_model_free(session):
    earlier, model = DataParallel(mlp()), DataParallel(nn.Linear(1, 1, bias=False).double())
    earlier.set_samples(None)
    model.set_samples(session.rank + 1)
    model(torch.full((session.rank + 1, 1), 6.0 * session.rank, dtype=torch.float64)).mean().backward()
    assert model.module.weight.grad.item() == pytest.approx((1 * 0 + 2 * 6 + 3 * 12) / 6)


def normalised(**options):
    layers = [nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 5, 2, bias=False), nn.BatchNorm2d(5, **options), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(45, 7, bias=False), nn.BatchNorm1d(7, **options)).double()


def synchronised(alone):
    return DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)))


def with_penalty(net, x):
    (dx,) = torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return dx


RUNS = {
    "plain": lambda net, x: net(x),
    "checkpointed": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "reentrant": lambda net, x: checkpoint(net, x.requires_grad_(), use_reentrant=True),
}


@pytest.mark.parametrize(
    ("run", "options"),
    [
        *((run, {}) for run in RUNS),
        ("plain", {"momentum": None, "affine": False}),
        ("plain", {"track_running_stats": False}),
    ],
)
def test_synchronised_batch_norm_is_that_of_the_combined_batch(session, run, options):
    seed(0)
    alone = normalised(**options)
    model = synchronised(alone)
    for counts in COUNTS:
        x = torch.randn(sum(counts), WIDTH).double() + 100
        model.set_samples(counts[session.rank])
        expected, found = RUNS[run](alone, x), RUNS[run](model, x.detach().split(counts)[session.rank].clone())
        torch.testing.assert_close(found, expected.split(counts)[session.rank])
        loss_of(expected).backward()
        loss_of(found).backward()
        assert_same_gradients(model, alone, 1e-8)
        torch.testing.assert_close(model.module.state_dict(), alone.state_dict())
    if session.rank == 1:
        torch.testing.assert_close(model.eval()(x), alone.eval()(x))


def test_a_double_backward_through_synchronised_batch_norm(session):
    seed(0)
    alone, x = normalised(), torch.randn(3, 2, WIDTH).double()
    model = synchronised(alone)
    with_penalty(alone, x.flatten(0, 1)).square().mean().backward()
    with_penalty(model, x[session.rank]).square().mean().backward()
    assert_same_gradients(model, alone, 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_synchronised_batch_norm_far_from_zero_and_outside_the_wrapper(session, dtype):
    seed(0)
    DataParallel(linear())
    x = (torch.randn(3, 50, 4) + (1e4 if dtype == torch.float32 else 10)).to(dtype)
    found = nn.SyncBatchNorm(4)(x[session.rank])
    expected = nn.BatchNorm1d(4).double()(x.flatten(0, 1).double()).view(x.shape)[session.rank]
    assert_close(found, expected.to(dtype), 1e-3 if dtype == torch.float32 else 1e-2)


def test_an_uneven_epoch_with_counts_and_synchronised_batch_norm(session):
    seed(0)
    alone, steps = normalised(), [[2, 3, 1], [0, 2, 3], [0, 0, 4]]
    model = synchronised(alone)
    batches = [torch.randn(sum(counts), WIDTH).double() for counts in steps]

    def train(net, batches):
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        for x in batches:
            if net is model:
                model.set_samples(len(x))
            optimizer.zero_grad()
            loss_of(net(x)).backward()
            optimizer.step()

    train(alone, batches)
    with model.join():
        train(model, filter(len, (x.split(counts)[session.rank] for x, counts in zip(batches, steps, strict=True))))
    torch.testing.assert_close(model.module.state_dict(), alone.state_dict())
