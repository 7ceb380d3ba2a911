"""psd_worker's checkpoints: a resume is exact, and nothing that was saved is ever lost."""

import json
import re
import shutil
import signal
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from trainer import MODEL, NAMES, assert_close, write_idx

SAVING = ["--batch", 8, "--checkpoint_dir", "saved"]


def name_of(step):
    return f"step-{step:09}.safetensors"


def files(trainer):
    return {path.name: path.read_bytes() for path in (trainer.folder / "saved").iterdir()}


def assert_equal(weights, reference):
    assert_close(weights, reference, tolerance=0)


def rewrite(path, **changes):
    """Writes the file anew from docs/checkpoints.md alone, with those changes to its metadata."""
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert metadata.keys() == {"crc32", "poseidon_checkpoint", "step", "facts", "notes", "plans", "origin"}
    header, offset = {"__metadata__": {"crc32": ""} | metadata | changes}, 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": "F32",
            "shape": values.shape,
            "data_offsets": [offset, offset := offset + values.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    rest = text[34:] + b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text[:26] + b"%08x" % zlib.crc32(rest) + rest)


@pytest.mark.parametrize("scheme", ["sfb", "ps"])
def test_a_resumed_job_equals_the_uninterrupted_one_bit_for_bit(trainer, scheme):
    flags = [*SAVING, "--epochs", 3, "--schedule", "cosine", "--scheme", scheme, "--servers", 1]
    _, reference = trainer(*flags, "--checkpoint_steps", 8, ranks=4)
    assert sorted(files(trainer)) == [name_of(8), name_of(15)]
    (trainer.folder / "saved" / name_of(15)).unlink()
    report, weights = trainer(*flags, ranks=4)
    assert "resumed from step 8 " in trainer.output
    assert (report["steps"], sum(report["trained_samples"])) == (15, 103 - 3 * 24 + 103)
    assert_equal(weights, reference)


def test_a_stored_file_of_format_1_resumes(trainer):
    layers = ['"max_pool"\nkernel = 4', '"flatten"', '"linear"\noutputs = 10']
    (trainer.folder / "model.toml").write_text("".join(f"[[layer]]\ntype = {layer}\n" for layer in layers))
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format1/psd_worker", trainer.folder / "saved")
    _, weights = trainer(*SAVING, "--max_steps", 10)
    assert "resumed from step 5 " in trainer.output
    assert_close(weights, trainer("--batch", 8, "--max_steps", 10)[1])


def test_the_plan_is_reused_on_the_same_cluster_only(trainer):
    trainer(*SAVING, "--max_steps", 2, "--servers", 1, ranks=3)
    path = trainer.folder / "saved" / name_of(2)
    with safe_open(path, "numpy") as file:
        plans = json.loads(file.metadata()["plans"])
    (plan,) = plans["models"].values()
    plan["schemes"] = ["ps", "allreduce", "ps", "ps", "allreduce", "ps", "sfb", "allreduce"]
    rewrite(path, plans=json.dumps(plans))
    report, _ = trainer(*SAVING, "--max_steps", 3, "--servers", 1, ranks=3)
    assert [layer["scheme"] for layer in report["layers"]] == plan["schemes"]
    report, _ = trainer(*SAVING, "--max_steps", 4, "--servers", 0, ranks=2)
    assert "as in the checkpoint" not in trainer.output


def test_a_resume_with_other_counts_keeps_its_place_in_the_data(trainer):
    _, reference = trainer("--batch", 24, "--epochs", 2)
    trainer(*SAVING, "--max_steps", 3, "--servers", 2, ranks=5)
    shutil.copytree(trainer.folder / "saved", trainer.folder / "copy")
    _, weights = trainer("--batch", 12, "--checkpoint_dir", "copy", "--epochs", 2, "--servers", 0, ranks=2)
    assert_close(weights, reference)
    report, _ = trainer(*SAVING, "--epochs", 2)
    assert (report["steps"], report["trained_samples"]) == (3 + 4 + 13, [2 * 103 - 3 * 24])


def test_a_finished_job_only_tests_and_the_file_has_pytorchs_names(trainer):
    _, reference = trainer(*SAVING, "--max_steps", 4)
    before = files(trainer)
    report, weights = trainer(*SAVING, "--max_steps", 4)
    assert (report["trained_samples"], files(trainer)) == ([0], before)
    assert_equal(weights, reference)
    with safe_open(trainer.folder / "saved" / name_of(4), "numpy") as file:
        assert_equal({name: file.get_tensor(name) for name in NAMES}, reference)
        assert np.any(file.get_tensor("state/velocity/0.weight"))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-9] + 9 * b"\xff"])
def test_a_damaged_newest_file_is_reported_and_the_one_before_is_used(trainer, damage):
    _, reference = trainer(*SAVING, "--max_steps", 9, "--checkpoint_steps", 4)
    newest = trainer.folder / "saved" / name_of(9)
    newest.write_bytes(damage(newest.read_bytes()))
    (trainer.folder / "saved/.partial-step-000000001.safetensors-0").write_text("what a killed job has left")
    _, weights = trainer(*SAVING, "--max_steps", 9)
    assert f"{newest} is damaged" in trainer.output
    assert "resumed from step 8 " in trainer.output
    assert_equal(weights, reference)
    assert sorted(files(trainer)) == [name_of(8), name_of(9), name_of(9) + ".damaged"]


