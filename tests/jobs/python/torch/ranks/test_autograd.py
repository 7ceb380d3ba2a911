"""Every way to run autograd gives the gradient of plain autograd."""

import contextlib
import copy
import io
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from reference import WIDTH, Net, assert_close, batch, compare, linear, mlp, seed, simple
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import poseidon
from poseidon.torch import DataParallel


def loss_of(model, rank):
    return model(batch(rank)).square().mean()


def l2_term(model, rank, step):
    (loss_of(model, rank) + sum(each.square().sum() for each in model.parameters()) * 0.01).backward()


def gradient_penalty(model, rank, step):
    x = batch(rank).requires_grad_()
    (dx,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    dx.square().sum().backward()


def grad_of_the_weights(model, rank, step):
    loss = loss_of(model, rank)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(each.square().sum() for each in gradients)).backward()


def grad_by_hand(model, rank, step):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss_of(model, rank), parameters), strict=True):
        parameter.grad = gradient
    loss_of(model, rank).backward()


def some_inputs(model, rank, step):
    loss_of(model, rank).backward(inputs=[model.module[2].weight])


def one_graph_twice(model, rank, step):
    y = model(batch(rank))
    y.sum().backward(retain_graph=True)
    y.square().mean().backward()


def two_forwards(model, rank, step):
    losses = [loss_of(model, rank) for _ in range(2)]
    for loss in losses:
        loss.backward()


def forward_without_backward(model, rank, step):
    if rank == 0:
        loss_of(model, rank)
    simple(model, rank, step)


def past_the_wrapper(model, rank, step):
    loss_of(model.module, rank).backward()


def torch_func(model, rank, step):
    jacobians = torch.func.vmap(torch.func.jacrev(model.module))(batch(rank))
    (jacobians.square().sum() + loss_of(model, rank)).backward()


def forward_mode(model, rank, step):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(batch(rank), batch(rank)))
        tangent = torch.autograd.forward_ad.unpack_dual(y).tangent
    tangent.square().sum().backward()


def freezing(model, rank, step):
    model.module[0].requires_grad_(step % 2 == 1)
    model.module[2].requires_grad_(rank != step % 3)
    simple(model, rank, step)


def converted(model, rank, step):
    model.to(torch.float64 if step == 2 else torch.float32)
    model(batch(rank).to(model.module[0].weight.dtype)).sum().backward()


def growing(model, rank, step):
    if step in (2, 3):
        seed(step)
        model.module[0] = linear()
        model.module.append(linear())
    simple(model, rank, step)


def converted_and_back(model, rank, step):
    model.double().float()
    simple(model, rank, step)


def frozen_after_forward(model, rank, step):
    loss = loss_of(model.requires_grad_(), rank)
    model.module[2].requires_grad_(False)
    loss.backward()


def other_weights_for_one_call(model, rank, step):
    loss = loss_of(model, rank)
    for weights in (lambda each: each * 2, lambda each: nn.Parameter(each.detach() * 3)):
        others = {name: weights(each) for name, each in model.named_parameters()}
        loss = loss + torch.func.functional_call(model, others, batch(rank)).square().mean()
    loss.backward()


def another_class(model, rank, step):
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    model.module[2].__class__ = Doubled if step % 2 else nn.Linear
    simple(model, rank, step)


def changed_in_place(model, rank, step):
    x = batch(rank, 2).transpose(0, 1) * 2
    x += model.module[2](x)
    model(x).sum().backward()


def selective_checkpoint(model, rank, step):
    keep_all = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    losses = [checkpoint(model.module, batch(rank, 2), use_reentrant=False, context_fn=keep_all).sum() for _ in "ab"]
    for loss in losses:
        loss.backward()


LOOPS = [
    *(converted_and_back, frozen_after_forward, other_weights_for_one_call, another_class, changed_in_place),
    selective_checkpoint,
    *(l2_term, gradient_penalty, grad_of_the_weights, grad_by_hand, some_inputs, one_graph_twice, two_forwards),
    *(forward_without_backward, past_the_wrapper, torch_func, forward_mode, freezing, converted, growing),
]


@pytest.mark.parametrize("backward", LOOPS, ids=lambda backward: backward.__name__)
def test_a_loop(backward):
    compare(mlp, backward, steps=5, tolerance=3e-5)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("outside", [True, False])
