"""psd_run's command forms, on this machine."""

import json
import os
import shlex
import signal
import sys
import time

import pytest

from launcher.site import wait_until

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), len(os.sched_getaffinity(0))]))"


def shown(site, worker):
    return json.loads(site.log(f"worker{worker}"))


def test_local_ranks_need_no_ssh(here):
    here.script("ssh", "touch ssh-was-run; exit 255")
    config = here.config(["localhost", "127.0.0.1"], ["localhost"], username="nobody-at-all", command="scenario place")
    job = here.run(*config, env={"PATH": f"{here.folder}:{here.path}"})
    assert job.stdout == "worker 0 of 2, 1 servers\n"
    assert here.log("worker1") == "worker 1 of 2, 1 servers\n"
    assert not (here.folder / "ssh-was-run").exists()


def test_six_ranks_run_whatever_the_count_of_cores(here):
    core = str(min(os.sched_getaffinity(0)))
    job = here.run("-n", 4, "--servers", 2, "--", "scenario", "place", through=["taskset", "-c", core])
    assert job.stdout == "worker 0 of 4, 2 servers\n"


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_share_the_cores_and_none_is_bound(here, workers):
    here.run("-n", workers, "--", sys.executable, "-c", SHOW)
    cores = len(os.sched_getaffinity(0))
    for worker in range(workers):
        _, variables, allowed = shown(here, worker)
        assert allowed == cores
        assert 1 <= int(variables["OMP_NUM_THREADS"]) <= max(cores // workers, 1)


def test_the_users_thread_count_and_mpirun_options_win(here):
    options = "--mca btl self,tcp -x 'GREETING=hello you'"
    here.run("-n", 2, "--mpirun_args", options, "--", sys.executable, "-c", SHOW, env={"OMP_NUM_THREADS": "7"})
    variables = shown(here, 1)[1]
    assert [variables[name] for name in ("OMP_NUM_THREADS", "OMPI_MCA_btl", "GREETING")] == [
        "7",
        "self,tcp",
        "hello you",
    ]


def test_the_quoted_form_appends_three_flags(here):
    job = here.run("-n", 2, f"{sys.executable} -c {shlex.quote(SHOW)} 'one word'")
    for worker in range(2):
        arguments, variables, _ = shown(here, worker)
        master = variables["POSEIDON_MASTER_ADDRESS"]
        assert arguments == ["one word", "--distributed=True", f"--master_address={master}", f"--client_id={worker}"]
        assert (variables["POSEIDON_DISTRIBUTED"], variables["POSEIDON_CLIENT_ID"]) == ("True", str(worker))
        assert f"the master is at {master}," in job.stderr
    assert "warning: no worker opened a Poseidon session" in job.last_line


@pytest.mark.parametrize(
    "flags",
    [
        ["-c", "a.toml", "-o", "out"],
        ["--cluster-config", "a.toml", "--out=out"],
        ["--cluster_config=a.toml", "--out", "out"],
    ],
)
def test_every_spelling_of_the_flags(here, flags):
    (here.folder / "a.toml").write_text('worker_nodes = ["localhost"]\ncommand = "scenario place"\n')
    assert here.run(*flags).stdout == "worker 0 of 1, 0 servers\n"
    assert len(list(here.folder.glob("out/poseidon_log_*/worker0.log"))) == 1


def test_help_and_version(here):
    assert "--cluster-config" in here.run("-h").stdout
    assert here.run("--version").stdout == "psd_run 0.1.0\n"
    assert list(here.folder.iterdir()) == []


def test_servers_take_the_settings_that_only_the_workers_were_given(here):
    job = here.run("-n", 2, "--servers", 1, "env POSEIDON_SCHEME=ps POSEIDON_BLOCK_SIZE=64KiB scenario random_delays")
    assert "fc.weight  [600, 600]  ps" in job.stdout


def test_the_chiefs_streams_stay_apart_and_whole(here):
    script = here.script("talk", 'seq 200000; seq 50000 >&2; printf "$1$V no end of line"')
    job = here.run("-n", 1, "-x", "V=\udcc3", "--", script, "\udcff")  # Neither byte is UTF-8.
    assert job.stdout == "".join(f"{line + 1}\n" for line in range(200000)) + "\ufffd\ufffd no end of line"
    assert job.stderr.splitlines()[1:] == [str(line + 1) for line in range(50000)]


def test_a_job_goes_on_when_nobody_reads_it(here):
    pipeline = here.script("pipeline", 'set -o pipefail; "$@" 2>&1 | head -n 1')
    here.run("-n", 1, "--", "seq", 200000, through=[pipeline])
    assert here.log("worker0").endswith("\n200000\n")


def test_a_tee_that_came_with_the_launcher_gets_its_last_words(here):
    through = here.script("teed", 'exec "$@" 2> >(tee errors >&2)')
    job = here.start("-n", 1, "--", "false", through=[through])
    assert job.status == 1
    job.assert_nothing_survives()
    assert (here.folder / "errors").read_text().endswith("exited with status 1\n")


def test_a_scripts_own_filter_gets_to_finish(here):
    script = here.script("train", "exec > >(sleep 0.05; exec cat) 2>&1; echo the reason; exit 3")
    job = here.start("-n", 1, "--", script)
    assert job.status == 3
    assert job.stdout == "the reason\n"
    assert "  | the reason\n" in job.stderr


def test_the_cause_of_a_failure_does_not_depend_on_the_output(here):
    script = here.script("train", "echo 'poseidon: error: only words'; exec psd_worker --absent 2>/dev/null")
    job = here.start("-n", 1, "--", script)
    assert job.status == 1
    assert job.last_line.startswith("psd_run: error: unknown argument '--absent'"), job


def test_a_signal_ends_a_job_whose_terminal_is_stuck(here, cleanup):
    terminal = os.openpty()
    for descriptor in terminal:
        cleanup.callback(os.close, descriptor)
    through = here.script("stuck", f'exec "$@" >{os.ttyname(terminal[1])} 2>&1')
    job = here.start("-n", 1, "--", "yes", through=[through])
    wait_until(lambda: sum(log.stat().st_size for log in here.folder.rglob("worker0.log")) > 200_000)
    job.launcher.terminate()
    assert job.status == -signal.SIGTERM
    job.assert_nothing_survives()


def test_a_job_ends_only_when_all_its_output_has_been_read(here):
    job = here.start(
        "-n",
        1,
        "--",
        here.script("talk", "kill -STOP $LAUNCHER; seq 200000"),
        through=[here.script("named", 'LAUNCHER=$$ exec "$@"')],
    )
    wait_until(lambda: any(log.stat().st_size > 100_000 for log in here.folder.rglob("worker0.log")))
    time.sleep(2)
    assert job.process("psd_run", "OMPI_COMM_WORLD_RANK=0")
    job.launcher.send_signal(signal.SIGCONT)
    assert job.succeeded().stdout.count("\n") == 200000


def test_closed_standard_streams(here):
    here.run("-n", 1, "--", "echo", "hello", through=[here.script("closed", 'exec "$@" <&- >&- 2>&-')])
    assert here.log("worker0") == "hello\n"


def test_the_dry_run_prints_a_command_and_does_nothing(here):
    config = here.config(["a.invalid", "b.invalid", "a.invalid"], ["b.invalid"], pem_file="key.pem", username="me")
    hostfile, command = here.run(*config, "--dry-run", "--", "python", "train.py").stdout.split("\n# command\n")
    assert hostfile.splitlines()[1:] == ["a.invalid", "b.invalid", "a.invalid", "b.invalid"]
    words = shlex.split(command.replace("\\\n", ""))
    assert "POSEIDON_ROLES=worker,worker,worker,ps" in words
    assert words[words.index("-np") + 1] == "4"
    assert f"-l me -i {here.folder}/key.pem" in words[words.index("plm_rsh_args") + 1]
    assert [path.name for path in here.folder.iterdir()] == ["config.json"]


def test_the_dry_run_takes_4096_hosts(here):
    names = [f"node{host}.invalid" for host in range(4096)]
    lines = here.run(*here.config(names, names), "--dry-run").stdout.splitlines()
    assert lines[1:8193] == names + names
