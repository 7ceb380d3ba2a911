"""DataParallel, and a DDP whose reducer has been replaced, do what PyTorch's own DDP does."""

import copy
import io

import pytest
import torch
from reference import Net, assert_close, batch, linear, mlp, seed
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import poseidon_startup
from poseidon.torch import DataParallel

pytestmark = [pytest.mark.schemes("sfb"), pytest.mark.usefixtures("process_group")]

ASIDE = "Poseidon steps aside, and DDP itself averages this model's gradients: "


def replaced(*args, **kwargs):
    """As under --replace_ddp."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("_POSEIDON_REPLACE_DDP", "3")
        patch.setattr(DistributedDataParallel, "_ddp_init_helper", DistributedDataParallel._ddp_init_helper)
        poseidon_startup._divert(DistributedDataParallel)
        return DistributedDataParallel(*args, **kwargs)


def is_poseidons(model):
    return not isinstance(model.reducer, distributed.Reducer)


def with_batch_norm():
    """A bias before it would have a gradient of nothing but rounding errors."""
    return nn.Sequential(linear(bias=False), nn.BatchNorm1d(48), nn.Tanh(), linear())


def loss_of(model, rank):
    return model(batch(rank)).square().mean()


def plain(wrap, rank):
    model = wrap(with_batch_norm(), static_graph=True, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, rank).backward()
        optimizer.step()
    return [model]


def accumulating(wrap, rank):
    model = wrap(with_batch_norm())
    for _ in range(2):
        with model.no_sync():
            loss_of(model, rank).backward()
        loss_of(model, rank).backward()
    return [model]


def unused(wrap, rank):
    net = Net(lambda net, x: (net.a if rank else net.b)(x), a=linear(), b=linear(), c=linear())
    model = wrap(net, find_unused_parameters=True)
    loss_of(model, rank).backward()
    return [model]


def prepared_by_hand(wrap, rank):
    """As Accelerate's `trigger_sync_in_backward` and Lightning's manual optimization do."""
    model = wrap(mlp())
    with model.no_sync():
        loss = loss_of(model, rank)
    model.reducer._rebuild_buckets()
    model.reducer.prepare_for_backward([])
    loss.backward()
    assert not model._get_ddp_logging_data().get("can_set_static_graph")
    return [model]


def uneven(wrap, rank, divides=True):
    """Worker 0 has no batch."""
    model = wrap(with_batch_norm())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model, optimizer], divide_by_initial_world_size=divides):
        for _ in range(2 * rank):
            loss_of(model, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
    return [model]


def uneven_among_those_with_data(wrap, rank):
    return uneven(wrap, rank, divides=False)


def uneven_accumulation(wrap, rank):
    model = wrap(with_batch_norm())
    with Join([model]):
        for _ in range(1 + rank):
            with model.no_sync():
                loss_of(model, rank).backward()
            loss_of(model, rank).backward()
    return [model]


def past_the_wrapper(wrap, rank):
    model = wrap(mlp())
    loss_of(model, rank).backward()
    if rank == 1:
        loss_of(model.module, rank).backward()
    return [model]


def weights_that_differ_for_good(wrap, rank):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * rank)
    for _ in range(6):
        loss_of(model, rank).backward()
        optimizer.step()
    return [model]


def wrapped_again(wrap, rank):
    """As by a second `fit`, while the first wrapper lives on."""
    first = wrap(mlp())
    loss_of(first, rank).backward()
    second = wrap(first.module)
    loss_of(second, rank).backward()
    return [first, second]


def with_a_hook(wrap, rank):
    model = wrap(with_batch_norm())
    model.register_forward_hook(lambda _, inputs, output: output * 2)
    model.register_comm_hook(None, fp16_compress_hook)
    for _ in range(2):
        loss_of(model, rank).backward()
    return [model]


def clipping_its_own_gradient(wrap, rank):
    model = wrap(mlp())
    model.module[0].weight.register_post_accumulate_grad_hook(
        lambda weight: setattr(weight, "grad", weight.grad.relu())
    )
    loss_of(model, rank).backward()
    return [model]


def with_its_hooks_removed(wrap, rank):
    model = wrap(mlp())
    model._remove_autograd_hooks()
    loss_of(model, rank).backward()
    return [model]


def in_a_smaller_group(wrap, rank):
    groups = [distributed.new_group([0, 1]), distributed.new_group([2])]
    model = wrap(mlp(), process_group=groups[rank // 2])
    loss_of(model, rank).backward()
    return [model]


def with_max_norm(wrap, rank):
    model = wrap(nn.Embedding(9, 4, max_norm=1))
    model(torch.tensor([rank])).sum().backward()
    return [model]


FOR_BOTH = [plain, accumulating, unused, prepared_by_hand, uneven, uneven_among_those_with_data, uneven_accumulation]
CASES = [
    *((wrap, script, None) for wrap in (replaced, DataParallel) for script in [*FOR_BOTH, wrapped_again]),
    *((replaced, script, None) for script in (past_the_wrapper, with_its_hooks_removed, weights_that_differ_for_good)),
    *((wrap, with_a_hook, "it has a communication hook") for wrap in (replaced, DataParallel)),
    *((wrap, in_a_smaller_group, "its process group has") for wrap in (replaced, DataParallel)),
    (replaced, clipping_its_own_gradient, "a hook needs a worker's own"),
    (replaced, with_max_norm, "'' has max_norm"),
]


@pytest.mark.parametrize(("wrap", "script", "why_aside"), CASES)
def test_a_script_ends_as_under_ddp(session, capsys, wrap, script, why_aside):
    def run(wrap):
        seed(session.rank)
        return script(wrap, session.rank)

    for theirs, ours in zip(run(DistributedDataParallel), run(wrap), strict=True):
        assert is_poseidons(ours) == (why_aside is None)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for (name, found), expected in zip(ours.state_dict().items(), theirs.state_dict().values(), strict=True):
            # In Join, DDP takes the buffers of the last worker that has data, and DataParallel those of the first.
            if not (wrap is DataParallel and "uneven" in script.__name__ and "running" in name):
                assert_close(found.float(), expected.float(), 1e-4, name)
        for (name, found), expected in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            assert_close(found.grad, expected.grad, 1e-4, f"the gradient of {name}")
    said = capsys.readouterr().err
    assert said.count(ASIDE + (why_aside or "")) == (why_aside is not None) or not session.is_chief


@pytest.mark.parametrize("wrap", [replaced, DataParallel])
def test_join_can_throw_when_a_worker_runs_out(session, wrap):
    def train():
        with Join([model], throw_on_early_termination=True):
            for _ in range(1 + session.rank):
                loss_of(model, 0).backward()

    model = wrap(mlp())
    with pytest.raises(RuntimeError, match="exhausted"):
        train()


@pytest.mark.parametrize("wrap", [replaced, DataParallel])
def test_two_models_in_one_join_and_one_backward(session, wrap):
    """DDP itself would hang. Workers 1 and 2 have a second batch."""
    first, second = (wrap(Net(lambda net, x: x * net.a, a=nn.Parameter(torch.tensor(2.0)))) for _ in range(2))
    with Join([first, second]):
        for _ in range(min(2, 1 + session.rank)):
            second(first(torch.tensor(3.0))).backward()
    assert [each.module.a.grad.item() for each in (first, second)] == [6 if session.rank == 0 else 10] * 2


def test_a_whole_data_parallel_that_the_first_release_has_pickled_trains(session):
    state = vars(Net(None, module=mlp())) | {"device_ids": None, "broadcast_buffers": True, "_syncs": True}
    model = DataParallel.__new__(DataParallel)
    model.__setstate__(state | {"_replica": None, "_stored": None})
    model(torch.zeros(48)).sum().mul(session.rank).backward()
    assert_close(model.module[-1].bias.grad, torch.ones(48))


def test_libraries_unwrap_a_data_parallel():
    assert list(get_model_state_dict(DataParallel(linear()))) == ["weight", "bias"]


def test_a_replaced_ddp_is_pickled_as_pytorchs_own(session):
    file = io.BytesIO()
    torch.save(replaced(mlp()), file)
    assert b"poseidon" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loss_of(loaded, session.rank).backward()
    assert not is_poseidons(loaded)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older DDP lacks these arguments")
def test_a_data_parallel_takes_ddps_later_arguments_and_no_others():
    model = DataParallel(with_batch_norm(), forward_sync_buffers=False, skip_all_reduce_unused_params=True)
    assert not copy.deepcopy(model).broadcast_buffers
    with pytest.raises(TypeError, match="'bucket_size'"):
        DataParallel(mlp(), bucket_size=1)
