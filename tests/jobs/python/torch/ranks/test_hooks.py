"""Optimizers that step inside backward."""

import contextlib
import copy

import pytest
import torch
from reference import WIDTH, assert_close, assert_equal_on_all_workers, batch, compare, linear, mlp, seed, simple
from torch.autograd.graph import get_gradient_edge
from torch.distributed.optim import _apply_optimizer_in_backward

import poseidon
from poseidon.torch import DataParallel

OPTIONS = {"lr": 0.1, "momentum": 0.9}


def stepper(parameter):
    optimizer = torch.optim.SGD([parameter], **OPTIONS)
    return lambda *_: optimizer.step() or optimizer.zero_grad()


def on_the_tensor(net):
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(stepper(parameter))


def on_the_accumulator(net):
    net.nodes = [get_gradient_edge(each).node for each in net.parameters()]
    for node in net.nodes:
        node.register_hook(stepper(node.variable))


def pytorchs(net):
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), OPTIONS)


def left_to_the_wrapper(net):
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), OPTIONS, register_hook=False)


@pytest.mark.parametrize("install", [on_the_tensor, on_the_accumulator, pytorchs, left_to_the_wrapper])
@pytest.mark.parametrize("wraps_first", [False, True])
def test_the_update_is_that_of_the_combined_batch(session, install, wraps_first):
    seed(0)
    alone, x = mlp(), torch.randn(3, 2, 3, 4, WIDTH)
    net, optimizer = copy.deepcopy(alone), torch.optim.SGD(alone.parameters(), **OPTIONS)
    model = DataParallel(net) if wraps_first else None
    install(net)
    model = model or DataParallel(net)
    start = session.global_step
    for first, second in x:
        optimizer.zero_grad()
        if install in (pytorchs, left_to_the_wrapper):
            alone(first).square().mean().backward()
            with model.no_sync():
                model(first[session.rank]).square().mean().backward()
        alone(second).square().mean().backward()
        model(second[session.rank]).square().mean().backward()
        optimizer.step()
    for mine, expected in zip(net.parameters(), alone.parameters(), strict=True):
        assert mine.grad is None
        assert_close(mine, expected)
    assert_equal_on_all_workers(net.parameters())
    assert session.global_step == start + 3


def test_a_hook_that_counts_batches_sees_each(session):
    model, seen = DataParallel(linear()), []
    model.module.weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad[0, 0].item()))
    for syncs in (False, True, False, True):
        with contextlib.nullcontext() if syncs else model.no_sync():
            model(torch.full((1, WIDTH), 3.0 * session.rank)).sum().backward()
    assert seen == pytest.approx([3 * session.rank, 6, 6 + 3 * session.rank, 12])


def test_a_hook_before_the_accumulator_can_change_the_gradient():
    def build():
        net = mlp()
        net.node = get_gradient_edge(net[2].weight).node
        net.node.register_prehook(lambda gradients: (gradients[0].tril(),))
        return net

    compare(build)


@pytest.mark.schemes("sfb")
def test_a_step_that_cannot_see_the_mean_is_refused():
    model = DataParallel(linear())
    on_the_tensor(model)
    with pytest.raises(poseidon.Error, match="inside a backward under no_sync"), model.no_sync():
        simple(model, 0, 0)
    model, x = DataParallel(linear()), batch(0).requires_grad_()
    x.register_hook(stepper(model.module.weight))
    with pytest.raises(poseidon.Error, match="before its gradients have been averaged"):
        model(x * 2).sum().backward()
