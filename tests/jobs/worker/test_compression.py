"""psd_worker with `compression`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from trainer import assert_close

FLAGS = ["--batch", 16, "--servers", 0, "--use_sfb", "false", "--max_steps", 24, "--lr", 0.005]


def distance(a, b):
    return np.sqrt(sum(np.sum((a[name] - b[name]) ** 2) for name in a))


@pytest.mark.parametrize(
    ("ratio", "words"), [(8, "gradients at 4 bits"), (32, "updates at 1 bit"), (96, "updates at 1 bit, every 3 steps")]
)
def test_it_stays_near_the_exact_run_and_resumes_as_the_same_run(trainer, ratio, words):
    _, start = trainer("--max_steps", 0)
    _, exact = trainer(*FLAGS, "--batch", 48, "--max_steps", 24)
    flags = [*FLAGS, "--compression", ratio]
    report, weights = trainer(*flags, ranks=3)
    assert report["compression"] == words
    assert len(set(report["checksums"])) == 1
    assert 0 < distance(weights, exact) < 0.25 * distance(start, exact)
    (layer,) = (each for each in report["layers"] if each["name"] == "5.weight")
    assert layer["bytes_per_step"] < 1.3 * weights["5.weight"].nbytes * 4 / 3 / ratio

    flags += ["--checkpoint_dir", "saved"]
    assert_close(trainer(*flags, "--checkpoint_steps", 13, ranks=3)[1], weights, tolerance=0)
    last = trainer.folder / "saved" / "step-000000024.safetensors"
    last.unlink()
    assert_close(trainer(*flags, ranks=3)[1], weights, tolerance=0)
    assert "resumed from step 13 " in trainer.output
    last.unlink()
    assert distance(trainer(*flags, "--batch", 24, ranks=2)[1], exact) < 0.25 * distance(start, exact)


def test_a_stored_file_resumes_with_the_updates_that_had_not_been_sent(trainer):
    """It is from step 6 of two workers, and those updates are a third of the way."""
    layers = ['"flatten"', '"linear"\noutputs = 36', '"linear"\noutputs = 10']
    (trainer.folder / "model.toml").write_text("".join(f"[[layer]]\ntype = {layer}\n" for layer in layers))
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format2/psd_worker-updates", trainer.folder / "saved")
    _, weights = trainer(*FLAGS, "--max_steps", 7, "--compression", 32, "--checkpoint_dir", "saved", ranks=2)
    assert "resumed from step 6 " in trainer.output
    _, start = trainer("--max_steps", 0)
    _, exact = trainer(*FLAGS, "--batch", 32, "--max_steps", 7)
    assert distance(weights, exact) < 0.15 * distance(start, exact)


def test_workers_that_save_by_the_clock_save_at_one_step(trainer):
    flags = ["--compression", 32, "--checkpoint_dir", "saved", "--checkpoint_seconds", 0.001]
    trainer(*FLAGS, *flags, ranks=2)
    assert len(list((trainer.folder / "saved").glob("step-*"))) == 2


@pytest.mark.parametrize("flags", [["--staleness", 1], ["--scheme", "ps"]])
def test_it_does_not_go_with_traffic_to_the_servers(trainer, flags):
    trainer.refuses("'compression' works among the workers", "--compression", "auto", "--servers", 1, *flags, ranks=3)
