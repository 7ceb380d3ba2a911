"""A job that is told to stop saves first, and one that fails is started again."""

import json
import os
import re
import shutil
import signal

import pytest
from trainer import MODEL, write_idx

from launcher.site import wait_until


def psd_worker(site, folder, *flags):
    (site.folder / "model.toml").write_text(MODEL)
    write_idx(site.folder / "data")
    return ["--", "psd_worker", "--model", "model.toml", "--data", "data", "--batch", 4, "--lr", 0.001,
            "--checkpoint_dir", folder, "--report", "report.json", *flags]  # fmt: skip


def report(site):
    return json.loads((site.folder / "report.json").read_text())


FOR_EVER = ["--max_steps", 10**9, "--checkpoint_steps", 20]


@pytest.mark.parametrize(("sent", "to_all"), [(signal.SIGTERM, True), (signal.SIGUSR1, True), (signal.SIGINT, False)])
def test_every_worker_stops_at_one_step_and_a_slow_save_completes(hosts, sent, to_all):
    site = hosts(2)
    config = site.config([0, 1, 1], [1], master_node="node1")
    job = site.start(*config, "--", "scenario", "save_slowly", through=["env", "--default-signal"]).wait_for("step 3")
    job.signal_all(sent) if to_all else job.launcher.send_signal(sent)
    job.wait_for("to stop and save").launcher.send_signal(signal.SIGTERM)  # As `timeout` and schedulers do.
    assert job.status == -sent, job
    steps = {re.search(r"saved step (\d+)", site.log(f"worker{worker}"))[1] for worker in range(3)}
    assert len(steps) == 1
    assert not re.search("error|warning", job.stderr), job
    assert job.last_line.startswith(f"psd_run: stopped by {sent.name}; Poseidon saved no checkpoint")
    job.assert_nothing_survives()


def test_a_second_ctrl_c_ends_it_at_once(here):
    job = here.start("-n", 2, "--grace", 3600, "--", "scenario", "save_for_ever", through=["env", "--default-signal"])
    job.wait_for("step 3").launcher.send_signal(signal.SIGINT)
    job.wait_for("to stop and save").launcher.send_signal(signal.SIGINT)
    assert job.status == -signal.SIGINT
    assert job.last_line.endswith("at once by a further Ctrl-C")
    job.assert_nothing_survives()


def test_the_grace_time_ends_and_a_stopped_job_is_not_restarted(here):
    job = here.start("-n", 2, "--grace", 1, "--max_restarts", 5, "--", "scenario", "save_for_ever")
    job.wait_for("step 3").launcher.terminate()
    assert job.status == -signal.SIGTERM
    assert job.last_line.endswith("no checkpoint saved, and the job had not ended 1 s later; --grace gives it longer")
    job.assert_nothing_survives()


def test_a_stopped_job_resumes_exactly_with_no_shared_disk(hosts):
    site = hosts(2)
    config, folder = site.config([1, 0], [0], scheme="sfb"), site.lab.private / "saved"
    job = site.start(*config, *psd_worker(site, folder, "--max_steps", 10**9, "--checkpoint_seconds", 0.05))
    job.wait_for("epoch").signal_all(signal.SIGTERM)
    assert job.status == -signal.SIGTERM
    step = int(re.fullmatch(r".*run it again to resume from step (\d+)", job.last_line)[1])
    original, copy = (site.lab.path(host, folder / f"step-{step:09}.safetensors") for host in (1, 0))
    assert copy.read_bytes() == original.read_bytes()
    assert not (site.folder / "report.json").exists()
    assert f"resumed from step {step} " in site.run(*config, *psd_worker(site, folder, "--max_steps", step + 9)).stdout
    resumed = report(site)
    site.run(*config, *psd_worker(site, "other", "--max_steps", step + 9))
    assert resumed["checksums"] == report(site)["checksums"]

    shutil.rmtree(original.parent)
    job = site.run(*config, *psd_worker(site, folder, "--max_steps", 1))
    assert f"step {step + 9} is gone from {folder}, so the job starts anew" in job.stderr
    assert [path.name for path in copy.parent.glob("step-*")] == ["step-000000001.safetensors"]
    assert (copy.parent / "earlier-copies" / copy.name).exists()


