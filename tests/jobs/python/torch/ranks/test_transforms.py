"""Models that PyTorch rewrites, and weights that are no ordinary tensors."""

import copy
import io
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from reference import WIDTH, assert_close, assert_equal_on_all_workers, batch, compare, linear, mlp, seed, simple
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit import _script, _serialization, _trace
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import poseidon
from poseidon.torch import DataParallel

pytestmark = [
    pytest.mark.schemes("sfb"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def loaded_script(net):
    saved = io.BytesIO()
    _serialization.save(_script.script(net), saved)
    return _serialization.load(io.BytesIO(saved.getvalue()))


# TorchScript's public names are gone from the newest PyTorch.
REWRITES = {
    "script": _script.script,
    "trace": lambda net: _trace.trace(net, torch.ones(2, WIDTH)),
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda net: make_fx(net)(torch.ones(2, WIDTH)),
    "export": lambda net: torch.export.export(net, (torch.ones(2, WIDTH),)).module(),
}


def backward_of(net):
    net(torch.randn(2, WIDTH)).square().mean().backward()


@pytest.mark.parametrize("rewrite", [*REWRITES.values(), loaded_script], ids=[*REWRITES, "loaded script"])
def test_a_model_that_is_rewritten_and_then_wrapped(rewrite):
    compare(lambda: rewrite(mlp()), lambda model, rank, step: backward_of(model))


@pytest.mark.parametrize("name", REWRITES)
def test_a_model_that_is_wrapped_and_then_rewritten(name):
    def backward(model, rank, step):
        backward_of(REWRITES[name](model.module) if isinstance(model, DataParallel) and step == 1 else model)

    compare(mlp, backward)


def vmap_of_the_wrapper(model, rank, step):
    torch.func.vmap(model)(batch(rank)).square().mean().backward()


def meta_learning(model, rank, step):
    def loss(weights):
        return torch.func.functional_call(model, weights, batch(rank)).square().mean()

    weights = dict(model.named_parameters())
    slopes = torch.func.grad(loss)(weights)
    loss({name: each - slopes[name] for name, each in weights.items()}).backward()


def gradients_of_each_sample(model, rank, step):
    weights = {name: each.detach() for name, each in model.named_parameters()}
    slope = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).sum())
    norm = sum(each.norm() for each in torch.func.vmap(slope, (None, 0))(weights, batch(rank)).values())
    (model(batch(rank)).sum() / norm).backward()


def batched_jacobian(model, rank, step):
    torch.autograd.functional.jacobian(model, batch(rank), create_graph=True, vectorize=True).square().sum().backward()


def reparametrised_midway(model, rank, step):
    if step == 1:
        parametrizations.weight_norm(model.module[0])
        prune.l1_unstructured(model.module[2], "weight", 0.5)
    simple(model, rank, step)


def shallow_copy_of_a_layer(model, rank, step):
    other = copy.copy(model.module[2])
    other._parameters = {name: each * 2 for name, each in other._parameters.items()}
    other(model(batch(rank))).square().mean().backward()


def replaced_past_the_wrapper(model, rank, step):
    if step:
        seed(step)
        model.module[2 * step] = linear()
        seed(rank, step)
    simple(model.module, rank, step)


def lower_triangle(x, weight, bias=None):
    return torch._C._nn.linear(x, weight.tril(), bias)


