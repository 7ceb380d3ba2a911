"""The layers that people have: their gradient is plain autograd's, and only factors have travelled."""

import copy

import pytest
import torch
from reference import WIDTH, Net, assert_close, batch, bytes_sent, compare, linear, mlp, scheme_of, simple
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from poseidon.torch import DataParallel, register_layer

pytestmark = pytest.mark.schemes("sfb", "allreduce")


@register_layer
class Affine(nn.Module):
    """Its weight is [inputs, outputs], as that of Transformers' Conv1D."""

    def __init__(self, compute):
        super().__init__()
        self.compute = compute
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH) / 9), nn.Parameter(torch.randn(2 * WIDTH))

    def forward(self, x):
        return self.compute(x, self.weight, self.bias)


class ByTranspose(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Scaled(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices) * 3


def language_model():
    net = Net(
        lambda net, x: net.head(net.body(net.table(x.argmax(-1))).tanh()),
        table=Scaled(WIDTH, 2 * WIDTH, padding_idx=3),
        body=nn.Linear(2 * WIDTH, 2 * WIDTH),
        head=nn.Linear(2 * WIDTH, WIDTH, bias=False),
    )
    net.head.weight = net.table.weight
    return net


def checkpointed():
    return Net(lambda net, x: checkpoint(net.a, x, use_reentrant=False), a=mlp())


MODELS = {
    "addmm": lambda: nn.Sequential(linear(), Affine(lambda x, weight, bias: torch.addmm(bias, x, weight))),
    "matmul in three dimensions": lambda: Affine(lambda x, weight, bias: x[None].matmul(weight).add_(bias)),
    "linear with the transpose": lambda: Affine(lambda x, weight, bias: functional.linear(x, weight.t(), bias)),
    "a subclass of Linear": lambda: nn.Sequential(linear(), ByTranspose(WIDTH, 2 * WIDTH)),
    "a tied head": language_model,
    "a first layer without bias": mlp,
    "two equal calls": lambda: Net(lambda net, x: net.a(x) + net.a(x), a=linear()),
    "a checkpoint": checkpointed,
}


def assert_only_factors_travel(model, backward):
    """A dense part would be 2 × 2/3 of the weight's bytes."""
    weights = {name: each for name, each in model.module.named_parameters() if each.dim() == 2}
    before = {name: bytes_sent(model, name) for name in weights}
    model.zero_grad()
    backward(model, 0, 0)
    for name, weight in weights.items():
        assert scheme_of(model, name) == "sfb"
        assert 0 < bytes_sent(model, name) - before[name] < weight.nbytes / 2, name


def compiling(backend, backward=simple):
    torch.compiler.reset()

    def run(model, rank, step):
        if isinstance(model, DataParallel) and "compiled" not in vars(model):
            vars(model)["compiled"] = torch.compile(model.module, backend=backend, fullgraph=True)
        backward(vars(model).get("compiled", model), rank, step)

    return run


@pytest.mark.parametrize("name", MODELS)
def test_a_layer(name, pytestconfig):
    model = compare(MODELS[name])
    if pytestconfig.scheme == "sfb":
        assert_only_factors_travel(model, simple)


@pytest.mark.schemes("sfb")
@pytest.mark.parametrize(("name", "backend"), [*((name, "aot_eager") for name in MODELS), ("a tied head", "inductor")])
def test_a_layer_in_one_compiled_graph(name, backend):
    backward = compiling(backend, lambda model, rank, step: simple(model, 0, step))
    assert_only_factors_travel(compare(MODELS[name], backward), backward)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_tied_weight_under_accumulation_and_autocast(way):
    def backward(model, rank, step):
        for syncs in (False, True):
            wrapper.require_backward_grad_sync = syncs
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch(0)).float().square().mean()
            loss.backward()

    def run(model, rank, step):
        nonlocal wrapper
        wrapper = model
        inner(model, rank, step)

    wrapper, inner = None, compiling("aot_eager", backward) if way == "compiled" else backward
    compare(language_model, run, tolerance=2e-2)


def test_a_checkpoint_inside_a_registered_layer():
    def compute(x, weight, bias):
        return checkpoint(lambda x: torch.addmm(bias, x, weight), x, use_reentrant=False)

    compare(lambda: nn.Sequential(linear(), Affine(compute)))


def test_an_addmm_that_scales_is_left_to_autograd():
    compare(lambda: Affine(lambda x, weight, bias: torch.addmm(bias, x, weight, alpha=3)))


@pytest.mark.schemes("sfb")
def test_a_compiled_graph_gives_autograd_the_gradients_that_it_is_asked_for():
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x, seen = DataParallel(mlp()), batch(0), []
    plain, unwrapped = copy.deepcopy(model.module), copy.deepcopy(model.module)
    plain(x).sum().backward()
    compiled = torch.compile(lambda net: net(x), backend="aot_eager", fullgraph=True)

    asked = torch.autograd.grad(compiled(model.module).sum(), list(model.parameters()))
    assert all(each.grad is None for each in model.parameters())
    compiled(unwrapped).sum().backward()
    model.module[0].weight.register_hook(seen.append)
    checkpoint(compiled, model.module, use_reentrant=False).sum().backward()

    assert_close(seen[0], plain[0].weight.grad)
    for expected, first, *others in zip(
        plain.parameters(), asked, unwrapped.parameters(), model.parameters(), strict=True
    ):
        for found in (first, *(each.grad for each in others)):
            assert_close(found, expected.grad)


@pytest.mark.schemes("sfb")
def test_only_a_class_of_layers_can_be_registered():
    with pytest.raises(TypeError, match="takes a subclass of nn.Module"):
        register_layer(linear())
    with pytest.raises(ValueError, match="must be 'linear' or 'embedding'"):
        register_layer(Affine, "convolution")
