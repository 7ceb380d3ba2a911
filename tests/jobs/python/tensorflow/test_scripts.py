"""TensorFlow's scripts as users start them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[4]
EXAMPLE = ROOT / "examples" / "cifar10_train.py"

pytestmark = pytest.mark.xdist_group("tensorflow")


def test_the_example_trains_on_two_hosts_and_only_the_chief_writes(hosts):
    site = hosts(2)
    site.lab.links.set_rate(1e9)
    command = f"python {EXAMPLE} --max_steps 30 --batch_size 32 --train_dir {site.lab.private}/out"
    job = site.run(*site.config([0, 1], [0, 1], compression=8), "-o", "logs", command)
    assert "so this trains on Fashion-MNIST" in job.stdout
    assert "Plan for 2 workers and 2 servers" in job.stdout
    assert "4 bits a value" in job.stdout
    assert float(re.search(r"test accuracy ([\d.]+)%", job.stdout)[1]) > 55
    chiefs, others = (site.lab.path(host, site.lab.private / "out") for host in (0, 1))
    assert not others.exists()
    assert (chiefs / "ckpt-30.index").exists()
    (events,) = chiefs.glob("events.out.tfevents.*")
    assert b"test accuracy" in events.read_bytes()


def test_the_example_reads_cifars_files_alone_and_leaves_a_profile(tmp_path):
    """The label says which plane is bright, so the planes must be read as planes."""
    folder = tmp_path / "cifar10_data" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    labels = np.arange(90) % 3
    planes = np.repeat(200 * np.eye(3)[labels], 32 * 32, axis=1)
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        np.column_stack([labels, planes]).astype(np.uint8).tofile(folder / f"{name}.bin")
    command = [sys.executable, EXAMPLE, "--max_steps", "10", "--batch_size", "16"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, env=os.environ | {"POSEIDON_TRACE": "t.json"})
    layers = json.loads((tmp_path / "t.json").read_text())["profile"]["layers"]
    assert {layer["rows"] for layer in layers if "factors" in layer} == {16}
    assert "Fashion" not in output
    assert output.endswith("test accuracy 100.0%\n")


def test_uneven_data_in_a_loop_gets_the_remedy_and_pytorch_is_not_imported(here):
    """Before that, a model that was loaded ahead of the import trains with the others, and a new one does not."""
    code = """
import os, pickle, sys, keras, tensorflow as tf
new = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
new.compile(keras.optimizers.SGD(0.25), "mse", run_eagerly=True)
loaded = pickle.loads(pickle.dumps(new))
from poseidon.tensorflow import DistributedOptimizer
x = tf.fill((1, 1), float(os.environ["RANK"]))
for model, expected in ((loaded, 0.75), (new, 1 - x / 2)):
    model.fit(x, 0 * x, verbose=0)
    assert model.get_weights()[0] == expected
optimizer, weight = DistributedOptimizer(keras.optimizers.SGD()), tf.Variable([1.0])
assert "torch" not in sys.modules
step = tf.function(lambda: optimizer.apply([weight * 1], [weight]))
for _ in range(3 - int(os.environ["RANK"])):
    step()
"""
    job = here.start("-n", 2, "--", "python", "-c", code)
    assert job.status == 1
    assert re.search("worker 1 on .* has finished, but worker 0 .* a step of DistributedOptimizer", job.last_line), job
    assert "give all the same number of steps" in here.log("worker0")


def test_the_benchmark_agrees_with_tensorflows_strategy(root, bench):
    """The suite fails unless the two end with one loss."""
    (row,) = bench("tensorflow")
    assert (row["link"], row["model"]) == ("1 Gbit/s", "784-64-64-10")
    assert 0 < row["times as fast"] == row["mirrored ms"] / row["Poseidon ms"]