def test_a_signal_to_one_rank_saves_and_then_counts_as_a_failure(here):
    job = here.start("-n", 3, "--servers", 1, "--max_restarts", 1, *psd_worker(here, "saved", "--max_steps", 10**9))
    os.kill(job.wait_for("epoch").process("ps_server"), signal.SIGTERM)
    job.wait_for("resumed from step")
    step = re.search(r"stopped by SIGTERM to server 0 on \S+, and saved; .* from step (\d+)\n.*restart 1", job.stderr)[
        1
    ]
    assert f"resumed from step {step} " in job.stdout


def test_an_asynchronous_job_stops_and_saves_and_one_that_cannot_says_what_is_left(here):
    job = here.start("-n", 3, "--servers", 1, "--staleness", "unbounded", *psd_worker(here, "saved", *FOR_EVER))
    job.wait_for("epoch").launcher.send_signal(signal.SIGUSR1)
    assert job.status == -signal.SIGUSR1
    step = int(re.search(r"stopped after step (\d+)", job.stdout)[1])
    assert (here.folder / f"saved/step-{step:09}.safetensors").exists()

    job = here.start("-n", 2, *psd_worker(here, "saved", "--max_steps", 10**9)).wait_for("epoch")
    victim = job.process("psd_worker", "RANK=1")
    os.kill(victim, signal.SIGSTOP)
    job.launcher.terminate()
    job.wait_for("to stop and save")
    os.kill(victim, signal.SIGKILL)
    assert job.status == -signal.SIGTERM
    assert f"SIGTERM before it could save (the newest checkpoint is of step {step}), and worker 1 " in job.last_line, (
        job
    )


def test_restarts_are_counted_and_every_attempt_keeps_its_logs(here):
    script = here.script("train", "echo x >> attempts; echo attempt $(wc -l < attempts); exit 7")
    job = here.start("-n", 1, "--max_restarts", 2, "--", script)
    assert job.status == 7
    assert "restart 2 of at most 2; Poseidon has seen no checkpoint" in job.stderr
    logs = sorted(path.read_text() for path in here.folder.glob("poseidon_log_*/worker0.log"))
    assert logs == ["attempt 1\n", "attempt 2\n", "attempt 3\n"]


def lose_the_chief(site, folder, *flags):
    """Its host has the master and the only server too."""
    config = site.config([1, 0, 0], [1], master_node="node1", scheme="ps", timeout=8)
    job = site.start(*config, *flags, *psd_worker(site, folder, *FOR_EVER))
    wait_until(lambda: "has a checkpoint" in job.wait_for("epoch").__repr__(), job.__repr__)
    site.lab.cut(1)
    return job


def test_it_goes_on_without_the_chiefs_host_and_takes_it_back(hosts):
    site = hosts(2)
    job = lose_the_chief(site, "shared", "--max_restarts", 20, "--min_workers", 2)
    job.wait_for("going on without 10.77.0.11").wait_for("2 workers and 1 server on 1 host").wait_for("resumed from")
    site.lab.reconnect(1)
    wait_until(lambda: job.stdout.count("batch 4 x 3 workers") == 2, job.__repr__)
    job.launcher.terminate()
    assert job.status == -signal.SIGTERM
    job.assert_nothing_survives()


def test_a_job_that_has_lost_its_checkpoints_does_not_start_over(here):
    script = here.script("train", 'rm -rf saved; exec "$@"')
    job = here.start("-n", 1, "--max_restarts", 1, "--", script, *psd_worker(here, "saved", *FOR_EVER)[1:])
    wait_until(lambda: "has a checkpoint" in job.wait_for("epoch").__repr__(), job.__repr__)
    os.kill(job.process("psd_worker"), signal.SIGKILL)
    assert job.status == 1
    assert job.last_line.endswith("and it does not start over. Bring back a host that has one"), job


def test_too_few_workers_are_left(hosts):
    job = lose_the_chief(hosts(2), "shared", "--max_restarts", 1, "--min_workers", 3, "--stall_timeout", 15)
    assert job.status == 1
    assert job.last_line.endswith("That leaves 2 workers, and --min_workers is 3"), job


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_restarts", 1, "--min_workers", 3], "--min_workers is 3, but the job has 2 workers"),
        (["--max_restarts", "many"], "must be a whole number from 0"),
        (["--staleness", 2], "'staleness' needs a server"),
        (["--staleness", 2, "--servers", 1, "--scheme", "sfb"], "'scheme' cannot be sfb"),
    ],
)
def test_flags_that_cannot_work_are_refused(here, flags, message):
    assert message in here.refusal("-n", 2, *flags, "--", "true")
