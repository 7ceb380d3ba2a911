"""The runtime's promises, seen from outside a job."""

import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import JOB_ENVIRONMENT, processes_of

HOST = socket.gethostname()
TWO_SERVERS = {"POSEIDON_SERVERS": 2}


@pytest.fixture
def scenario(bin_dir):
    return bin_dir / "scenario"


def errors(result):
    return re.findall(r"^poseidon: error: (.*)$", result.stderr, re.MULTILINE)


def only_error(result):
    assert result.returncode != 0
    assert len(errors(result)) == 1, result.stderr
    return errors(result)[0]


def run_without_launcher(program, **variables):
    return subprocess.run(
        [program, "place"], env=os.environ | JOB_ENVIRONMENT | variables, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize(
    ("ranks", "env", "workers", "servers"),
    [(4, {}, 4, 0), (5, {"POSEIDON_SCHEME": "ps"}, 3, 2), (1, {}, 1, 0), (3, {"POSEIDON_SERVERS": 1}, 2, 1)],
)
def test_ranks_split_into_workers_and_servers(mpirun, scenario, ranks, env, workers, servers):
    result = mpirun(ranks, scenario, "place", env=env)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"worker {k} of {workers}, {servers} servers" for k in range(workers)]


def test_a_program_without_a_launcher_is_one_worker(scenario):
    assert run_without_launcher(scenario).stdout == "worker 0 of 1, 0 servers\n"


def test_distributed_false_trains_each_copy_alone(mpirun, scenario):
    result = mpirun(2, scenario, "place", env={"POSEIDON_DISTRIBUTED": "False", "POSEIDON_SCHEME": "ps"})
    assert (result.returncode, result.stdout) == (0, "worker 0 of 1, 0 servers\n" * 2), result.stderr


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"])
def test_a_launcher_that_mpi_does_not_confirm_is_an_error(scenario, variable):
    assert f"started 8 ranks ({variable}), but MPI sees 1" in only_error(
        run_without_launcher(scenario, **{variable: "8"})
    )


def test_settings_that_differ_show_both_sides(mpirun, scenario):
    result = mpirun(2, scenario, "place", ":", "-np", 1, "env", "POSEIDON_BLOCK_SIZE=1024", scenario, "place")
    assert only_error(result).endswith(
        f"the ranks differ in 'block_size': rank 0 on {HOST} has '4194304', and rank 2 on {HOST} has '1024'"
    )


def test_a_bad_setting_on_one_rank_ends_all(mpirun, scenario):
    result = mpirun(2, scenario, "place", ":", "-np", 1, "env", "POSEIDON_SCHEME=ring", scenario, "place")
    assert re.match("rank 2: .*POSEIDON_SCHEME", only_error(result))


def test_under_staleness_the_worker_that_stalls_is_named_and_not_the_server(mpirun, scenario):
    env = {"POSEIDON_STALENESS": 2, "POSEIDON_STALL_TIMEOUT": 8}
    error = only_error(mpirun(3, scenario, "stale_stall", env=env))
    assert error.startswith(f"worker 1 on {HOST} has kept worker 0 on {HOST} waiting for 8 s, for 'w' after its step 3")


def test_waiting_for_workers_that_still_train_is_no_stall(mpirun, scenario):
    env = {"POSEIDON_STALENESS": "unbounded", "POSEIDON_STALL_TIMEOUT": 8}
    result = mpirun(3, scenario, "stale_straggler", env=env)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "50 steps"), result.stderr


def test_ps_server_serves_another_program(mpirun, scenario, bin_dir):
    server = [":", "-np", 2, bin_dir / "ps_server"]
    result = mpirun(2, scenario, "random_delays", *server)
    assert result.returncode == 0, result.stderr
    assert "Plan for 2 workers and 2 servers" in result.stdout
    assert result.stdout.count("hash ") == 2
    assert "on a worker's rank" in only_error(mpirun(2, bin_dir / "ps_server"))


@pytest.mark.parametrize("scheme", ["ps", "allreduce", "sfb"])
def test_random_delays_never_change_the_weights(mpirun, scenario, scheme):
    env = {"POSEIDON_SCHEME": scheme, "POSEIDON_SERVERS": int(scheme == "ps"), "POSEIDON_BLOCK_SIZE": "100000"}
    output = "".join(mpirun(3 + env["POSEIDON_SERVERS"], scenario, "random_delays", env=env).stdout for _ in range(5))
    hashes = re.findall(r"^hash (\d+)$", output, re.MULTILINE)
    assert (len(hashes), len(set(hashes))) == (15, 1)


@pytest.mark.xdist_group("much_memory")
@pytest.mark.parametrize(("scheme", "ranks"), [("allreduce", 2), ("ps", 3)])
def test_a_tensor_of_more_than_2_gib(mpirun, scenario, scheme, ranks):
    result = mpirun(ranks, scenario, "huge_tensor", env={"POSEIDON_SCHEME": scheme})
    assert result.stdout.count(f"right {2**29 + 1}\n") == 2, result.stdout + result.stderr


