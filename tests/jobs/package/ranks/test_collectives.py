"""The session's collectives, on every kind of value."""

import numpy as np
import pytest
import torch

import poseidon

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
