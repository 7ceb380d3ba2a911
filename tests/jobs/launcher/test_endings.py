"""However a job ends, the last line gives the first cause, and no process is left."""

import os
import signal
import time

import pytest

from launcher.site import read_proc, wait_until

# So long that no test can be passing through a timeout.
PATIENT = {"timeout": 3600}
STUBBORN = """
trap '' TERM INT HUP
sleep 3600 &
(setsid sleep 3600 &)
exec scenario until_stopped
"""


@pytest.mark.parametrize(
    ("fate", "status", "cause"),
    [
        ("throw", 1, "worker 1 on node1: the disk is on fire"),
        ("fail", 1, "worker 1 on node1 (10.77.0.11) exited with status 1 after step 2"),
        ("die", 137, "worker 1 on node1 (10.77.0.11) was killed by SIGKILL after step 2"),
        ("exit", 1, "worker 1 on node1 (10.77.0.11) exited with status 0 after step 2, without closing its session"),
    ],
)
def test_worker_1_ends_while_the_chief_sleeps(hosts, fate, status, cause):
    site = hosts(3)
    job = site.start(*site.config([0, 1], [2], **PATIENT), "--", "scenario", f"{fate}_while_chief_sleeps")
    assert job.status == status, job
    assert job.last_line.startswith(f"psd_run: error: {cause}"), job
    assert "worker1.log on node1:\n  | worker 1 has taken two steps" in job.stderr, job
    job.assert_nothing_survives()


def test_a_server_is_killed(hosts):
    site = hosts(3)
    job = site.start(*site.config([0, 1], [2], scheme="ps", **PATIENT), "--", "scenario", "until_stopped")
    os.kill(job.wait_for("step 3").process("ps_server"), signal.SIGKILL)
    assert job.status == 137, job
    assert job.last_line.startswith("psd_run: error: server 0 on node2 (10.77.0.12) was killed by SIGKILL"), job
    job.assert_nothing_survives()


def test_a_rank_is_stopped(hosts):
    site = hosts(3)
    job = site.start(*site.config([0, 1], [2], timeout=8), "--", "scenario", "freeze")
    assert job.status == 1, job
    assert job.last_line.startswith("psd_run: error: worker 1 on node1 has been silent for 8 s"), job
    assert "worker1.log on node1" in job.stderr, job  # Not the log of the chief, which tells of it.
    job.assert_nothing_survives()


@pytest.mark.parametrize(
    ("host", "named"), [(1, "worker 1 on node1"), (2, "server 0 on node2"), (0, "worker 0 on node0")]
)
def test_a_cable_is_pulled(hosts, host, named):
    site = hosts(3)
    job = site.start(*site.config([0, 1], [2], timeout=8), "--", "scenario", "until_stopped").wait_for("step 3")
    site.lab.cut(host)
    assert job.status == 1, job
    # On a busy machine, psd_run can notice before the ranks do.
    assert job.last_line.startswith(f"psd_run: error: {named} ") or (host == 0 and "cut off" in job.last_line), job
    job.assert_nothing_survives()


def test_an_outage_shorter_than_the_timeout_ends_nothing(hosts):
    site = hosts(2)
    config = site.config([0, 1], [1], master_node="node1", timeout=11)
    job = site.start(*config, "--", "scenario", "until_stopped").wait_for("step 3")
    site.lab.cut(1)
    time.sleep(7)  # Left to itself, TCP tries again after 6 s, and then after 13.
    site.lab.reconnect(1)
    site.stop_training()
    assert "warning" not in job.succeeded().stderr, job


@pytest.mark.parametrize("command", [["scenario", "until_stopped"], ["bash", "-c", "echo step 3; sleep 3600"]])
def test_a_launcher_without_ranks_is_cut_off(hosts, command):
    site = hosts(3)
    job = site.start(*site.config([1, 2], master_node="node2", timeout=8), "--", *command).wait_for("step 3")
    wait_until(lambda: "step 3" in site.log("worker1"))
    site.lab.cut(0)
    assert job.status == 1, job
    assert job.last_line.endswith("are out of reach; this host may be the one that is cut off"), job
    job.assert_nothing_survives()


def test_a_host_is_lost_before_any_session_is_open(hosts):
    site = hosts(3)
    job = site.start(*site.config([1, 2], timeout=8), "--", "bash", "-c", "while sleep 0.1; do echo loading; done")
    job.wait_for("loading")
    wait_until(lambda: "worker 1 on node2: starting" in site.log("master"))
    site.lab.cut(2)
    assert job.status == 1, job
    assert job.last_line.startswith("psd_run: error: worker 1 on node2 (10.77.0.12) is out of reach"), job
    job.assert_nothing_survives()


