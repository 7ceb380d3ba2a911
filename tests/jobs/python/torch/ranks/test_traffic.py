"""What travels, and what is computed."""

import copy

import pytest
import torch
from reference import WIDTH, Net, assert_close, batch, bytes_sent, compare, linear, mlp, scheme_of
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from poseidon._communicator import Communicator
from poseidon.torch import DataParallel
from poseidon.torch._base import engine
from poseidon.torch._step.reducer import reducer


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.shapes.append(result.shape)
        return result


@pytest.mark.schemes("sfb")
def test_the_plan_prices_factors_under_autocast_in_their_own_type(session, capfd):
    model = DataParallel(nn.Linear(50, 75, bias=False))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.ones(2, 50)).sum()
    loss.backward()
    assert (" 1.0 kB " in capfd.readouterr().out) == session.is_chief  # Two rows of 125 values, to two workers.


@pytest.mark.schemes("sfb", "allreduce")
def test_factors_take_the_place_of_the_weights_product(pytestconfig):
    model = DataParallel(nn.TransformerEncoderLayer(WIDTH, 4, 64))
    weights = {name: each.shape for name, each in model.module.named_parameters() if each.dim() == 2}
    model(batch(0, 1)).sum().backward()
    before = {name: bytes_sent(model, name) for name in weights}
    loss = model(batch(0, 1)).sum()
    with Products() as products:
        loss.backward()
    assert len(weights) == 4
    goes_by_factors = pytestconfig.scheme == "sfb"
    for name, shape in weights.items():
        assert scheme_of(model, name) == pytestconfig.scheme
        assert (shape in products.shapes) != goes_by_factors
        assert (bytes_sent(model, name) - before[name] == 2 * 2 * sum(shape) * 4) == goes_by_factors


@pytest.mark.schemes("sfb", "allreduce")
def test_a_weight_leaves_before_its_inputs_gradient_is_computed_until_it_comes_in_parts():
    had_left = []

    def forward(net, x, uses):
        outputs = [net.a(x) for _ in range(uses)]
        outputs[0].grad_fn.register_hook(lambda *_: had_left.append(slot.pending.buffer is not None))
        return sum(outputs)

    model = DataParallel(Net(forward, a=linear()))
    slot = model._replica.slots["a.weight"]
    for uses in (1, 1, 2, 2):
        model(batch(0).requires_grad_(), uses).sum().backward()
    assert had_left == [False, True, True, False]


@pytest.mark.parametrize("late_part", ["a second use", "an L2 term"])
def test_a_part_that_first_comes_after_the_weight_has_left_is_not_lost(late_part):
    def backward(model, rank, step):
        loss = model(batch(rank)).square().mean()
        if step >= 2 and rank == 1:
            net = model.module
            loss = loss + (net(batch(rank)).sum() if late_part == "a second use" else net.weight.square().sum())
        loss.backward()

    compare(linear, backward, steps=4)


@pytest.mark.schemes("sfb")
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("syncs", [True, False])
def test_accumulated_gradients_and_autocast_travel_as_factors_too(to_none, syncs):
    model = DataParallel(linear())
    for _ in range(2):
        before = bytes_sent(model, "weight") if model.module.weight.grad is not None else 0
        model.zero_grad(set_to_none=to_none)
        for count in range(3):
            model.require_backward_grad_sync = syncs or count == 2
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch(0)).sum()
            loss.backward()
    assert bytes_sent(model, "weight") - before == 3 * 2 * 2 * (2 * WIDTH) * 2


def test_a_table_of_a_million_rows_sends_those_that_were_touched(session, request):
    torch.manual_seed(0)
    model = DataParallel(nn.Embedding(1_000_000, 16))
    rows = [torch.arange(100) * 9973, torch.arange(100) * 7, torch.arange(0)]
    expected = torch.zeros(1_000_000, 16).index_add_(0, torch.cat(rows), torch.ones(200, 16), alpha=1 / 3)
    for _ in range(2):
        model.zero_grad()
        model(rows[session.rank]).sum().backward()
    assert_close(model.module.weight.grad, expected)
    if request.config.scheme in ("auto", "sfb"):
        assert bytes_sent(model, "weight") < 3 * 2 * 100 * (16 * 4 + 8)


@pytest.mark.schemes("auto")
def test_the_plan_follows_a_change_for_good_and_not_a_passing_one():
    model = DataParallel(nn.Embedding(500_000, 16))

    def train(steps, with_l2_term):
        for _ in range(steps):
            model.zero_grad()
            (model(torch.arange(9)).sum() + (model.module.weight[0].sum() if with_l2_term else 0)).backward()
        return scheme_of(model, "weight")

    assert [train(1, False), train(3, True), train(1, False)] == ["sfb"] * 3
    assert train(9, True) != "sfb"


@pytest.mark.schemes("auto")
def test_factors_that_no_plan_would_take_are_not_captured_and_the_plan_says_why(session, capfd):
    nodes = []

    def backward(model, rank, step):
        y = model(torch.randn(600 if step < 2 else 4, WIDTH))
        nodes.extend([y.grad_fn.name()] * isinstance(model, DataParallel))
        y.square().mean().backward()

    compare(lambda: nn.Linear(WIDTH, WIDTH + 3), backward)
    assert nodes == ["AddmmBackward0", "AddmmBackward0", "_ProductBackward"]
    assert ("factors larger than dense" in capfd.readouterr().out) == session.is_chief


