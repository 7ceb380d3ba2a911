"""Tasks that start separately, with no ssh."""

import json
import re
import signal
import socket
import time

import pytest
from trainer import MODEL, write_idx

from launcher.site import wait_until

TOKEN = {"POSEIDON_TOKEN": "0123456789abcdef"}
NO_SSH = ["DenyUsers *"]
TFJOB = {"master": ["node0:2222"], "ps": ["node3:2222"], "worker": ["node1:2222", "node2:2222"]}
TASKS = [("master", 0), ("worker", 0), ("worker", 1), ("ps", 0)]


def tf_config(kind, index, cluster=TFJOB):
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}, "environment": "cloud"})
    }


def start_task(site, host, *arguments, env=TOKEN):
    return site.start(*arguments, host=host, env=tf_config(*TASKS[host]) | env)


def psd_worker(site, *flags):
    (site.folder / "model.toml").write_text(MODEL)
    write_idx(site.folder / "data")
    return ["--", "psd_worker", "--model", "model.toml", "--data", "data", "--lr", 0.001, *flags]


def terminal(site, index, *arguments, tasks=3, **options):
    return site.start("--tasks", tasks, "--task_index", index, "--meet", "meeting", *arguments, **options)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 0, 1]])
def test_the_tfjob_trains_in_any_order(hosts, order):
    site = hosts(4, *NO_SSH)
    command, jobs = psd_worker(site, "--max_steps", 5, "--scheme", "ps", "--report", "report.json"), {}
    for host in order:
        jobs[host] = start_task(site, host, *command)
        if host != order[-1]:
            jobs[host].wait_for("waiting for")
    assert [job.status for job in jobs.values()] == [0] * 4, jobs
    report = json.loads((site.folder / "report.json").read_text())
    assert (report["workers"], report["servers"], len(set(report["checksums"]))) == (3, 1, 1)
    assert (
        "waiting for " + ("worker 0, worker 1, ps 0" if order[0] == 0 else "the chief, master 0")
        in jobs[order[0]].stderr
    )
    assert ["test accuracy" in jobs[host].stdout for host in range(4)] == [True, False, False, False]
    for job in jobs.values():
        job.assert_nothing_survives()


@pytest.mark.parametrize(("victim", "cause"), [(2, "worker 1 on node2 has gone"), (0, "the chief has gone")])
def test_killing_one_task_ends_the_others(hosts, victim, cause):
    site = hosts(4, *NO_SSH)
    jobs = [start_task(site, host, "--timeout", 3600, "--", "scenario", "until_stopped") for host in range(4)]
    jobs[0].wait_for("step 3")
    jobs[victim].launcher.kill()
    for job in jobs[:victim] + jobs[victim + 1 :]:
        assert job.status > 0
        assert cause in job.last_line, job
    for job in jobs:
        job.assert_nothing_survives()


def test_a_wrong_token_neither_joins_nor_runs_anything(hosts):
    site = hosts(2, *NO_SSH)
    cluster, command = {"worker": ["node0:2222", "node1:2222"]}, ["--", "sh", "-c", "hostname >> ran"]

    def start(index, token):
        return site.start(*command, host=index, env=tf_config("worker", index, cluster) | token)

    assert "make one with `openssl rand -hex 16`" in site.refusal(*command, env=tf_config("worker", 0, cluster))
    chief, stranger = start(0, TOKEN), start(1, {"POSEIDON_TOKEN": "other"})
    assert stranger.status == 2
    assert "has another token" in stranger.last_line
    chief.wait_for("a caller from 10.77.0.11 has another token")
    assert not (site.folder / "ran").exists()
    start(1, TOKEN).succeeded()
    chief.succeeded()
    assert sorted((site.folder / "ran").read_text().split()) == ["node0", "node1"]


def test_a_chief_without_the_token_gets_nothing_run_and_never_sees_it(here):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        job = here.start("--tasks", 2, "--task_index", 1, "--meet", address, "--", "true", env=TOKEN)
        with server.accept()[0] as line:
            heard = line.recv(1 << 16)
            line.sendall(b'@poseidon {"id": 1, "run": "touch ran"}\n')
            assert job.status == 2
    assert "has another token" in job.last_line
    assert not (here.folder / "ran").exists()
    assert heard.startswith(b"\x16\x03")  # A TLS handshake.
    assert TOKEN["POSEIDON_TOKEN"].encode() not in heard