def test_a_suspended_launcher_is_not_taken_for_lost(hosts):
    site = hosts(2)
    job = site.start(*site.config([0, 1], timeout=5), "--", "scenario", "until_stopped").wait_for("step 3")
    job.launcher.send_signal(signal.SIGSTOP)
    wait_until(lambda: "step 60" in site.log("worker1"))  # At least 11 s.
    assert "may be suspended" in site.run("--status").stdout
    job.launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: site.run("--status").stdout.count("training") == 2)  # The master has stayed.
    site.stop_training()
    job.succeeded()


def test_under_bare_mpirun_a_rank_that_is_cut_off_exits_by_itself(hosts):
    site = hosts(3)
    options = "--allow-run-as-root --bind-to none -x POSEIDON_TIMEOUT=8 -x POSEIDON_TEST_MARK --host node0,node1,node2"
    script = site.script("bare", f"exec $(command -v mpirun) {options} {site.programs}/scenario until_stopped")
    job = site.start(through=[script]).wait_for("step 3")
    site.lab.cut(1)
    job.wait_for("on node1 has been silent for 8 s")
    wait_until(lambda: ["scenario\n"] not in [read_proc(pid, "comm") for pid in job.processes()], job.__repr__)
    job.launcher.kill()  # mpirun itself waits for its daemon for as long as TCP does.


def test_servers_do_not_wait_for_a_command_that_opens_no_session(hosts):
    site = hosts(2)
    job = site.start(*site.config([0, 1], [0, 1], **PATIENT), "echo hello")
    assert job.status == 1, job
    assert "without opening a Poseidon session, so the servers had nothing to serve" in job.last_line
    assert site.log("worker1").startswith("hello")
    job.assert_nothing_survives()


def test_one_worker_opens_no_session(hosts):
    site = hosts(2)
    script = site.script("train", "[[ $POSEIDON_CLIENT_ID == 1 ]] || exec scenario place")
    job = site.start(*site.config([0, 1], **PATIENT), "--", script)
    assert job.status == 1, job
    assert "worker 1 on node1 (10.77.0.11) exited without opening a Poseidon session" in job.last_line, job
    job.assert_nothing_survives()


def test_a_worker_fails_before_it_opens_a_session(hosts):
    site = hosts(2)
    script = site.script("train", "[[ $POSEIDON_CLIENT_ID == 0 ]] && exec scenario place\necho no module >&2; exit 7")
    job = site.start(*site.config([0, 1], [1], **PATIENT), "--", script)
    assert job.status == 7, job
    assert job.stderr.endswith(
        "  | no module\npsd_run: error: worker 1 on node1 (10.77.0.11) exited with status 7\n"
    ), job
    job.assert_nothing_survives()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launcher_ends_stubborn_children_and_spares_another_job(hosts, sent):
    site = hosts(3)
    config = site.config([0, 1], [1], master_node="node2", **PATIENT)
    other = site.start(*config, "--", "scenario", "until_stopped")
    job = site.start(*config, "--grace", 1, "--", site.script("train", STUBBORN), through=["env", "--default-signal"])
    job.wait_for("step 3")
    assert [read_proc(pid, "comm") for pid in job.processes()].count(["sleep\n"]) == 4
    other.wait_for("step 3")
    job.launcher.send_signal(sent)
    assert job.status == -sent
    if sent != signal.SIGKILL:
        assert job.last_line.startswith(f"psd_run: error: stopped by {sent.name} with no checkpoint saved"), job
    wait_until(lambda: not job.processes(), job.__repr__)
    site.stop_training()
    other.succeeded().assert_nothing_survives()


def test_children_do_not_outlive_a_job_that_ends_well(hosts):
    site = hosts(2)
    site.stop_training()
    site.run(*site.config([0, 1], [1], **PATIENT), "--", site.script("train", STUBBORN)).assert_nothing_survives()


@pytest.mark.parametrize("victim", ["mpirun", "daemon", "front", "keeper"])
def test_one_of_the_launchers_own_processes_is_killed(hosts, victim):
    site = hosts(2)
    job = site.start(*site.config([0, 1], **PATIENT), "--", site.script("train", STUBBORN)).wait_for("step 3")
    pid = job.process("scenario", f"POSEIDON_CLIENT_ID={0 if victim == 'mpirun' else 1}")
    for _ in range({"keeper": 1, "front": 2}.get(victim, 3)):
        pid = int(read_proc(pid, "stat")[0].rsplit(")", 1)[1].split()[1])
    os.kill(pid, signal.SIGKILL)
    assert job.status > 0, job
    assert ("beside worker 1 on node1" if victim == "keeper" else "was ended from outside") in job.last_line, job
    job.assert_nothing_survives()
