"""Each worker has a folder of its own here, so the chief's has the files, and the next one's their copies."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from test_transforms import packed
from torch import distributed, nn

import poseidon
from poseidon.torch import Checkpoint, DataParallel, ElasticSampler

pytestmark = pytest.mark.schemes("sfb")


class Run:
    def __init__(self, folder, seed, width=300, optimizer=torch.optim.Adam):
        torch.manual_seed(seed + poseidon.init().rank)
        random.seed(seed)
        np.random.seed(seed)
        layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2)]
        self.model = DataParallel(nn.Sequential(*layers))
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 7])
        self.checkpoint = Checkpoint(folder, self.model, self.optimizer, self.scheduler)

    def train(self, last, **interval):
        taken = []
        for step in self.checkpoint.steps(last, **interval):
            self.optimizer.zero_grad()
            (self.model(torch.randn(6, 8) * random.random() + np.random.randn()) ** 2).mean().backward()
            self.optimizer.step()
            self.scheduler.step()
            taken.append(step)
        return taken


def test_ten_steps_equal_five_a_resume_and_five_more(tmp_path, session):
    whole = Run(tmp_path / "whole", seed=0)
    whole.train(10)
    Run(tmp_path / "parts", seed=0).train(5)
    resumed = Run(tmp_path / "parts", seed=100)
    assert (resumed.checkpoint.step, session.global_step) == (5, 5)
    assert resumed.train(10) == [5, 6, 7, 8, 9]
    assert session.global_step == 10
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.scheduler.state_dict() == whole.scheduler.state_dict()
    assert session.rank < 2 or not (tmp_path / "parts").exists()
    if session.is_chief:
        saved = load_file(tmp_path / "parts/step-000000010.safetensors")
        assert torch.equal(saved["0.weight"], whole.model.module[0].weight)


@pytest.mark.parametrize(("interval", "before"), [({"every_steps": 4}, 8), ({"every_seconds": 0}, 9)])
def test_it_saves_at_intervals(tmp_path, session, interval, before):
    Run(tmp_path, seed=0).train(10, **interval)
    assert saved_steps(tmp_path) == [before, 10] * session.is_chief


def test_evaluation_after_a_resume_has_the_chiefs_buffers(tmp_path, session):
    first = Run(tmp_path, seed=0)
    first.train(2)
    with torch.no_grad():
        before, after = (each.model.eval()(torch.ones(1, 8)) for each in (first, Run(tmp_path, seed=1)))
    assert torch.equal(after, before)
    assert torch.equal(after, session.broadcast(after))


def test_a_quantised_weight_comes_back(tmp_path):
    first, second = (nn.ParameterList([nn.Parameter(packed(torch.rand(1)), requires_grad=False)]) for _ in range(2))
    Checkpoint(tmp_path, first).save(1)
    Checkpoint(tmp_path, second)
    assert torch.equal(second[0] + 0, first[0] + 0)
    with pytest.raises(poseidon.Error, match=r"but 0\.Holder is a Packed of torch\.float32"):
        Checkpoint(tmp_path / "other", first, Holder(packed(1)))


def test_a_stored_file_of_format_1_resumes(tmp_path):
    """It has one such step, from weights of 1."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [])
    folder = shutil.copytree(Path(__file__).parents[3] / "checkpoints/format1/torch", tmp_path / "saved")
    for _ in Checkpoint(folder, model, optimizer, scheduler).steps(2):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    assert (model.weight.tolist(), scheduler.get_last_lr()) == ([[-0.25, -0.25]], [0.25])


def test_a_count_of_epochs_keeps_the_global_step_apart(tmp_path, session):
    run = Run(tmp_path, seed=0)
    run.train(3)
    run.checkpoint.save(1)
    run.train(2)
    run.checkpoint.save(1)
    assert (Run(tmp_path, seed=0).checkpoint.step, session.global_step) == (1, 2)


def test_wrappers_and_buffers_that_grow_make_no_other_model(tmp_path):
    def observer():
        return torch.ao.quantization.PerChannelMinMaxObserver()

    checkpoint = Checkpoint(tmp_path, torch.compile(DataParallel(first := observer()), backend="eager"))
    first(torch.eye(3))
    checkpoint.save(1)
    Checkpoint(tmp_path, second := observer())
    assert second.max_val.tolist() == [1, 1, 1]