def test_a_name_that_resolves_late_and_the_flags_of_the_lists(hosts):
    site = hosts(3, *NO_SSH)
    lists = ["--worker_hosts=late.test:2222,node1:2222", "--ps_hosts=node2:2222"]
    places = [("worker", 0), ("worker", 1), ("ps", 0)]
    jobs = [
        site.start(
            *lists, f"--job_name={name}", f"--task_index={index}", "--", "scenario", "place", host=host, env=TOKEN
        )
        for host, (name, index) in enumerate(places)
    ]
    jobs[1].wait_for("the name late.test does not resolve")
    time.sleep(10)
    with (site.lab.folder / "hosts").open("a") as file:
        file.write("10.77.0.10 late.test\n")
    assert [job.succeeded().stdout for job in jobs] == [f"worker {k} of 2, 1 servers\n" for k in (0, 1)] + [""]


def test_tasks_on_two_machines_with_one_hostname_are_refused(hosts):
    site = hosts(2, *NO_SSH)
    site.lab.run(1, "hostname", "node0")
    for job in [terminal(site, k, "--", "true", tasks=2, host=k, env=TOKEN) for k in range(2)]:
        assert job.status == 2
        assert "has the same hostname as" in job.last_line


def test_past_the_deadline_all_say_who_is_missing(here):
    second = terminal(here, 1, "--", "true", tasks=4).wait_for("waiting for the chief, task 0")
    for job in (terminal(here, 0, "--stall_timeout", 10, "--", "true", tasks=4), second):
        assert job.status == 2
        assert job.last_line == "psd_run: error: task 2, task 3 did not come in 10 s ('stall_timeout')"
    assert (
        "the chief, task 0, did not come"
        in terminal(here, 1, "--stall_timeout", 1, "--", "true").wait_for("error").stderr
    )


def test_terminals_run_their_own_commands_in_their_own_places(here):
    script = here.script("train", 'echo "$1 $MINE $LOCAL_RANK $TMPDIR"; exec scenario place')
    roles = ["--roles", "ps,worker,worker"]
    jobs = [terminal(here, k, *roles, "--", script, f"task{k}", env={"MINE": f"own{k}"}) for k in (2, 0, 1)]
    top = here.folder.parent
    assert [job.succeeded().stdout for job in jobs] == [
        f"task2 own2 1 {top}\nworker 1 of 2, 1 servers\n",
        "",
        f"task1 own1 0 {top}\nworker 0 of 2, 1 servers\n",
    ]
    assert not list((here.folder / "meeting").iterdir())


def test_twins_and_tasks_of_another_job_are_refused(here):
    jobs = [terminal(here, index, "--", "scenario", "place") for index in (0, 1)]
    jobs[1].wait_for("waiting for task 2")
    for index in (0, 1):
        twin = terminal(here, index, "--", "true")
        assert twin.status == 2
        assert f"task {index} has joined already" in twin.last_line
    assert "the chief's job has 3 tasks" in terminal(here, 3, "--", "true", tasks=4).wait_for("error").stderr
    jobs.append(terminal(here, 2, "--", "scenario", "place"))
    assert [job.succeeded().stdout for job in jobs] == [f"worker {k} of 3, 0 servers\n" for k in range(3)]


def test_tasks_meet_by_a_folder_that_an_earlier_job_has_left_and_a_signal_to_one_saves(hosts):
    site = hosts(2, *NO_SSH)
    site.lab.run(1, "hostname", "node1.example.test")
    earlier = terminal(site, 0, "--", "true", env=TOKEN).wait_for("waiting for")
    earlier.launcher.kill()
    command = ["--servers", 0, *psd_worker(site, "--checkpoint_dir", "saved", "--max_steps", 10**9)]
    jobs = [terminal(site, index, *command, host=index - 1, env=TOKEN) for index in (1, 2)]
    jobs[0].wait_for("Connection refused")
    chief = terminal(site, 0, *command, host=1, env=TOKEN).wait_for("epoch")
    jobs[0].launcher.terminate()
    assert [job.status for job in (chief, *jobs)] == [-signal.SIGTERM, -signal.SIGTERM, 128 + signal.SIGTERM]
    step = int(re.search(r"resume from step (\d+)", jobs[1].last_line)[1])
    assert (site.folder / f"saved/step-{step:09}.safetensors").exists()

    for sent in (signal.SIGTERM, signal.SIGINT):
        options = {"env": TOKEN, "through": ["env", "--default-signal"]}
        jobs = [terminal(site, index, *command, host=index % 2, **options) for index in range(3)]
        jobs[0].wait_for("epoch").signal_all(sent)
        assert [job.status for job in jobs] == [-sent] * 3, jobs
        step, earlier_step = int(re.search(r"and saved; .* from step (\d+)", jobs[2].last_line)[1]), step
        assert step > earlier_step


