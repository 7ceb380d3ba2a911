"""Hosts and tasks that join and leave a running job. `./dev bench soak` mixes these events at random."""

import json
import os
import re
import signal

import pytest

from bench.elastic.replay import BATCH, check_weights, newest_checkpoint, write_problem
from bench.sites import BenchError
from launcher.site import wait_until

TOKEN = {"POSEIDON_TOKEN": "0123456789abcdef"}


def trainer(site, folder, *flags):
    problem = write_problem(site.folder)
    return ["--", "psd_worker", *problem, "--batch", BATCH, "--max_steps", 10**9, "--checkpoint_dir", folder, *flags]


def slow_hosts(hosts, count):
    """The link sets the pace, so that the job leaves the cores to other tests."""
    site = hosts(count)
    site.lab.links.set_rate(1e7, burst_bytes=16_000)
    return site


def wait_for_steps(job, workers, attempts):
    """Until it trains in that attempt."""

    def trains():
        assert job.launcher.poll() is None, job
        parts = re.split(r"batch \d+ x (\d+) workers?\n", job.stdout)
        return len(parts) > 2 * attempts and int(parts[-2]) == workers and "loss" in parts[-1]

    wait_until(trains, job.__repr__)


def assert_no_step_is_repeated(*jobs):
    output = "".join(job.stdout for job in jobs)
    stops, resumes = (re.findall(rf"{word} step (\d+)", output) for word in ("stopped after", "resumed from"))
    assert resumes
    assert sorted(stops, key=int)[:-1] == sorted(resumes, key=int), jobs


def assert_right_weights(site, folder, hosts):
    newest = newest_checkpoint(site.lab.path(host, folder) for host in hosts)
    return [batch for _, batch in check_weights([site.programs / "psd_worker", *write_problem(site.folder)], newest)]


def test_hosts_come_late_are_added_and_are_dropped_and_no_disk_is_shared(hosts):
    site = slow_hosts(hosts, 4)
    folder = site.lab.private / "saved"
    site.lab.run(0, "ip", "route", "add", "unreachable", site.lab.addresses[2])
    job = site.start(*site.config([1, 0, 2]), "--min_workers", 2, *trainer(site, folder))
    wait_for_steps(job, workers=2, attempts=1)
    assert "warning: going on without 10.77.0.12: cannot log in" in job.stderr
    (outsider,) = json.loads(site.run("--status=json").stdout)["outside"]
    assert (outsider["name"], outsider["state"]) == ("10.77.0.12", "absent")
    token = site.run("--status=token").stdout.strip()
    master = re.search(r"tcp://[\d.:]+", job.stderr)[0]
    for flags, options, refusal in [
        (["--drop_host", "node1"], {}, "the job would have 1 worker, which is too few"),
        (["--drop_host", "node9"], {}, 'the job has no host "node9"'),
        (["--add_host=-oProxyCommand=x"], {}, "host"),
        (["--add_host", "node3"], {"as_user": True}, "no job of yours is running"),
        (
            ["--add_host", "node3", "--master_address", master],
            {"host": 1, "env": {"POSEIDON_TOKEN": token}},
            "only the",
        ),
    ]:
        request = site.start(*flags, **options)
        assert (request.status, refusal in request.stderr) == (2, True), request

    site.lab.run(0, "ip", "route", "del", "unreachable", site.lab.addresses[2])
    assert site.run("--add_host", "10.77.0.12,node3").stdout.endswith("and has 4 workers\n")
    wait_for_steps(job, workers=4, attempts=2)
    # The chief's host leaves, and so does the one that has the copies.
    site.run("--drop_host", "node1", "--drop_host", "node0")
    wait_for_steps(job, workers=2, attempts=3)
    assert not site.lab.programs(1)
    resizes = job.stderr.count("psd_run: resize ")
    assert f"poseidon_resizes_total {resizes}\n" in site.run("--status=prometheus", "--master_address", master).stdout

    job.launcher.terminate()
    assert job.status == -signal.SIGTERM
    assert "restart" not in job.stderr
    assert "the combined batch changes from 16 to 8" in job.stdout
    assert_no_step_is_repeated(job)
    assert assert_right_weights(site, folder, range(4))[-2:] == [16, 8]
    job.assert_nothing_survives()


