"""Beside DistributedDataParallel: as the reference, and round or inside the same model."""

import contextlib
import copy

import pytest
import torch
from reference import WIDTH, Net, assert_close, batch, linear, mlp, seed
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import poseidon
from poseidon.torch import DataParallel

pytestmark = [pytest.mark.schemes("sfb"), pytest.mark.usefixtures("process_group")]


def ddp(module):
    return DistributedDataParallel(module, find_unused_parameters=True, gradient_as_bucket_view=True)


def with_part(outer, inner):
    def wrap(net):
        net[2] = inner(net[2])
        return outer(net)

    return wrap


def beside(used, unused):
    def wrap(net):
        other, model = unused(net), used(net)
        vars(model)["other"] = other
        return model

    return wrap


WRAPS = {
    "DDP round ours": lambda net: ddp(DataParallel(net)),
    "ours round DDP": lambda net: DataParallel(DistributedDataParallel(net)),
    "ours round ours": lambda net: DataParallel(DataParallel(net)),
    "DDP round a part in ours": with_part(DistributedDataParallel, DataParallel),
    "ours round a part in DDP": with_part(DataParallel, ddp),
    "ours round a part in ours": with_part(DataParallel, DataParallel),
    "ours beside DDP": beside(DataParallel, ddp),
    "DDP beside ours": beside(ddp, DataParallel),
    "a copy of DDP round ours": lambda net: copy.deepcopy(ddp(DataParallel(net))),
}


@pytest.mark.parametrize(
    ("name", "steps_in_backward"),
    [*((name, False) for name in WRAPS), ("DDP round ours", True), ("ours round DDP", True)],
)
def test_a_model_that_is_wrapped_twice(session, name, steps_in_backward):
    seed(0)
    alone, x = mlp(), torch.randn(3, 2, 3, 4, WIDTH)
    model = WRAPS[name](copy.deepcopy(alone))
    if steps_in_backward:
        _apply_optimizer_in_backward(torch.optim.SGD, alone.parameters(), {"lr": 0.1})
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], lr=0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, each=optimizer: each.step() or each.zero_grad())
    for first, second in x:
        if not steps_in_backward:
            alone(first).square().mean().backward()
            with model.no_sync():
                model(first[session.rank]).square().mean().backward()
        alone(second).square().mean().backward()
        model(second[session.rank]).square().mean().backward()
        for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(mine.grad, expected.grad)
            assert_close(mine, expected)


def test_what_ddp_would_spoil_is_refused(session):
    inner = DataParallel(linear())
    model = ddp(inner)
    with pytest.raises(poseidon.Error, match="cannot join"):
        inner.join()
    inner.set_samples(2)
    with pytest.raises(poseidon.Error, match="ignores set_samples"):
        model(batch(0)).sum().backward()


class Counter(nn.Module):
    """Its buffer goes into the gradient, and every forward changes it in another way on each worker."""

    def __init__(self):
        super().__init__()
        self.layer, self.rate = linear(), 1
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        y = self.layer(x) * self.count.clone()
        self.count += self.rate * x.detach().square().mean()
        return y


def loss_of(model):
    return model(batch(poseidon.init().rank)).square().mean()


def plain_step(model):
    loss_of(model).backward()


def chief_sets_the_buffer(model):
    if poseidon.init().is_chief:
        model.module.count.fill_(torch.rand(()))
    loss_of(model).backward()


def two_forwards(model):
    (loss_of(model) + loss_of(model)).backward()


def accumulation(model):
    for context in (model.no_sync, model.no_sync, contextlib.nullcontext):
        with context():
            chief_sets_the_buffer(model)


def only_forward_under_no_sync(model):
    with model.no_sync():
        loss = loss_of(model)
    loss.backward()


def only_backward_under_no_sync(model):
    loss = loss_of(model)
    with model.no_sync():
        loss.backward()


def in_eval_mode(model):
    loss_of(model.eval()).backward()
    chief_sets_the_buffer(model)


def uneven_epoch(model):
    model.module.rate = 0  # While it joins, DDP takes the last worker's buffers.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with model.join():
        for _ in range([1, 3, 2][poseidon.init().rank]):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()


def sharded_optimizer(model):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()


LOOPS = [plain_step, chief_sets_the_buffer, two_forwards, accumulation, in_eval_mode, uneven_epoch, sharded_optimizer]


@pytest.mark.parametrize("loop", [*LOOPS, only_forward_under_no_sync, only_backward_under_no_sync])
def test_gradients_weights_and_buffers_are_ddps(session, loop):
    seed(0)
    theirs = DistributedDataParallel(Counter())
    ours = DataParallel(copy.deepcopy(theirs.module))
    for step in range(3):
        for model in (theirs, ours):
            seed(session.rank, step)
            model.zero_grad()
            loop(model)
        for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(mine, expected)
            assert_close(mine.grad, expected.grad)
        assert_close(ours.module.count, theirs.module.count)


def test_synchronised_batch_norm_within_groups(session):
    groups = [distributed.new_group(ranks) for ranks in ([0, 2], [1])]
    layer = nn.SyncBatchNorm(1, momentum=1, process_group=groups[session.rank % 2])
    DataParallel(Net(lambda net, x: net.a(x), a=layer))(torch.full((2, 1), 2.0**session.rank))
    assert layer.running_mean.item() == [2.5, 2][session.rank % 2]
