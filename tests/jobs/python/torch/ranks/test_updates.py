"""Strong compression. Once a job has gone over to updates it stays with them, so these come last in theirs."""

import copy
import gc

import pytest
import torch
from reference import Net, assert_equal_on_all_workers, seed
from torch import distributed, nn
from torch.distributed.algorithms.join import Join

import poseidon
from poseidon.torch import Checkpoint, DataParallel
from poseidon.torch._updates import tensors

pytestmark = pytest.mark.schemes("compression")


@pytest.fixture(autouse=True)
def _without_earlier_models():
    gc.collect()


def mlp(*more):
    seed(0)
    return nn.Sequential(nn.Linear(40, 64), *more, nn.Tanh(), nn.Linear(64, 8))


def loss_of(model, rank, step):
    seed(rank, step)
    x = torch.randn(100, 40).to(next(model.parameters()).dtype)
    return (model(x) - x[:, :8].sin()).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.5)


def train(model, optimizers, steps, ranks=None):
    for step in steps:
        model.zero_grad()
        for rank in ranks or [poseidon.init().rank]:
            (loss_of(model, rank, step) / len(ranks or [0])).backward()
        for optimizer in optimizers:
            optimizer.step()


def flat(model):
    return torch.cat([each.detach().flatten().float() for each in model.parameters()])


def assert_near(model, exact, share=0.03):
    """As a share of the way that exact training has gone."""
    assert (flat(model) - flat(exact)).norm() < share * (flat(exact) - flat(mlp())).norm()


def exact_after(steps, ranks=(0, 1, 2)):
    exact = mlp()
    train(exact, [sgd(exact.parameters())], range(steps), ranks)
    return exact


def differs(tensor):
    return not torch.equal(*poseidon.init().allgather(tensor)[:2])


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("optimizers", [1, 2])
def test_sgd_ends_near_the_exact_weights(session, optimizers, monkeypatch):
    if optimizers == 2:  # As beside a model on the CPU, a GPU's parameters then reach the runtime through copies.
        monkeypatch.setattr(tensors, "_common_gpu", lambda _: None)
    model = DataParallel(mlp())
    parameters = list(model.parameters())
    train(model, [sgd(parameters[k::optimizers]) for k in range(optimizers)], range(30))
    assert session.compression == "updates at 1 bit"
    assert differs(flat(model))
    assert differs(parameters[0].grad)
    assert_near(model, exact_after(30), 0.2)
    session.barrier()
    assert_equal_on_all_workers([flat(model)])
    assert_near(model, exact_after(30))


OCCASIONS = {
    "no_grad": torch.no_grad()(lambda model: model.module(torch.ones(2, 40))),
    "eval": lambda model: model.eval(),
    "state_dict": lambda model: model.module[0].state_dict(),
    "barrier": lambda model: distributed.barrier(),
}


@pytest.mark.usefixtures("process_group", "anywhere")
def test_replicas_are_equal_for_an_evaluation_which_leaves_training_as_it_was(session):
    def run(evaluate):
        gc.collect()
        model = DataParallel(mlp(nn.BatchNorm1d(64)))
        optimizer = torch.optim.Adam(model.parameters())
        train(model, [optimizer], range(4))
        assert differs(model.module[1].running_mean)
        evaluate(model)
        train(model.train(), [optimizer], range(4, 7))
        return flat(model)

    def on_all(name):
        def evaluate(model):
            OCCASIONS[name](model)
            assert_equal_on_all_workers([flat(model), *model.buffers()])

        return evaluate

    undisturbed = run(lambda model: None)
    for name in OCCASIONS:
        assert torch.equal(run(on_all(name)), undisturbed), name
    assert torch.equal(run(lambda model: session.is_chief and OCCASIONS["no_grad"](model)), undisturbed)


@pytest.mark.usefixtures("process_group")
def test_a_worker_that_skips_updates_stays_in_step(session):
    """The script has a collective of its own in each step, and the chief saves just after another worker's skip."""
    model = DataParallel(mlp())
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=3)
    for step in range(30):
        optimizer.zero_grad()
        with model.no_sync():
            scaler.scale(loss_of(model, session.rank, step) / 2).backward()
        overflows = session.rank == 1 and step in (5, 6, 29)
        scaler.scale(loss_of(model, session.rank, step) * (torch.inf if overflows else 0.5)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        scaler.step(optimizer)
        scaler.update()
        if session.is_chief and step == 29:
            model.state_dict()
        distributed.all_reduce(torch.zeros(1))
    assert_equal_on_all_workers(model.state_dict().values())
    session.barrier()
    assert_near(model, exact_after(30), 0.2)


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("loaders", [range(3), [0]], ids=["all", "chief"])
def test_weights_that_are_loaded_in_mid_run_take_the_place_of_diverged_ones(session, loaders):
    model = DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    train(model, [optimizer], range(3))
    model.module[0].weight.register_hook(lambda gradient: gradient * torch.nan if is_broken else gradient)
    is_broken = session.rank == 1
    train(model, [optimizer], range(3, 7))
    assert flat(model).isnan().any()
    is_broken, loaded = False, exact_after(5)
    if session.rank in loaders:
        model.module.load_state_dict(loaded.state_dict())
        assert torch.equal(flat(model.eval()), flat(loaded))
    train(model.train(), [optimizer], range(20))
    train(loaded, [torch.optim.SGD(loaded.parameters(), lr=0.02)], range(20), range(3))
    session.barrier()
    assert_near(model, loaded, 0.1)


@pytest.mark.usefixtures("anywhere")
def test_updates_by_hand_and_clipped_weights_travel_too(session):
    class ByHand:
        def __init__(self, model):
            self.model, self.parameters = model, list(model.parameters())

        def step(self):
            self.model.state_dict()  # The shared weights are shown, and the leads must not get lost.
            for each in self.parameters:
                each.data.sub_(each.grad, alpha=0.05).clamp_(-0.2, 0.2)

    model, exact = DataParallel(mlp()), mlp()
    train(model, [ByHand(model)], range(30))
    train(exact, [ByHand(exact)], range(30), range(3))
    session.barrier()
    assert_near(model, exact)


@pytest.mark.usefixtures("anywhere")
def test_unused_and_frozen_parameters_stay_and_a_thawed_one_trains(session):
    seed(1)
    unused, frozen = nn.Linear(9, 9), nn.Linear(8, 8).requires_grad_(False)
    model = DataParallel(Net(lambda net, x: net.frozen(net.body(x)), body=mlp(), unused=unused, frozen=frozen))
    before = flat(unused), flat(frozen)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, [optimizer], range(5))
    assert torch.equal(flat(frozen), before[1])
    frozen.requires_grad_(True)
    train(model, [optimizer], range(5, 10))
    assert_equal_on_all_workers(model.state_dict().values())
    assert torch.equal(flat(unused), before[0])
    assert not torch.equal(flat(frozen), before[1])


