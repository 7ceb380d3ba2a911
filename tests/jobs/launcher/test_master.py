"""The master of a running job."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest
from trainer import MODEL, write_idx

from launcher.site import read_proc, wait_until


@pytest.fixture
def job(here):
    return here.start("-n", 3, "--servers", 1, "--", "scenario", "until_stopped").wait_for("step 3")


def token_of(job):
    """As the job's own processes have it."""
    words = [word for pid in job.processes() for word in read_proc(pid, "environ")]
    return next(word.split("=")[1] for word in words if word.startswith("POSEIDON_TOKEN="))


def connect_to_master(job):
    return socket.create_connection(("127.0.0.1", int(re.search(r"127.0.0.1:(\d+)", job.stderr)[1])), 60)


def status_of(job, request):
    """None if the master hangs up."""
    with connect_to_master(job) as connection, contextlib.suppress(ConnectionError, IndexError):
        connection.sendall(request.encode())
        return int(connection.makefile().readline().split()[1])


def test_the_status_names_the_straggler_in_every_format(here, job):
    def settled():
        status = json.loads(here.run("--status=json").stdout)
        *workers, server = status["nodes"]
        is_whole = server["state"] == "serving" and all(node["waiting_ratio"] is not None for node in workers)
        is_whole = is_whole and all(node["step"] > 0 for node in workers)  # Each reports only once a second.
        return status if is_whole and status["straggler"] == 1 and workers[0]["waiting_ratio"] > 0.5 else None

    nodes = wait_until(settled)["nodes"]
    assert [(node["role"], node["index"], node["host"]) for node in nodes] == [
        (role, index, socket.gethostname())
        for role, index in [("worker", 0), ("worker", 1), ("worker", 2), ("server", 0)]
    ]
    assert nodes[0]["waiting_ratio"] > nodes[1]["waiting_ratio"]
    assert nodes[0]["waited_seconds"] > 0
    wait_until(lambda: re.search(r"\nworker +1 .* training +\d+ +[\d.]+ .* straggler\n", here.run("--status").stdout))
    metrics = here.run("--status=prometheus").stdout
    steps = re.search(
        rf'\nposeidon_steps_total{{role="worker",index="2",host="{socket.gethostname()}"}} (\d+)\n', metrics
    )
    assert int(steps[1]) >= nodes[2]["step"] > 0


def test_the_token_is_on_no_command_line_and_in_no_log(here):
    job = here.start("-n", 2, "--servers", 1, "env; scenario until_stopped").wait_for("step 3")
    token = token_of(job)
    assert re.fullmatch("[0-9a-f]{32}", token)
    assert not any(token in word for path in Path("/proc").glob("[0-9]*") for word in read_proc(path.name, "cmdline"))
    here.stop_training()
    job.succeeded()
    logs = [path.read_text() for path in here.folder.rglob("*.log")]
    assert len(logs) == 5
    assert not any(token in text for text in [job.stdout, job.stderr, *logs])
    assert token not in here.run("-n", 1, "--dry-run", env={"POSEIDON_TOKEN": token}).stdout


def masters_peak_kb(job):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.process('ps_master')}/status").read_text())[1])


def keeps_listening(job, opening, more):
    """Whether the master still takes a request that never ends after half a minute."""
    with connect_to_master(job) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(opening)
        for _ in range(300):
            connection.sendall(more)
            time.sleep(0.1)
        return True
    return False


def test_requests_without_the_token_or_out_of_bounds_are_refused(here, job):
    authorized = f"Authorization: Bearer {token_of(job)}\r\n"
    expected = {
        f"GET /metrics HTTP/1.1\r\n{authorized}\r\n": 200,
        "GET /metrics HTTP/1.1\r\n\r\n": 401,
        f"GET /status HTTP/1.1\r\n{authorized[:-3]}\r\n\r\n": 401,
        "POST /report?role=worker&index=0 HTTP/1.1\r\n\r\n": 401,
        f"POST /report?role=worker&index=0 HTTP/1.1\r\n{authorized}\r\n": 405,
        f"GET /nothing HTTP/1.1\r\n{authorized}\r\n": 404,
        f"DELETE /status HTTP/1.1\r\n{authorized}\r\n": 405,
        f"POST /report HTTP/1.1\r\n{authorized}Content-Length: 1000000000\r\n\r\n": 413,
        f"GET /status HTTP/1.1\r\n{authorized}Padding: {'x' * 7000}\r\n\r\n": 200,
        "GET /status HTTP/1.1\r\n": None,
        "hello\r\n\r\n": 400,
    }
    for _ in range(100):
        here.cleanup.enter_context(connect_to_master(job))
    assert "worker  2" in here.run("--status").stdout
    assert [status_of(job, request) for request in expected] == list(expected.values())
    assert status_of(job, f"GET /status HTTP/1.1\r\n{authorized}Padding: {'x' * 9000}\r\n\r\n") in (400, None)
    peak_kb = masters_peak_kb(job)
    assert not keeps_listening(job, b"GET /", b"x")
    assert not keeps_listening(job, b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", b"0" * 2**22)
    assert masters_peak_kb(job) < peak_kb + 8192
    here.stop_training()
    job.succeeded()


def test_another_account_needs_the_token(hosts):
    site = hosts(1)
    job = site.start("-n", 2, "--", "scenario", "until_stopped", env={"POSEIDON_TOKEN": "ours"}).wait_for("step 3")
    ask = ["--status", "--master_address", "tcp://127.0.0.1:5555"]
    assert site.start(*ask, as_user=True).wait_for("set POSEIDON_TOKEN").status == 2
    assert site.start(*ask, as_user=True, env={"POSEIDON_TOKEN": "theirs"}).wait_for("another token").status == 2
    assert "worker  1" in site.run(*ask, as_user=True, env={"POSEIDON_TOKEN": "ours"}).stdout
    assert job.launcher.poll() is None


def test_a_local_jobs_master_listens_where_it_is_told(hosts):
    site = hosts(1)
    job = site.run("-n", 1, "--master_address", "tcp://10.77.0.10:6000", "--", "true")
    assert "the master is at tcp://10.77.0.10:6000," in job.stderr
    assert "listening at tcp://10.77.0.10:6000," in site.log("master")


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_training_goes_on_without_the_master(here, job, sent):
    os.kill(job.process("ps_master"), sent)
    if sent == signal.SIGKILL:
        job.wait_for("warning: ps_master was killed by SIGKILL. Training goes on")
    assert here.start("--status").wait_for("does not answer").status == 2
    job.wait_for(f"step {job.stdout.count('step ') + 5}")
    here.stop_training()
    job.succeeded().assert_nothing_survives()


def test_auto_finds_a_slow_link_and_the_status_says_so(hosts):
    """An exact step would take a third of a second, and computes for some milliseconds."""
    site = hosts(2)
    site.lab.links.set_rate(2e6)
    (site.folder / "model.toml").write_text(MODEL)
    write_idx(site.folder / "data")
    command = "psd_worker --model model.toml --data data --use_sfb false --max_steps 1000000 --lr 0.001"
    job = site.start(*site.config([0, 1], compression="auto"), command).wait_for("Compression after step")
    wait_until(lambda: "compression: updates at" in site.run("--status").stdout, job.__repr__)