def test_the_last_save_counts_whatever_its_number(tmp_path):
    run = Run(tmp_path, seed=0)
    for step in (3, 8, 5):
        run.checkpoint.save(step)
    assert Run(tmp_path, seed=0).checkpoint.step == 5


def test_another_model_or_optimizer_is_refused_on_every_worker(tmp_path):
    Run(tmp_path, seed=0).train(1)
    with pytest.raises(poseidon.Error, match=r"'0.bias' is float32 \[300\] there, and float32 \[5\] here"):
        Run(tmp_path, seed=0, width=5)
    with pytest.raises(poseidon.Error, match="is Adam, MultiStepLR there, and SGD, MultiStepLR here"):
        Run(tmp_path, seed=0, optimizer=torch.optim.SGD)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_any_state_comes_back_as_it_was(tmp_path):
    tensors = [torch.tensor(True), torch.randn(3, 2, dtype=torch.complex64).T, torch.empty(0, 2)]
    tensors += [torch.ones(3, dtype=torch.bfloat16), torch.eye(2).to_sparse()]
    tensors[1] = poseidon.init().broadcast(tensors[1])
    plain = {1: (None, float("inf"), "é"), "1": {2, b"\xff"}, (1, 2): [True, 10**30]}
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([True, False]))
    Checkpoint(tmp_path, model, Holder([tensors, np.arange(3), plain])).save(1)
    model.mask.fill_(False)
    Checkpoint(tmp_path, model, holder := Holder(None))
    torch.testing.assert_close(holder.state[:2], [tensors, np.arange(3)], rtol=0, atol=0)
    assert (holder.state[2], model.mask.tolist()) == (plain, [True, False])
    with pytest.raises(poseidon.Error, match=r"but 0.Holder/hook is <built-in function print>"):
        Checkpoint(tmp_path / "other", model, Holder({"hook": print}))


def saved_steps(folder):
    """On the chief. A copy may come later."""
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*") if poseidon.init().is_chief)


def stored(name, tmp_path):
    return shutil.copytree(Path(__file__).parents[3] / "checkpoints/format2" / name, tmp_path / name)


def test_the_number_kept_can_be_set(tmp_path, session):
    list(Checkpoint(tmp_path, nn.Linear(1, 1), keep=4).steps(9, every_steps=1))
    assert saved_steps(tmp_path) == [6, 7, 8, 9] * session.is_chief
    with pytest.raises(poseidon.Error, match="keep is 0"):
        Checkpoint(tmp_path, nn.Linear(1, 1), keep=0)


@pytest.mark.parametrize("name", ["0.weight", "0.running_var", "1.bias", "0.Linear.weight"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_has_diverged_on_any_worker_is_never_saved(tmp_path, session, name, value):
    model, second = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1, dtype=torch.complex64)), nn.Linear(1, 1)
    checkpoint = Checkpoint(tmp_path, model, second)
    checkpoint.save(1)
    if session.rank == 2:
        (model.state_dict() | second.state_dict(prefix="0.Linear."))[name].fill_(value)
    with pytest.raises(
        poseidon.SaveFailed, match=f"step 5: training has diverged, and '{name}' is not finite on worker 2"
    ):
        list(checkpoint.steps(5, every_steps=1))
    assert (checkpoint.step, saved_steps(tmp_path)) == (1, [1] * session.is_chief)


def test_a_mask_and_an_unused_observer_are_no_divergence(tmp_path):
    model = nn.Sequential(torch.ao.quantization.MinMaxObserver())
    model.register_buffer("mask", torch.zeros(2))
    checkpoint = Checkpoint(tmp_path, model)
    model.mask[0] = -torch.inf
    checkpoint.save(1)
    assert Checkpoint(tmp_path, model).step == 1


def test_a_forked_child_does_not_keep_the_folder(tmp_path, session):
    checkpoint = Checkpoint(tmp_path, nn.Linear(1, 1))
    assert (tmp_path / ".lock").exists() == session.is_chief
    if (child := os.fork()) == 0:
        os._exit(any(os.path.realpath(each).endswith("/.lock") for each in Path("/proc/self/fd").iterdir()))
    assert os.waitpid(child, 0)[1] == 0
    del checkpoint
    assert not (tmp_path / ".lock").exists()