class Masking(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (lower_triangle if function is functional.linear else function)(*args, **(kwargs or {}))


class MaskedWeight(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return Masking().__torch_function__(function, types, args, kwargs)


def under_a_function_mode(model, rank, step):
    with Masking():
        loss = model(batch(rank)).square().mean()
    loss.backward()


def with_linear_patched(model, rank, step):
    with mock.patch.object(functional, "linear", lower_triangle):
        simple(model, rank, step)


def with_a_weight_that_overrides_linear(model, rank, step):
    if step == 0:
        model.module[2].weight = MaskedWeight(model.module[2].weight.detach())
    simple(model, rank, step)


LOOPS = [vmap_of_the_wrapper, meta_learning, gradients_of_each_sample, batched_jacobian, reparametrised_midway]

LOOPS += [under_a_function_mode, with_linear_patched, with_a_weight_that_overrides_linear]


@pytest.mark.parametrize("backward", [*LOOPS, shallow_copy_of_a_layer, replaced_past_the_wrapper])
def test_a_loop(backward):
    compare(mlp, backward, tolerance=3e-5)


def test_an_update_of_a_model_that_was_converted_past_the_wrapper_is_refused(session):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters())
    model.module.double()(batch(session.rank).double()).sum().backward()
    with pytest.raises(poseidon.Error, match=r"'0\.weight' has been replaced or converted"):
        optimizer.step()


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_may_be_the_first_to_call_a_converted_model(session, by_name):
    model = DataParallel(nn.Linear(1, 1, bias=False))
    weight, optimizer = nn.init.zeros_(model.module.weight), torch.optim.SGD(model.parameters(), lr=1)

    def step(through):
        def closure():
            optimizer.zero_grad()
            through(torch.full_like(weight, session.rank)).backward()

        optimizer.step(closure=closure) if by_name else optimizer.step(closure)

    step(model)
    model.double()
    with pytest.raises(poseidon.Error, match="'weight' has been replaced or converted"):
        step(model.module)
    assert weight.item() == -1
    step(model)
    assert weight.item() == -2


def test_a_compiled_model_with_buffers_and_synchronised_batch_norm(session):
    seed(0)
    alone, x = nn.Sequential(linear(bias=False), nn.BatchNorm1d(WIDTH)), torch.randn(3, 4, WIDTH)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    net.register_buffer("own", torch.zeros(()))
    model = torch.compile(DataParallel(net), backend="eager")
    for _ in range(2):
        net.own += session.rank
        loss = model(x[session.rank]).sin().mean()
        assert net.own == 0
        net.own += session.rank
        loss.backward()
        alone(x.flatten(0, 1)).sin().mean().backward()
        assert_close(net[0].weight.grad, alone[0].weight.grad, 1e-4)
    with torch.no_grad():
        assert_close(model.eval()(x[0]), alone.eval()(x[0]))
    assert net.own == 0


def test_a_compiled_step_that_includes_backward_and_collectives(session):
    @torch.compile(backend="aot_eager")
    def whole_step(model, x):
        loss = model(x).sin().mean()
        loss.backward()
        return session.allreduce(loss.detach())

    def backward(model, rank, step):
        x = batch(rank)
        if isinstance(model, DataParallel):
            assert_equal_on_all_workers([whole_step(model, x)])
        else:
            model(x).sin().mean().backward()

    compare(linear, backward)


def test_compiled_autograd_is_refused():
    model = DataParallel(nn.Linear(1, 1, bias=False))
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(poseidon.Error, match="compiled autograd"):
        torch.compile(lambda loss: loss.backward(), backend="eager")(model(torch.ones(1)))
    assert model.module.weight.grad is None


class Packed(torch.Tensor):
    """A quantised weight, as under QLoRA."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, state):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.state = codes, state
        return self

    @classmethod
    def __torch_dispatch__(cls, call, types, args, kwargs=None):
        if call is torch.ops.aten.detach.default:
            return Packed(args[0].codes, args[0].state)
        return call(*tree_map_only(Packed, lambda each: each.codes * each.state.scale, args), **(kwargs or {}))


class Tagged(torch.Tensor):
    pass


def packed(scale):
    return Packed(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), SimpleNamespace(scale=scale))


FROZEN = {
    "a wrapper": lambda: packed(torch.rand(WIDTH) / 20),
    "with memory of its own": lambda: (torch.randn(WIDTH, WIDTH) / 9).as_subclass(Tagged),
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_tensor_subclass_starts_from_the_chiefs(session, name):
    def build(rank):
        seed(rank)
        net = mlp()
        net[2].weight = nn.Parameter(FROZEN[name](), requires_grad=False)
        net.register_buffer("table", FROZEN[name]())
        net.register_buffer(
            "codes", torch.quantize_per_channel(torch.randn(2, 3), torch.rand(2), torch.zeros(2).long(), 0, torch.qint8)
        )
        return net

    model, alone, x = DataParallel(build(session.rank)), build(0), torch.randn(3, 4, WIDTH)
    for _ in range(3):
        alone(x).square().mean().backward()
        model(x[session.rank]).square().mean().backward()
        for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(mine.grad, expected.grad)
    assert_equal_on_all_workers([model.module.table + 0, model.module.codes.dequantize()])
    model.module[2].weight.requires_grad_()
    with pytest.raises(poseidon.Error, match=r"'2\.weight' is not an ordinary dense tensor"):
        model(x)


def test_a_scale_that_differs_and_is_no_tensor_is_refused(session):
    net = mlp()
    net[2].weight = nn.Parameter(packed(1.0 + session.rank), requires_grad=False)
    with pytest.raises(poseidon.Error, match=r"'2\.weight\.state\.scale' 1\.0 for worker 0"):
        DataParallel(net)