def test_the_chiefs_host_is_cut_off_for_good_and_the_job_finishes_from_the_copy(hosts):
    site = slow_hosts(hosts, 3)
    folder = site.lab.private / "saved"
    script = site.script("train", '[[ $WORLD_SIZE == 3 ]] || set -- "$@" --max_steps $(cat last); exec "$@"')
    _, *command = trainer(site, folder, "--checkpoint_steps", 10, "--report", "report.json")
    config = site.config([1, 2, 0], master_node="node1", timeout=8)
    job = site.start(*config, "--min_workers", 2, "--max_restarts", 1, "--", script, *command)
    wait_until(lambda: list(site.lab.path(2, folder).glob("step-*")), job.__repr__)
    site.lab.cut(1)
    job.wait_for("has been silent")
    last = int(newest_checkpoint([site.lab.path(2, folder)]).stem[5:]) + 30
    (site.folder / "last").write_text(str(last))
    assert f"resumed from step {last - 30} " in job.succeeded().stdout
    assert json.loads((site.folder / "report.json").read_text())["steps"] == last
    assert assert_right_weights(site, folder, [2]) == [12, 8]


@pytest.mark.parametrize(("meet", "flags"), [("meeting", []), ("tcp://node0:2222", ["--staleness", 2])])
def test_tasks_join_and_leave_and_so_does_the_chief_task(hosts, meet, flags):
    site = slow_hosts(hosts, 3)
    folder = site.lab.private / "saved"

    def start(index, *chiefs):
        tasks = ["--tasks", 3, "--task_index", index, "--meet", meet, "--servers", 0]
        return site.start(*tasks, *chiefs, *trainer(site, folder), host=index, env=TOKEN)

    first, second = start(0, "--min_workers", 2, *flags), start(1)
    wait_for_steps(first, workers=2, attempts=1)
    third = start(2)
    wait_for_steps(first, workers=3, attempts=2)
    first.launcher.terminate()
    assert first.status == -signal.SIGTERM
    wait_until(lambda: "leads the job" in second.stderr + third.stderr, second.__repr__)
    chief, other = (second, third) if "leads the job" in second.stderr else (third, second)
    wait_for_steps(chief, workers=2, attempts=1)
    again = start(0, "--min_workers", 2, *flags)
    wait_for_steps(chief, workers=3, attempts=2)
    other.launcher.terminate()
    assert other.status == -signal.SIGTERM
    assert other.last_line.endswith("this task has left the job, which goes on")
    wait_for_steps(chief, workers=2, attempts=3)
    assert "resize 4: from 3 to 2 workers" in chief.stderr
    assert ("2 workers and 1 server" in chief.stderr) == bool(flags)

    again.launcher.send_signal(signal.SIGUSR1)
    assert (chief.status, again.status) == (-signal.SIGUSR1, -signal.SIGUSR1)
    assert_no_step_is_repeated(first, chief)
    if not flags:
        assert assert_right_weights(site, folder, range(3)) == [8, 12, 8, 12, 8]
    for job in (first, second, third, again):
        job.assert_nothing_survives()


def test_tasks_go_on_without_a_chief_that_is_cut_off_and_it_gives_up_its_own_job_when_it_is_back(hosts):
    site = slow_hosts(hosts, 3)
    tasks = ["--tasks", 3, "--meet", "tcp://node0:2222", "--servers", 0, "--min_workers", 1, "--max_restarts", 5]
    command = ["--timeout", 8, *trainer(site, site.lab.private / "saved", "--checkpoint_steps", 10)]
    others = [site.start(*tasks, "--task_index", k, *command, host=k, env=TOKEN).wait_for("waiting") for k in (1, 2)]
    first = site.start(*tasks, "--task_index", 0, *command, env=TOKEN)
    wait_until(lambda: "x 3 workers" in first.stdout and list(site.lab.path(1, site.lab.private).glob("saved/step-*")))
    site.lab.cut(0)
    chief = wait_until(
        lambda: next((job for job in others if "leads the job from" in job.stderr), None), others.__repr__
    )
    chief.wait_for("resumed from")
    first.wait_for("from 3 to 1 worker")
    site.lab.reconnect(0)
    chief.wait_for("from 2 to 3 workers")
    assert "waiting to be taken in" in first.stderr