@pytest.mark.usefixtures("anywhere")
def test_weights_in_bfloat16_train_as_well_as_exact_ones(session):
    model, exact = DataParallel(mlp().bfloat16()), mlp().bfloat16()
    train(model, [torch.optim.Adam(model.parameters(), 3e-3)], range(40))
    train(exact, [torch.optim.Adam(exact.parameters(), 3e-3)], range(40), range(3))
    session.barrier()
    assert_equal_on_all_workers([flat(model)])
    with torch.no_grad():
        assert loss_of(model, 0, 99) < 1.1 * loss_of(exact, 0, 99) < 0.3 * loss_of(mlp(), 0, 99)


@pytest.mark.usefixtures("anywhere")
def test_adam_goes_as_far_as_with_mean_gradients(session):
    """The gradients are mostly noise, so without the gain it would go about 1/√3 as far."""

    def distance(model, ranks):
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.9))
        for step in range(60):
            optimizer.zero_grad()
            for rank in ranks:
                seed(rank, step)
                (model() * (torch.randn(2000) + 0.25)).sum().backward()
            optimizer.step()
        session.barrier()
        return flat(model).norm().item()

    models = [Net(lambda net: net.w * 1, w=nn.Parameter(torch.zeros(2000))) for _ in range(2)]
    assert distance(DataParallel(models[0]), [session.rank]) == pytest.approx(distance(models[1], range(3)), rel=0.1)


def test_a_worker_without_samples_is_ignored(session):
    model = DataParallel(mlp())
    model.set_samples(0 if session.rank == 2 else 100)
    model.module[0].weight.register_hook(lambda gradient: gradient * torch.nan if session.rank == 2 else gradient)
    train(model, [sgd(model.parameters())], range(30))
    session.barrier()
    assert_near(model, exact_after(30, range(2)), 0.06)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("join", [DataParallel.join, lambda model, _: Join([model])], ids=["ours", "pytorchs"])
def test_uneven_data_ends_with_equal_weights(session, join):
    model, counts = DataParallel(mlp()), [30, 20, 0]
    with join(model, optimizer := sgd(model.parameters())):
        train(model, [optimizer], range(counts[session.rank]))
    assert_equal_on_all_workers([flat(model)])
    exact = mlp()
    optimizer = sgd(exact.parameters())
    for step in range(30):
        exact.zero_grad()
        (sum(loss_of(exact, rank, step) for rank in range(3) if step < counts[rank]) / 3).backward()
        optimizer.step()
    assert_near(model, exact, 0.06)


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("clips", [False, True])
def test_a_resumed_run_is_the_same_run(session, tmp_path_factory, clips):
    folder = session._comm.allgather("a folder", str(tmp_path_factory.mktemp("saved")))[0]

    def run(saves):
        gc.collect()
        model = DataParallel(mlp(nn.BatchNorm1d(64)))
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = Checkpoint(folder, model, optimizer)
        train(model, [optimizer], range(checkpoint.step, 5))
        if clips and checkpoint.step == 0:
            model.module[0].weight.data.clamp_(-0.155, 0.155)
        if saves:
            checkpoint.save(5)
        train(model, [optimizer], range(5, 10))
        return checkpoint.step, flat(model), copy.deepcopy(model.state_dict())

    runs = [run(saves) for saves in (False, True, False)]
    assert [step for step, *_ in runs] == [0, 5, 5]
    for _, *weights in runs[clips:]:  # A save rounds what the script has just written.
        torch.testing.assert_close(weights, list(runs[2][1:]), rtol=0, atol=0)


def test_a_module_that_outlives_its_wrapper_is_made_equal(session):
    module = mlp()
    train(DataParallel(module), [sgd(module.parameters())], range(5))
    session.barrier()
    assert_equal_on_all_workers([flat(module)])
    assert_near(module, exact_after(5), 0.1)


@pytest.mark.parametrize("anywhere", ["GPU"], indirect=True)
def test_a_model_is_saved_after_closing_the_session(session, anywhere):
    """As after a failure, no task runs any more."""
    model = DataParallel(mlp())
    train(model, [sgd(model.parameters())], range(5))
    session.close()
    model.state_dict()
    assert_near(model, exact_after(5), 0.1)


def test_a_model_that_cannot_exchange_updates_is_refused_with_the_remedy():
    with pytest.raises(poseidon.Error, match="'0.weight' is not of 32 or 16 bits .* Set 'compression' to 8 or less"):
        loss_of(DataParallel(mlp().double()), 0, 0)