def test_waiting_is_free(mpirun, scenario):
    def cpu_seconds(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    job = mpirun.start(4, scenario, "idle", env={"POSEIDON_SCHEME": "ps"})
    marks = {}
    for line in job.stdout:
        if line.strip() in ("asleep", "waiting", "done"):
            marks[line.strip()] = (time.monotonic(), {pid: cpu_seconds(pid) for pid in processes_of(job)})
    assert job.wait() == 0
    for (start, before), (end, after) in [(marks["asleep"], marks["waiting"]), (marks["waiting"], marks["done"])]:
        assert len(after) == 5
        assert max(after[pid] - before[pid] for pid in after) / (end - start) < 0.05


def test_drift_is_reported_and_mended(mpirun, scenario):
    result = mpirun(4, scenario, "drift", env=TWO_SERVERS)
    assert f"worker 1 on {HOST} differed from the chief in 1 of 2 parameters, first in 'fc.bias'" in result.stderr
    hashes = re.findall(r"^hash (\d+)$", result.stdout, re.MULTILINE)
    assert (len(hashes), len(set(hashes))) == (2, 1)


def test_an_error_on_every_worker_is_printed_once(mpirun, scenario):
    assert only_error(mpirun(5, scenario, "all_throw", env=TWO_SERVERS)).endswith(": no such file")


@pytest.mark.parametrize("name", ["throw", "throw_while_chief_sleeps"])
@pytest.mark.parametrize("scheme", ["ps", "sfb"])
def test_one_workers_exception_ends_the_job(mpirun, scenario, name, scheme):
    result = mpirun(4, scenario, name, env=TWO_SERVERS | {"POSEIDON_SCHEME": scheme})
    assert only_error(result) == f"worker 1 on {HOST}: the disk is on fire"


def test_a_program_that_catches_the_failure_has_time_to_save_and_the_job_has_failed(mpirun, scenario):
    result = mpirun(2, scenario, "catch_failure", env={"POSEIDON_SERVERS": 0})
    assert "caught: the disk is on fire" in result.stdout
    assert f"job failed: worker 1 on {HOST}: an exception ended it" in result.stdout
    assert result.returncode != 0


def test_a_cause_is_printed_even_if_the_exception_never_arrives(mpirun, scenario):
    job = mpirun.start(2, scenario, "throw_and_unwind_slowly")
    assert any(line.startswith(f"poseidon: error: worker 1 on {HOST}: an exception ended it") for line in job.stderr)


def test_a_rank_that_never_opens_a_session_ends_the_job(mpirun, scenario):
    result = mpirun(1, scenario, "place", ":", "-np", 1, "sleep", 1000, env={"POSEIDON_STALL_TIMEOUT": 2})
    assert "not every rank has opened a session after 2 s" in only_error(result)


def test_a_worker_that_exits_in_mid_training_ends_the_job(mpirun, scenario):
    """The worker's own status is 0, and the chief would sleep for an hour."""
    result = mpirun(4, scenario, "exit_while_chief_sleeps", env=TWO_SERVERS)
    assert "worker 1 has taken two steps" in result.stderr
    assert result.returncode == 1, result.stderr


def test_a_worker_that_finishes_early_is_named(mpirun, scenario):
    error = only_error(mpirun(4, scenario, "finish_early", env=TWO_SERVERS))
    assert f"worker 1 on {HOST} has finished, but worker 0 on {HOST} still needs it for 'fc.weight' in step 3" in error


def test_a_stalled_worker_is_named(mpirun, scenario):
    error = only_error(mpirun(4, scenario, "stall", env=TWO_SERVERS | {"POSEIDON_STALL_TIMEOUT": 12}))
    assert f"worker 1 on {HOST} has kept worker 0 on {HOST} waiting for 12 s, for 'fc.weight' in step 3" in error


def test_a_busy_worker_is_not_silent_and_the_summary_names_it(mpirun, scenario):
    result = mpirun(4, scenario, "slow", env=TWO_SERVERS | {"POSEIDON_TIMEOUT": 6})
    assert (result.returncode, errors(result)) == (0, [])
    assert f" for other workers: worker 1 on {HOST} " in result.stderr


def test_a_frozen_worker_is_named(mpirun, scenario):
    result = mpirun(4, scenario, "freeze_while_chief_is_late", env=TWO_SERVERS | {"POSEIDON_TIMEOUT": 6})
    assert result.returncode != 0
    assert errors(result)[0].startswith(f"worker 1 on {HOST} has been silent for 6 s")
    assert errors(result)[0].endswith(f"worker 0 on {HOST} was waiting for 'fc.weight' in step 3")


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [("stall", "STALL_TIMEOUT", "has kept worker"), ("freeze", "TIMEOUT", "has been silent for 12 s")],
)
def test_in_a_tree_a_late_or_frozen_worker_with_children_is_named(mpirun, scenario, name, setting, words):
    result = mpirun(10, scenario, name, env={f"POSEIDON_{setting}": 12})
    assert result.returncode != 0
    assert errors(result)[0].startswith(f"worker 1 on {HOST} {words}")