def terminal(site, index, *command):
    return site.start("--tasks", 3, "--task_index", index, "--meet", "m", "--servers", 0, "--min_workers", 1, *command)


def test_a_job_that_cannot_resume_is_not_restarted_and_says_why(here):
    chief = terminal(here, 0, "--", "scenario", "until_stopped").wait_for("step 3")
    late = terminal(here, 1, "--", "scenario", "until_stopped")
    late.wait_for("task 1 must wait: the job cannot resume with other hosts, since it keeps no checkpoints")
    table = here.run("--status").stdout
    assert re.search("waiting: task 1: the job cannot resume.*\nabsent: task 2\n", table), table
    here.stop_training()
    assert chief.succeeded().stdout.count("step 3\n") == 1
    late.succeeded()


def test_a_newcomer_that_fails_costs_no_restart(hosts):
    site = slow_hosts(hosts, 3)
    script = site.script("train", '[[ $(hostname) == node2 ]] && exit 7; exec "$@"')
    job = site.start(*site.config([0, 1]), "--", script, *trainer(site, "saved")[1:])
    wait_for_steps(job, workers=2, attempts=1)
    site.start("--add_host", "node2")
    job.wait_for("going on without node2, with which the job has failed to start")
    wait_for_steps(job, workers=2, attempts=2)
    reason = wait_until(lambda: re.search("waiting: node2: (.*)", site.run("--status").stdout))[1]
    assert "worker 2 on node2 exited with status 7" in reason
    site.run("--drop_host", "node2")
    assert job.launcher.poll() is None


def test_a_host_whose_ranks_get_sigterm_leaves_and_is_taken_in_again(hosts):
    site = slow_hosts(hosts, 3)
    job = site.start(*site.config([0, 1, 2]), "--min_workers", 2, *trainer(site, "saved"))
    wait_for_steps(job, workers=3, attempts=1)
    os.kill(next(pid for pid, name in site.lab.programs(1).items() if name == "psd_worker"), signal.SIGTERM)
    job.wait_for("resize 1: from 3 to 2 workers").wait_for("resize 2: from 2 to 3 workers")
    assert "error" not in job.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--add_host", "a"], "no job of yours is running"),
        (["--add_host", ","], "--add_host names no host"),
        (["--add_host", "a", "--drop_host", "b"], "each goes alone"),
        (["--drop_host", "a", "--", "true"], "each goes alone"),
    ],
)
def test_a_request_that_cannot_work_is_refused(here, flags, message):
    assert message in here.refusal(*flags)


def test_the_check_of_the_weights_notices_a_resize_that_is_one_step_late(here):
    command = [here.programs / "psd_worker", *write_problem(here.folder)]
    for batch, steps in ((4, 100), (8, 3000)):
        here.run(
            *command[1:], "--batch", batch, "--max_steps", steps, "--checkpoint_dir", "saved", program="psd_worker"
        )
    checkpoint = newest_checkpoint([here.folder / "saved"])
    assert check_weights(command, checkpoint) == [[0, 4], [100, 8]]
    checkpoint.write_bytes(checkpoint.read_bytes().replace(b"[100,8]", b"[101,8]"))
    with pytest.raises(BenchError, match="the weights are off"):
        check_weights(command, checkpoint)


def test_a_host_is_not_dropped_if_the_job_fails_before_it_has_handed_its_checkpoint_on(hosts):
    site = slow_hosts(hosts, 2)
    command = trainer(site, site.lab.private / "saved", "--checkpoint_steps", 10)
    job = site.start(*site.config([1, 0], timeout=3600), "--max_restarts", 1, *command)
    wait_until(lambda: "has a checkpoint" in repr(job.wait_for("loss")), job.__repr__)
    victim = job.process("psd_worker", "RANK=1")
    os.kill(victim, signal.SIGSTOP)
    request = site.start("--drop_host", "node1")
    job.wait_for("saving, to go on without")
    os.kill(victim, signal.SIGKILL)
    assert (request.status, "stays: the job needs its checkpoint" in request.stderr) == (2, True), request
    wait_for_steps(job, workers=2, attempts=2)