def test_checkpoints_that_share_a_layer(reentrant, outside):
    def forward(net, x, depth):
        for _ in range(depth):
            x = checkpoint(lambda x: net.a(x).tanh(), x, use_reentrant=reentrant)
        return net.b(x) if outside else x

    def backward(model, rank, step):
        model(batch(rank).requires_grad_(), 1 + (rank + step // 2) % 3).square().sum().backward()

    compare(lambda: Net(forward, a=linear(), b=linear()), backward, steps=6)


def test_a_custom_function_that_saves_a_weight_under_a_checkpoint():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight[0]

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return dy * weight[0], torch.zeros_like(weight).index_add_(0, torch.tensor([0]), (dy * x).sum(0, True))

    def forward(net, x):
        return checkpoint(lambda x: Scale.apply(net.a(x), net.a.weight), x, use_reentrant=False)

    def backward(model, rank, step):
        with model.no_sync():
            simple(model, rank, step)
        simple(model, rank, step)

    compare(lambda: Net(forward, a=linear()), backward)


def test_a_checkpoint_whose_plan_is_made_between_its_forward_and_its_backward():
    compare(lambda: Net(lambda net, x: checkpoint(net.a, x, use_reentrant=False), a=mlp()), two_forwards)


def test_hooks_on_weights_and_on_layers():
    def build():
        net = mlp()
        net[0].weight.register_hook(lambda gradient: gradient.tril())
        net[2].register_forward_hook(lambda layer, x, y: y * 2)
        net[4].register_full_backward_pre_hook(lambda layer, dy: (dy[0] * 3,))
        return net

    compare(build)


def test_a_hook_that_steps_the_optimizer_sees_the_mean(session):
    def step(parameter):
        parameter.data.sub_(parameter.grad.sign())
        parameter.grad = None

    seed(0)
    alone, x = mlp().double(), torch.randn(3, 4, WIDTH).double()
    model = DataParallel(copy.deepcopy(alone))
    for parameter in [*alone.parameters(), *model.parameters()]:
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        alone(x / 100).mean().backward()
        model(x[session.rank] / 100).mean().backward()
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert mine.grad is None
        assert_close(mine, expected)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_through_a_gradient(session):
    seed(0)
    alone, x = mlp(), torch.randn(3, 4, WIDTH)
    model = DataParallel(copy.deepcopy(alone))
    for _ in range(2):
        for net, inputs in ((alone, x), (model, x[session.rank])):
            net.zero_grad()
            net(inputs).square().mean().backward(create_graph=True)
            penalty = sum(each.grad.square().sum() for each in net.parameters())
            net.zero_grad()
            penalty.backward()
        for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(mine.grad, expected.grad)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails = fails
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        if ctx.fails:
            raise MemoryError("out of memory")
        return dy, None


@pytest.mark.parametrize("failing", [{0, 1, 2}, {1}])
def test_a_backward_that_raises_leaves_no_trace(failing):
    def backward(model, rank, step):
        model(batch(rank), False).sum().backward()
        x = batch(rank)
        if isinstance(model, DataParallel):
            own = pytest.raises(MemoryError)
            with own if rank in failing else pytest.raises(poseidon.Error, match="backward raised on worker 1"):
                model(x, rank in failing).sum().backward()
        model(x, False).square().sum().backward()

    compare(lambda: Net(lambda net, x, fails: net.b(Fails.apply(net.a(x), fails)), a=linear(), b=mlp()), backward)


def test_a_node_that_raises_after_a_backward_of_its_own():
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, model):
            ctx.model = model
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            with torch.enable_grad():
                ctx.model(dy).sum().backward()
            raise MemoryError

    kept = []

    def backward(model, rank, step):
        x = batch(rank).requires_grad_()
        if isinstance(model, DataParallel):
            kept.append(Reversible.apply(x, model).sum())
            with pytest.raises(MemoryError):
                kept[-1].backward()
        simple(model, rank, step)

    compare(mlp, backward)


def test_memory_that_autograd_shares_is_not_overwritten():
    def backward(model, rank, step):
        given = torch.full((2 * WIDTH,), float(rank))
        model().backward(given)
        assert given.unique().tolist() == [rank]

    compare(lambda: Net(lambda net: net.a.view(-1), a=nn.Parameter(torch.ones(2, WIDTH))), backward)


def test_no_sync_covers_a_layer_that_a_newer_wrapper_shares(session):
    first = DataParallel(mlp())
    second = DataParallel(first.module[2])
    with first.no_sync():
        for step in range(session.rank):
            simple(first, 0, step)
    simple(first, 0, 0)
    assert len(set(session.allgather(second.module.weight.grad.sum().item()))) == 1


def test_a_backward_of_one_worker_alone_needs_no_sync(session):
    model = DataParallel(mlp())
    with model.no_sync() if session.rank == 0 else contextlib.nullcontext():
        loss = loss_of(model.module, 0)
        if session.rank == 0:
            loss.backward()
    with pytest.raises(poseidon.Error, match="but worker 0 on .* did not"):
        loss_of(model.module if session.rank == 0 else model, 0).backward()


def test_several_models_in_any_order_or_not_at_all(session):
    seed(0)
    alone, x = nn.ModuleList([mlp(), mlp(), mlp()]), torch.randn(3, 4, WIDTH)
    models = [DataParallel(each) for each in copy.deepcopy(alone)]

    def loss(nets, rank):
        order = [[0, 1], [1, 0], [2]][rank]
        return nn.Sequential(*(nets[index] for index in order))(x[rank]).square().sum()

    for _ in range(3):
        (sum(loss(alone, rank) for rank in range(3)) / 3).backward()
        loss(models, session.rank).backward()
        for mine, expected in zip(nn.ModuleList(models).parameters(), alone.parameters(), strict=True):
            assert_close(mine.grad, expected.grad)


def test_a_gradient_that_the_user_keeps_is_not_overwritten(session):
    model = DataParallel(mlp())
    kept = []
    for step in range(4):
        model.zero_grad()
        simple(model, session.rank, step)
        gradient = model.module[2].weight.grad
        kept.append((gradient[1:].detach().numpy(), gradient[1:].clone()))
    assert all(torch.equal(torch.from_numpy(view), values) for view, values in kept)


def through_a_file(model):
    saved = io.BytesIO()
    torch.save(model, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_a_file])
