"""Every way to use a weight gives the gradient of plain autograd."""

import pytest
import torch
from reference import WIDTH, Net, batch, compare, linear, mlp
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import poseidon
from poseidon.torch import DataParallel


def tokens(model, rank, step):
    model(torch.randint(20, (rank * 2, 3))).square().sum().backward()


def tied():
    net = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Tanh(), linear())
    net[2].weight = net[0].weight
    return net


def shared():
    net = mlp()
    net[2].weight = net[0].weight
    return net


def transposed():
    net = mlp()
    net[2].weight = nn.Parameter(net[2].weight.detach().t())
    return net


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def patched():
    net = mlp()
    net[0].forward = lambda x: functional.linear(x, net[0].weight * 3)
    return net


MODELS = {
    "mlp": mlp,
    "called twice": lambda: Net(lambda net, x: net.a(net.a(x).tanh()), a=linear()),
    "shared by two layers": shared,
    "also used directly": lambda: Net(lambda net, x: net.a(x) + x @ net.a.weight, a=linear()),
    "only used directly": lambda: Net(lambda net, x: functional.linear(x, net.a.weight), a=linear()),
    "3-d input, in-place ReLU": lambda: Net(lambda net, x: net.a(x.expand(2, -1, -1)).relu_(), a=linear()),
    "1-d input": lambda: Net(lambda net, x: net.a(x[0]), a=linear()),
    "output unused": lambda: Net(lambda net, x: (net.a(x), net.b(x))[1], a=linear(), b=linear()),
    "residual": lambda: Net(lambda net, x: net.a(x) + net.b(x) + net.c, a=linear(), b=linear(), c=linear().bias),
    "a lazy zero for dy": lambda: Net(lambda net, x: net.a(x).sgn() + net.b(x), a=linear(), b=linear()),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "transposed in memory": transposed,
    "a subclass": lambda: Doubled(WIDTH, WIDTH),
    "forward replaced": patched,
    "lstm": lambda: Net(lambda net, x: net.b(net.a(x)[0]), a=nn.LSTM(WIDTH, WIDTH), b=linear()),
    "channels last": lambda: Net(
        lambda net, x: net.a(x.view(-1, 3, 4, 4)), a=nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    ),
    "a scalar": lambda: Net(lambda net, x: x * net.a, a=nn.Parameter(torch.tensor(2.0))),
    "complex": lambda: Net(lambda net, x: net.a(x.cfloat()).abs(), a=linear(dtype=torch.cfloat)),
    "float64": lambda: Net(lambda net, x: net.a(x.double()), a=linear(dtype=torch.float64)),
    "encoder": lambda: nn.Sequential(
        nn.Unflatten(0, (1, -1)), nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True)
    ),
    "cross-attention": lambda: Net(lambda net, x: net.a(x, x * 2, x * 3)[0], a=nn.MultiheadAttention(WIDTH, 4)),
    "attention with other widths": lambda: Net(
        lambda net, x: net.a(x, x[:, :8], x[:, :12])[0], a=nn.MultiheadAttention(WIDTH, 4, kdim=8, vdim=12)
    ),
}

TABLES = {
    "dense": lambda: nn.Embedding(500, WIDTH),
    "padding": lambda: nn.Embedding(20, WIDTH, padding_idx=-3),
    "scaled by frequency": lambda: nn.Embedding(20, WIDTH, scale_grad_by_freq=True),
    "sparse": lambda: nn.Sequential(nn.Embedding(500, WIDTH, sparse=True, padding_idx=1), linear()),
    "a lazy zero for dy": lambda: Net(lambda net, x: net.a(x).sgn(), a=nn.Embedding(20, 4)),
    "sparse bag": lambda: nn.EmbeddingBag(20, WIDTH, sparse=True),
    "sparse and dense": lambda: Net(lambda net, x: net.a(x) + net.a.weight[0], a=nn.Embedding(20, 4, sparse=True)),
    "tied to the output": tied,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    compare(MODELS[name], tolerance=1e-4 if "attention" in name or name == "encoder" else 1e-5)


@pytest.mark.parametrize("name", TABLES)
def test_an_embedding_of_which_one_worker_reads_no_row(name):
    compare(TABLES[name], tokens)


def test_factors_that_are_lazily_negated():
    compare(linear, lambda model, rank, step: model(batch(rank)._neg_view()).backward(batch(rank)._neg_view()))


def test_a_worker_with_no_rows():
    compare(mlp, lambda model, rank, step: model(batch(rank)[: rank * step]).sum().backward())


def test_a_gradient_that_is_sparse_on_one_worker_and_dense_on_another():
    def forward(net, x, rank):
        return functional.embedding(x, net.a, sparse=rank == 0)

    def backward(model, rank, step):
        model(torch.randint(WIDTH, (4,)), rank).square().sum().backward()

    compare(lambda: Net(forward, a=linear().weight), backward)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(dtype):
    compare(lambda: mlp().to(dtype), lambda model, rank, step: model(batch(rank).to(dtype)).sum().backward(), 3, 2e-2)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this PyTorch has no grad_dtype")
def test_gradients_of_a_wider_type_than_the_weights():
    def build():
        net = mlp().bfloat16()
        for parameter in net.parameters():
            parameter.grad_dtype = torch.float32
        return net

    compare(build, lambda model, rank, step: model(batch(rank).bfloat16()).sum().backward(), 3, 2e-2)


def test_autocast_with_a_weight_that_is_also_used_directly():
    def backward(model, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch(rank)).float().square().mean()
        loss.backward()

    compare(mlp, backward, tolerance=2e-2)
    compare(lambda: Net(lambda net, x: x.add_(net.a(x)), a=linear()), backward, tolerance=2e-2)
    compare(
        lambda: Net(lambda net, x: functional.linear(net.a(x), net.a.weight, net.a.bias), a=linear()), backward, 3, 2e-2
    )


def test_the_workers_use_different_heads_and_nobody_uses_the_third():
    def backward(model, rank, step):
        model(batch(rank), "ab"[(rank + step) % 2]).sum().backward()

    model = compare(
        lambda: Net(lambda net, x, head: getattr(net, head)(x), a=linear(), b=linear(), c=linear()), backward
    )
    assert model.module.c.weight.grad is None


def test_the_gradient_is_that_of_the_combined_batch(session):
    torch.manual_seed(0)
    alone, x = mlp(), torch.randn(3, 4, WIDTH)
    alone(x).square().mean().backward()
    torch.manual_seed(session.rank)  # Only the chief starts with the right weights.
    model = DataParallel(mlp())
    model(x[session.rank]).square().mean().backward()
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, expected.grad)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda rank: nn.Linear(3, 4 + rank // 2), r"'weight' float32 \[4, 3\] for worker 0 .* \[5, 3\] for worker 2"),
        (lambda rank: nn.Linear(3, 4, bias=rank != 1), "'bias' float32 .* and missing for worker 1"),
        (lambda rank: nn.Embedding(3, 4, max_norm=1), "max_norm"),
        (lambda rank: nn.LazyLinear(3), "run one forward"),
        (lambda rank: nn.Linear(3, 4, device="meta"), "is on meta"),
    ],
)
def test_what_cannot_be_exact_is_refused(session, build, error):
    with pytest.raises(poseidon.Error, match=error):
        DataParallel(build(session.rank))
