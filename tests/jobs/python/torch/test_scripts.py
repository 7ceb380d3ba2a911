"""Whole PyTorch scripts, as users start them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[4]
SCRIPTS = Path(__file__).with_name("scripts")

# One at a time, or importing PyTorch in so many processes would starve the tests beside them.
pytestmark = pytest.mark.xdist_group("torch")


def test_a_ddp_script_gets_ddps_result_with_one_import_changed_or_with_none(hosts):
    site = hosts(2)
    script = (SCRIPTS / "ddp.py").read_text()
    ddp = "from torch.nn.parallel import DistributedDataParallel as DDP"
    (site.folder / "old.py").write_text(script)
    (site.folder / "new.py").write_text(script.replace(ddp, "from poseidon.torch import DataParallel as DDP"))
    old = site.run(*site.config([1, 0, 1]), "--", "python", "old.py")
    new = site.run(*site.config([1, 0, 1], [0]), "--", "python", "new.py")
    shell_script = site.script("run.sh", "PYTHONPATH=. python -m old")
    replaced = site.run(*site.config([1, 0, 1], [0]), "--replace_ddp", "--", shell_script)
    expected = json.loads(old.stdout.splitlines()[-1])
    for job in (new, replaced):
        assert "Plan for 3 workers and 1 server" in job.stdout
        found = json.loads(job.stdout.splitlines()[-1])
        assert found["places"] == [[0, 0, 2], [1, 0, 1], [2, 1, 2]]
        assert list(found["state"]) == list(expected["state"])
        for name, value in expected["state"].items():
            assert abs(found["state"][name] - value) < 1e-4 * max(abs(value), 1), name


def test_loaders_children_and_a_long_evaluation_leave_training_alone(here):
    job = here.run("-n", 2, "--servers", 1, "--timeout", 10, "--", "python", SCRIPTS / "loaders.py")
    assert job.stdout.splitlines()[-3:] == ["fork: 2 children of worker 0", "spawn: 2 children of worker 0", "equal"]


def test_uneven_data_without_join_gets_the_remedy(here):
    code = """
import os, sys, torch
from poseidon.torch import DataParallel
assert not {"tensorflow", "keras"} & set(sys.modules)
model = DataParallel(torch.nn.Linear(2, 2))
for _ in range(3 - int(os.environ["RANK"])):
    model(torch.ones(2)).sum().backward()
"""
    job = here.start("-n", 2, "--", "python", "-c", code)
    assert job.status == 1
    assert re.search("worker 1 on .* has finished, but worker 0 .* the gradients of step 3", job.last_line), job
    assert "train under `with model.join():`" in job.stderr


def test_a_process_group_that_is_not_the_job_is_refused(mpirun, tmp_path):
    code = f"""
import os, torch
from poseidon.torch import DataParallel
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
torch.distributed.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
DataParallel(torch.nn.Linear(2, 2))
"""
    result = mpirun(2, sys.executable, "-c", code, env={"GLOO_SOCKET_IFNAME": "lo", "POSEIDON_SERVERS": 1})
    assert result.returncode != 0
    assert "torch.distributed has 2 processes, but Poseidon has 1 worker." in result.stderr


def test_the_classifier_learns(here):
    # Its training set is the test set here, which is a sixth of the size.
    data = Path("/usr/share/datasets/fashion-mnist")
    for file in data.glob("t10k-*"):
        for part in ("t10k", "train"):
            shutil.copy(file, here.folder / file.name.replace("t10k", part))
    job = here.run("-n", 2, f"python {ROOT}/examples/fashion_mnist.py --data . --epochs 1")
    assert float(re.search(r"test accuracy ([\d.]+)%", job.stdout)[1]) > 75


def test_the_recommender_learns_alone():
    command = [sys.executable, ROOT / "examples/recommender.py", "--sparse", "--steps", "40"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.1


def test_a_lone_workers_profile_has_its_sparse_rows_and_its_allgathers(tmp_path):
    code = """
import torch, poseidon
from poseidon.torch import DataParallel
poseidon.init(trace="t.json")
model = DataParallel(torch.nn.Sequential(torch.nn.Embedding(100, 4, sparse=True), torch.nn.Linear(4, 1)))
for _ in range(4):
    model.zero_grad()
    model(torch.arange(10)).sum().backward()
    poseidon.init().allgather(torch.zeros(6))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    profile = json.loads((tmp_path / "t.json").read_text())["profile"]
    table = profile["layers"][0]
    assert (table["shape"], table["factors"], table["rows"]) == ([100, 4], "sparse", 10)
    assert profile["gathered_bytes"] == 6 * 4


def test_the_benchmark_agrees_with_ddp_and_predicts_from_a_lone_worker(root, bench, tmp_path):
    (row,) = bench("steps")
    assert row["Poseidon MB"] < row["DDP MB"] / 10
    least_ms = row["Poseidon MB"] * 8 / 10  # For those bytes to cross 10 Gbit/s.
    assert 0 < least_ms < row["predicted ms"]
    assert ">no exchange" in (tmp_path / "steps.svg").read_text()


def test_a_resized_job_uses_each_sample_once_and_has_one_processs_weights(here):
    def task(index):
        tasks = ["--tasks", 2, "--task_index", index, "--meet", "meeting", "--min_workers", 1]
        return here.start(*tasks, "--", "python", SCRIPTS / "resized.py", env={"OMP_NUM_THREADS": "1"})

    chief = task(0).wait_for("waiting at step 4")
    second = task(1)
    chief.wait_for("saving, to go on with task 1").wait_for("waiting at step 12")
    second.launcher.terminate()
    assert chief.succeeded().stdout.endswith("as one process, with batches of [3, 6, 6, 3]\n")
    assert "the combined batch changes from 3 to 6" in chief.stdout
    assert (here.folder / "starts").read_text().split() == ["1", "2", "2", "1"]
