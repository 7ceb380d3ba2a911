"""The session's collectives, on every kind of value."""

import copy

import numpy as np
import pytest
import torch
from reference import WIDTH, assert_close, mlp, seed

import poseidon
from poseidon.torch import DataParallel

pytestmark = pytest.mark.schemes("auto")


def test_numbers_stay_numbers(session):
    results = [session.allreduce(session.rank), session.allreduce(session.rank, "mean"), session.allreduce(0.5, "max")]
    results += [session.allreduce(session.is_chief), session.allreduce(session.is_chief, "min")]
    results += [session.broadcast(session.rank * 1j, root=2), session.allgather(2**60 + session.rank)]
    results += [session.allreduce(np.float32(1))]
    expected = [3, 1.0, 0.5, 1, False, 2j, [2**60, 2**60 + 1, 2**60 + 2], np.float32(3)]
    assert [(type(each), each) for each in results] == [(type(each), each) for each in expected]


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int8", "int64"])
def test_arrays_of_any_layout_are_left_as_they_are(session, dtype):
    mine = (np.arange(6).reshape(2, 3) + session.rank).astype(dtype).T
    mine.flags.writeable = False
    first = np.arange(6).reshape(2, 3).T
    assert np.array_equal(session.allreduce(mine), 3 * first + 3)
    assert np.array_equal(session.broadcast(mine), first)
    assert np.array_equal(session.allgather(mine), [first, first + 1, first + 2])
    assert np.array_equal(mine, first + session.rank)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_stay_tensors(session, shape):
    mine = torch.full(shape, session.rank, dtype=torch.bfloat16, requires_grad=True)
    torch.testing.assert_close(session.allreduce(mine, "mean"), torch.ones(shape, dtype=torch.bfloat16))
    torch.testing.assert_close(session.broadcast(mine == 1, root=1), torch.ones(shape, dtype=torch.bool))
    assert session.allgather(mine).shape == (3, *shape)


def test_mistakes_are_errors_and_the_session_goes_on(session):
    with pytest.raises(poseidon.Error, match=r"worker 0 on .*\[1\].* worker 1 on .*\[2\]"):
        session.allreduce(np.ones(1 + session.rank))
    with pytest.raises(poseidon.Error, match="take numbers, arrays of numbers and tensors, but got 'text'"):
        session.broadcast("text")
    with pytest.raises(poseidon.Error, match="op is 'average'"):
        session.allreduce(1, "average")
    with pytest.raises(poseidon.Error, match="too late to set 'block_size'"):
        poseidon.init(block_size=64)
    assert session.allreduce([1, 2]).tolist() == [3, 6]


COLLECTIVES = {
    "allgather": (lambda session, x: session.allgather(x), lambda every: every),
    "sum": (lambda session, x: session.allreduce(x), lambda every: every.sum(0)),
    "mean": (lambda session, x: session.allreduce(x, "mean"), lambda every: every.mean(0)),
    "max with ties": (
        lambda session, x: session.allreduce(x.relu() + x * 0, "max"),
        lambda every: every.relu().amax(0),
    ),
    "min": (lambda session, x: session.allreduce(x, "min"), lambda every: every.amin(0)),
    "complex": (lambda session, x: session.allgather(x * (1 + 2j)).conj().imag, lambda every: every * -2),
    "broadcast": (
        lambda session, x: session.broadcast(x if session.rank == 1 else torch.empty_like(x), root=1),
        lambda every: every[1],
    ),
}


@pytest.mark.parametrize(("name", "with_penalty"), [*((name, False) for name in COLLECTIVES), ("allgather", True)])
def test_gradients_flow_through_a_collective(session, name, with_penalty):
    """Each worker has a loss of its own, and every loss depends on every worker's features."""
    across, within = COLLECTIVES[name]
    seed(0)
    alone, x = mlp().double(), torch.randn(3, 4, WIDTH).double().requires_grad_()
    model = DataParallel(copy.deepcopy(alone))

    def loss(shared, own, rank):
        return (shared * own).sin().sum() * (rank + 1)

    for _ in range(2):
        every, own = alone(x), model(x[session.rank])
        total = sum(loss(within(every), every[rank], rank) for rank in range(3))
        mine = loss(across(session, own), own, session.rank)
        if with_penalty:
            total, mine = (
                each + torch.autograd.grad(each, x, create_graph=True)[0].square().sum() for each in (total, mine)
            )
        (total / 3).backward()
        mine.backward()
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(found.grad, expected.grad, 1e-10)


def test_a_collective_under_torch_func(session):
    slope = torch.func.grad(lambda x: session.allgather(x).square().sum())(torch.tensor(session.rank + 1.0))
    assert slope == 3 * 2 * (session.rank + 1)


def test_gradients_of_different_collectives_are_not_mixed_up(session):
    results = [session.allreduce(torch.ones(2, requires_grad=True)) for _ in range(2)]
    with pytest.raises(poseidon.Error, match=r"calls differ: .* the backward of allreduce\(\)"):
        results[session.is_chief].sum().backward()