def test_another_runs_later_checkpoint_on_another_workers_host_is_not_passed_over(tmp_path, session):
    if session.rank == 1:
        tmp_path = stored("torch-2-workers", tmp_path)
    with pytest.raises(poseidon.Error, match=r"worker 1 .* has a checkpoint of step 1 .* not known to be of the same"):
        Checkpoint(tmp_path, nn.Linear(1, 1))


def own_state(rank):
    return {"place": 10 * rank, "shared": torch.ones(2), f"only {rank}": torch.full([rank + 1], float(rank))}


@pytest.mark.parametrize("is_stored", [False, True])
def test_each_worker_gets_its_own_state_back(tmp_path, session, is_stored):
    """The stored file is of format 2, and was saved as here."""
    model = nn.Linear(1, 1, bias=False)
    if is_stored:
        tmp_path = stored("torch-3-workers", tmp_path)
    else:
        nn.init.constant_(model.weight, session.rank)
        Checkpoint(tmp_path, model, Holder(own_state(session.rank))).save(1)
    nn.init.constant_(model.weight, -1)
    Checkpoint(tmp_path, model, holder := Holder(None))
    torch.testing.assert_close(holder.state, own_state(session.rank), rtol=0, atol=0)
    assert model.weight.item() == session.rank


@pytest.fixture
def process_group(tmp_path, session):
    path = bytes(session.broadcast(np.frombuffer(bytes(tmp_path / "group").ljust(500), np.uint8))).decode().strip()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", f"file://{path}", rank=session.rank, world_size=session.size)
    yield
    distributed.destroy_process_group()


def sharded():
    """Each step adds k + 1 to the momentum of parameter k."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.ParameterList(torch.zeros(1) for _ in range(4))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1, momentum=1)

    def step():
        optimizer.zero_grad()
        sum((k + 1) * each for k, each in enumerate(model)).backward()
        optimizer.step()
        return [each.item() for each in model]

    return model, optimizer, step


def test_a_sharded_optimizer_resumes_without_being_consolidated(tmp_path, process_group):
    for expected in ([-1, -2, -3, -4], [-3, -6, -9, -12]):
        model, optimizer, step = sharded()
        checkpoint = Checkpoint(tmp_path, model, optimizer)
        assert step() == expected
        checkpoint.save(checkpoint.step + 1)


def test_other_workers_share_out_an_optimizer_anew_but_refuse_a_place_in_the_data(tmp_path, process_group):
    """Two workers saved the stored file after one step, with `Holder(own_state(rank))` and `Holder("alike")`."""
    folder = stored("torch-2-workers", tmp_path)
    model, optimizer, step = sharded()
    own, alike = Holder("new"), Holder("new")
    with pytest.raises(poseidon.Error, match="on 3 workers: 2 saved it, and each had its own state of the Holder"):
        Checkpoint(folder, model, optimizer, own, alike)
    assert model[0].item() == 0
    Checkpoint(folder, model, optimizer, own, alike, may_restart=[own, alike])
    assert (step(), own.state, alike.state) == ([-3, -6, -9, -12], "new", "alike")


def test_a_save_in_the_background_has_the_state_as_it_was_and_reports_its_failure(tmp_path, session):
    model = nn.Linear(1000, 1000, bias=False)
    checkpoint = Checkpoint(tmp_path / "saved", model)
    nn.init.constant_(model.weight, 1)
    checkpoint.save(1, wait=False)
    nn.init.constant_(model.weight, 2)
    checkpoint.wait()
    if session.is_chief:
        assert load_file(tmp_path / "saved/step-000000001.safetensors")["weight"].unique().tolist() == [1]
        shutil.rmtree(tmp_path / "saved")
    checkpoint.save(2, wait=False)
    with pytest.raises(poseidon.SaveFailed, match="cannot save step 2"):
        checkpoint.wait()


def test_a_sampler_gives_the_last_few_samples_to_the_first_workers(session):
    sampler = ElasticSampler(range(7), batch_size=2, shuffle=False)
    first = session.global_step
    assert list(sampler) == [[session.rank, session.rank + 3], [6 if session.is_chief else 0]]
    assert (sampler.last_step - first, sampler.count(first + 1)) == (2, int(session.is_chief))
    with pytest.raises(poseidon.Error, match="`seed` is None there, and 0 here"):
        ElasticSampler(range(7), batch_size=2).load_state_dict(sampler.state_dict())