def test_a_copy_is_a_model_of_its_own(session, clone):
    model = DataParallel(mlp())
    simple(model, session.rank, 0)
    model.zero_grad()
    if session.rank == 1:
        simple(clone(model.module), 1, 0)
    wrapped, alone = clone(model), clone(model.module)
    for step in range(2):
        for rank, net in [(0, alone), (1, alone), (2, alone), (session.rank, wrapped)]:
            seed(rank, step)
            simple(net, rank, step)
    for original, mine, summed in zip(model.parameters(), wrapped.parameters(), alone.parameters(), strict=True):
        assert original.grad is None
        assert_close(mine.grad, summed.grad / 3)


@pytest.mark.schemes("sfb")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_module_stays_an_ordinary_one():
    model = DataParallel(nn.Sequential(nn.Embedding(9, WIDTH), nn.TransformerEncoderLayer(WIDTH, 4, 8, 0.0), linear()))
    assert list(model.state_dict()) == [f"module.{key}" for key in model.module.state_dict()]
    assert b"poseidon" not in pickle.dumps(model.module)
    x = torch.randint(9, (2, 3))
    if hasattr(torch.jit, "script"):
        assert_close(torch.jit.script(copy.deepcopy(model.module))(x), model(x))
        torch.jit.save(torch.jit.trace(model.module, x, check_trace=False), io.BytesIO())
    assert_close(torch.export.export(model.module, (x,)).module()(x), model(x))


def test_a_module_is_on_its_own_once_the_wrapper_is_gone_and_can_be_wrapped_again(session):
    module = DataParallel(mlp()).module
    if session.rank == 2:
        simple(module, 2, 0)
    older = DataParallel(module)
    newer = DataParallel(module)
    for model in (newer, older):
        simple(model, session.rank, 0)
        assert len(set(session.allgather(module[0].weight.grad.sum().item()))) == 1


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: SimpleNamespace(y=y)])
def test_a_wrapper_that_is_dropped_after_forward_lasts_until_backward(session, pack):
    module = Net(lambda net, x: pack(net.a(x)), a=nn.Linear(1, 1))
    output = DataParallel(module)(torch.tensor([3.0 * session.rank]))
    getattr(output, "y", output).backward()
    assert module.a.weight.grad == pytest.approx(3)
    if session.rank == 1:
        module.a(torch.ones(1)).backward()
        assert module.a.weight.grad == pytest.approx(4)


def test_a_wrapper_goes_with_a_graph_that_gets_no_backward(session):
    module = mlp()
    DataParallel(module)(batch(0))
    if session.rank == 1:
        simple(module, 1, 0)
    assert session.allgather(module[0].weight.grad is None) == [True, False, True]


@pytest.mark.schemes("sfb")
@pytest.mark.parametrize("inside", [True, False])
def test_torch_compile(inside):
    compiled = {}

    def backward(model, rank, step):
        if isinstance(model, DataParallel) and not compiled:
            if inside:
                model.module.compile(backend="aot_eager", fullgraph=True)
            compiled[model] = model if inside else torch.compile(model, backend="aot_eager")
        simple(compiled.get(model, model), rank, step)

    compare(mlp, backward)


@pytest.mark.schemes("auto")
def test_a_parameter_that_has_a_tangent():
    model, dual = DataParallel(nn.Linear(2, 1)), torch.autograd.forward_ad
    with dual.dual_level():
        with torch.no_grad():
            model.module.weight.copy_(dual.make_dual(torch.zeros(1, 2), torch.tensor([[2.0, 3.0]])))
        assert dual.unpack_dual(model(torch.ones(2))).tangent.item() == 5