def test_all_exit_with_the_jobs_status_after_its_restarts(here):
    script = here.script("train", "echo attempt; [[ $RANK == 1 ]] && exit 7; sleep 3600")
    jobs = [terminal(here, k, "--servers", 0, "--max_restarts", 1, "--", script, tasks=2) for k in (0, 1)]
    assert [job.status for job in jobs] == [7, 7]
    assert jobs[1].stdout == 2 * "attempt\n"
    assert "worker 1 on" in jobs[1].last_line


def test_a_restart_waits_for_a_task_that_has_died(here):
    command = ["--servers", 0, "--max_restarts", 1, "--", "scenario", "until_stopped"]
    chief, first = (terminal(here, k, *command, tasks=2) for k in (0, 1))
    first.wait_for("step 3").launcher.kill()
    wait_until(lambda: "waiting for task 1" in chief.stderr.partition("restart 1")[2], chief.__repr__)
    here.stop_training()
    terminal(here, 1, *command, tasks=2).succeeded()
    chief.succeeded()


def test_a_task_shows_all_of_a_long_output_and_the_chief_names_its_log(here):
    script = here.script("train", "[[ $RANK == 1 ]] || exec sleep 3600; seq 2000000; exit 7")
    chief, other = (terminal(here, k, "--servers", 0, "-o", f"logs{k}", "--", script, tasks=2) for k in (0, 1))
    assert (chief.status, other.status, other.stdout.count("\n")) == (7, 7, 2000000)
    assert f"the last lines of {next(here.folder.glob('logs1/*/worker1.log'))} " in chief.stderr


@pytest.mark.parametrize("chief", ["master", "chief", None])
def test_tf_config_has_one_chief_and_the_evaluator_is_no_worker(here, chief):
    cluster = {"ps": ["c:1"], "worker": ["a:1", "b:1"], "evaluator": ["e:1"]} | ({chief: ["d:1"]} if chief else {})
    (here.folder / "task.json").write_text(tf_config(chief or "worker", 0, cluster)["TF_CONFIG"])
    plan = here.run("--tf_config", "task.json", "--dry-run").stdout
    assert f"POSEIDON_ROLES={'worker,' * (3 if chief else 2)}ps " in plan
    assert plan.splitlines()[1:3] == [socket.gethostname(), f"poseidon-worker-{0 if chief else 1}"]
    job = here.run("--", "scenario", "place", env=tf_config("evaluator", 0, cluster))
    assert job.stdout == "worker 0 of 1, 0 servers\n"


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (tf_config("worker", 2), [], "TF_CONFIG: this task is worker 2, but the cluster has 2 of that type"),
        (tf_config("worker", "one"), [], "the task's index is"),
        (tf_config("wroker", 0), [], "is no type of task"),
        (tf_config("chief", 0, TFJOB | {"chief": ["a:1"]}), [], "2 tasks as chief or master"),
        (tf_config("worker", 0, {"worker": ["a"]}), [], "is not HOST:PORT"),
        (tf_config("worker", 0, {"worker": {"0": "a:1"}}), [], "must list all its tasks' addresses"),
        ({"TF_CONFIG": "{'cluster'"}, [], "TF_CONFIG: parse error at line 1"),
        (tf_config("worker", 0), ["--servers", 2], "'servers' says otherwise"),
        ({}, ["--tasks", 2, "--task_index", 2, "--meet", "m"], "there are 2 tasks, counted from 0"),
        ({"_CONDOR_JOB_AD": "ad"}, ["--tasks", 2, "--task_index", 0, "--meet", "m"], "there is no token"),
        ({"POSEIDON_TOKEN": "read-" + 32 * "0"}, ["--tasks", 2, "--task_index", 0, "--meet", "m"], "can only read"),
        ({}, ["--task_index", 0], "go together"),
        ({}, ["-n", 2, "--hostfile", "hosts"], "the hosts are given twice"),
    ],
)
def test_a_bad_description_is_named(here, env, flags, message):
    assert message in here.refusal(*flags, "--", "true", env=env)


def test_an_mpijobs_hostfile(hosts):
    site = hosts(3)
    (site.folder / "hostfile").write_text("node1 slots=2\r\n\r\nnode2  max_slots=2  # The last.\r\n")
    env = {"OMPI_MCA_orte_default_hostfile": "hostfile", "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10"}
    assert "POSEIDON_ROLES=worker,worker,worker,worker " in site.run("--dry-run", "--", "train", env=env).stdout
    assert "POSEIDON_ROLES=worker,ps,worker,ps " in site.run("--dry-run", env=env).stdout
    assert site.run("--scheme", "ps", "--", "scenario", "place", env=env).stdout == "worker 0 of 2, 2 servers\n"
    assert re.findall(r"server +\d +(\S+)", site.log("master").split("with this table")[1]) == ["node1", "node2"]