def test_a_link_to_nothing_counts_as_damage_and_more_can_be_kept(trainer):
    trainer(*SAVING, "--max_steps", 5, "--checkpoint_steps", 1, "--checkpoint_keep", 3)
    assert sorted(files(trainer)) == [name_of(3), name_of(4), name_of(5)]
    (trainer.folder / "saved" / name_of(6)).symlink_to("nowhere")
    trainer(*SAVING, "--max_steps", 2)
    assert f"{name_of(6)} is damaged: it is a link" in trainer.output
    assert "the checkpoint is of step 5, past --max_steps 2" in trainer.output


def test_a_second_job_is_refused_until_the_first_is_killed(trainer):
    argv = [*trainer.command, *map(str, SAVING), "--max_steps", "1000000000", "--lr", "0.001"]
    with subprocess.Popen(argv, cwd=trainer.folder, env=trainer.environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            next(line for line in job.stdout if line.startswith("epoch"))
            trainer.refuses(f"another job (process {job.pid} on ", *SAVING, "--max_steps", 1)
        finally:
            job.kill()
    trainer(*SAVING, "--max_steps", 1)
    assert ".lock" not in files(trainer)


def with_model(old, new):
    return lambda trainer: (trainer.folder / "model.toml").write_text(MODEL.replace(old, new, 1))


def spoil_all(trainer):
    for path in (trainer.folder / "saved").iterdir():
        path.write_text("nothing")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_model("300", "301"), "'5.bias' is float32 [300] there, and float32 [301] here"),
        (with_model('"relu"', '"max_pool"\nkernel = 1'), "layer 1 is relu there, and max_pool"),
        (lambda it: write_idx(it.folder / "data", seed=2), "the training set is 103 images with checksum"),
        (lambda it: rewrite(it.folder / "saved" / name_of(2), poseidon_checkpoint="3"), "has version 3"),
        (spoil_all, "every checkpoint in"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_and_left_alone(trainer, change, message):
    trainer(*SAVING, "--max_steps", 2, "--checkpoint_steps", 1)
    change(trainer)
    before = files(trainer)
    trainer.refuses(message, *SAVING, "--max_steps", 4, "--servers", 0, ranks=2)
    assert files(trainer) == before


def test_a_folder_that_cannot_be_written_is_refused_before_training(trainer):
    assert "epoch" not in trainer.refuses("Not a directory", "--checkpoint_dir", "model.toml/saved").stdout
    trainer.refuses("--checkpoint_steps needs --checkpoint_dir", "--checkpoint_steps", 5)


def test_a_full_disk_loses_nothing(trainer, root):
    trainer(*SAVING, "--max_steps", 2, "--checkpoint_steps", 1)
    before = files(trainer)
    room = sum(map(len, before.values())) * 5 // 4
    script = f"""mkdir small; mount -t tmpfs -o size={room} tmpfs small; cp saved/* small; rm saved/*
        "$@" --checkpoint_dir small; status=$?; cp -a small/. saved; exit $status"""
    trainer.command = ["unshare", "--mount", "sh", "-c", script, "sh", *trainer.command]
    job = trainer.run("--batch", 8, "--max_steps", 5, "--checkpoint_steps", 2, "--save", "weights.safetensors")
    assert job.returncode == 1
    assert "warning: cannot save step 4" in job.stderr
    assert "error: cannot save step 5" in job.stderr
    assert "No space left on device" in job.stderr
    assert files(trainer) == before
    assert (trainer.folder / "weights.safetensors").exists()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_alone_a_signal_saves(trainer, sent):
    argv = [*trainer.command, *map(str, SAVING), "--max_steps", "1000000000", "--lr", "0.001"]
    with subprocess.Popen(argv, cwd=trainer.folder, env=trainer.environment, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("epoch"))
        # No thread that computes may run a handler.
        blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{job.pid}/status").read_text())[1]
        job.send_signal(sent)
        step = int(job.stdout.read().split("stopped after step ")[1].split(",")[0])
    assert int(blocked, 16) >> (sent - 1) & 1
    assert job.returncode == 128 + sent
    assert name_of(step) in files(trainer)


@pytest.mark.parametrize("staleness", [2, "unbounded"])
def test_asynchronous_workers_share_out_the_epochs_resume_and_end_equal(trainer, staleness):
    flags = [*SAVING, "--staleness", staleness, "--servers", 2, "--checkpoint_steps", 10, "--lr", 0.01]
    first, _ = trainer(*flags, "--max_steps", 20, ranks=5)
    report, _ = trainer(*flags, "--epochs", 30, ranks=5)
    assert (first["steps"], report["steps"]) == (20, 30 * 13)
    assert sum(first["trained_samples"] + report["trained_samples"]) == 30 * 103
    assert len(set(report["checksums"])) == 1
    assert report["test_accuracy"] >= 0.8
    with safe_open(trainer.folder / "saved" / name_of(30 * 13), "numpy") as file:
        own = [name for name in file.keys() if name.startswith("worker/")]  # noqa: SIM118
    assert own
    assert all("/state/velocity/" in name for name in own)
    if staleness == 2:  # Without staleness, the workers must have the same velocities, or they would drift apart.
        report, _ = trainer(*SAVING, "--max_steps", 30 * 13 + 1, "--servers", 0, ranks=3)
        assert len(set(report["checksums"])) == 1


def test_an_asynchronous_update_is_the_optimizers_divided_by_the_workers(trainer):
    _, reference = trainer("--batch", 8, "--max_steps", 1, "--lr", 0.25)
    _, weights = trainer("--batch", 8, "--max_steps", 1, "--lr", 0.5, "--staleness", 1, ranks=4)
    assert_close(weights, reference)