@pytest.mark.schemes("auto")
def test_the_plan_follows_the_row_count():
    model = DataParallel(nn.Embedding(300_000, 4))

    def train(steps, rows):
        for _ in range(steps):
            model.zero_grad()
            model(torch.zeros(rows, dtype=torch.int64)).sum().backward()
        return scheme_of(model, "weight")

    assert train(1, 1_000_000) != "sfb"
    assert train(7, 4) != "sfb"
    assert train(1, 4) == "sfb"


@pytest.mark.schemes("sfb")
@pytest.mark.parametrize("call", ["_will_engine_execute_node", "_current_autograd_node"])
def test_without_a_private_call_the_gradient_is_the_same(session, monkeypatch, capsys, request, call):
    def forget():
        engine.check.cache_clear()
        engine.can_look_outwards.cache_clear()

    def forward(net, x):
        return torch.utils.checkpoint.checkpoint(net.b, net.a(x), use_reentrant=True)

    monkeypatch.delattr(torch._C, call)
    forget()
    request.addfinalizer(forget)
    model = compare(lambda: Net(forward, a=linear(), b=mlp()))
    goes_dense = call == "_will_engine_execute_node"
    assert (scheme_of(model, "a.weight") != "sfb") == goes_dense
    assert ("so every gradient goes dense" in capsys.readouterr().err) == (goes_dense and session.is_chief)


@pytest.mark.schemes("sfb", "auto", "allreduce")
def test_sparse_rows_are_in_the_plan_and_leave_before_backward_ends(session):
    def forward(net, x):
        first = net.first(x)
        first.register_hook(lambda _: has_left.append(table.pending.sparse is None and table.pending.arrivals == 1))
        return first.sum() + net.table(torch.arange(5 * session.rank)).sum()

    has_left = []
    model = DataParallel(Net(forward, first=linear(), table=nn.Embedding(100_000, 16, sparse=True)))
    table = model._replica.slots["table.weight"]
    model(batch(0)).backward()
    before = bytes_sent(model, "table.weight")
    model(batch(0)).backward()
    assert has_left == [False, True], "the first backward shows how many parts there are"
    # The second backward adds to a sparse `.grad` of 10 rows, which travels too.
    assert bytes_sent(model, "table.weight") - before == 2 * 10 * (8 + 16 * 4)
    assert table.scheme is None, "nothing of the table's size is planned"


@pytest.mark.schemes("auto")
def test_sparse_parts_round_in_the_first_step_as_in_later_ones(session):
    """A resume's first step must repeat the saved run's."""

    def forward(net, y):
        for _ in range(3):
            y = checkpoint(lambda y: (y + net.table(torch.arange(5))).sin(), y, use_reentrant=True)
        return y

    def gradient():
        model.zero_grad()
        model(x).sum().backward()
        return model.module.table.weight.grad.to_dense()

    model = DataParallel(Net(forward, table=nn.Embedding(5, WIDTH, sparse=True)))
    x = torch.full((5, WIDTH), float(session.rank), requires_grad=True)
    assert torch.equal(gradient(), gradient())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_gradient_that_is_sparse_in_two_dimensions_or_changes_its_form(dtype):
    def build():
        net = Net(lambda net, places, sparse: net.a.gather(1, places, sparse_grad=sparse).abs().sum())
        net.a = nn.Parameter(torch.randn(4, 6, dtype=dtype))
        return net

    def backward(model, rank, step):
        model(torch.randint(6, (4, 1 + rank)), step != 2).backward()

    compare(build, backward, steps=4)


@pytest.mark.schemes("auto")
def test_a_step_of_2000_small_tensors_has_one_roll_call_and_a_plan_that_fits_a_screen(session, capfd, monkeypatch):
    def build():
        layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(1000))
        return Net(lambda net, x: torch.stack([each(x).square().sum() for each in net.a]).sum(), a=layers)

    torch.manual_seed(0)
    model, x = DataParallel(build()), torch.randn(3, 4)
    alone = copy.deepcopy(model.module)
    (alone(x) / 3).backward()
    for _ in range(3):
        model.zero_grad()
        before = reducer().roll_calls
        with monkeypatch.context() as patch:
            patch.delattr(Communicator, "allgather")
            model(x[session.rank]).backward()
        assert reducer().roll_calls == before + 1
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(found.grad, expected.grad)
    assert not session.is_chief or 3 <= len(capfd.readouterr().out.splitlines()) <= 24


@pytest.mark.schemes("auto")
def test_the_plan_says_why_a_layer_has_no_factors(session, capfd):
    net = Net(
        lambda net, x: net.conv(net.normed(net.hooked(x))[None]).sum() + net.gru(x)[0].sum() + net.spare.weight.sum(),
        conv=nn.Conv1d(2, 2, 3, bias=False),
        normed=parametrizations.weight_norm(linear(bias=False)),
        hooked=linear(),
        spare=linear(bias=False),
        gru=nn.GRU(WIDTH, WIDTH, bias=False),
        small=nn.Linear(2, 2, bias=False),
    )
    net.hooked.weight.register_hook(lambda _: None)
    DataParallel(net)(batch(0)).backward()
    lines = [line for line in capfd.readouterr().out.splitlines() if "no factors: " in line]
    reasons = {line.split()[0]: line.split("no factors: ")[1] for line in lines}
    expected = {
        "conv.weight": "a convolution",
        "normed.parametrizations.weight.original1": "reparametrised",
        "hooked.weight": "it has a hook",
        "hooked.bias": "not a matrix",
        "spare.weight": "not used by its layer alone",
        "gru.weight_ih_l0": "GRU is not registered",
        "small.weight": "tiny",
    }
    assert expected.items() <= reasons.items() or not session.is_chief
