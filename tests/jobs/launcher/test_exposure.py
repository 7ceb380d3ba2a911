"""What a job shows to the network, and to the other accounts of its hosts."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from launcher.site import read_proc, wait_until

TOKEN = "5ec2e7" * 5
STORE = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
# It says what it was given, opens a port of its own, and then trains.
WORKER = """
import os, socket, subprocess
own = socket.create_server(("", 7000 + int(os.environ["RANK"])))
print(*(os.environ.get(name) for name in ("HF_TOKEN", "WANDB_PROJECT", "POSEIDON_TOKEN")), flush=True)
subprocess.run(["scenario", "until_stopped"], check=True)
"""
CAPTURE = """
import socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))  # Every protocol.
wire.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)  # SO_RCVBUFFORCE, so that no packet is dropped.
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        packet, (interface, *_) = wire.recvfrom(1 << 17)
        if interface != "lo":
            file.write(packet)
"""


def capture(site, host):
    """Records what the test host sends and gets over its networks. Returns a function that gives all so far."""
    path = site.folder / "capture"
    recorder = subprocess.Popen([*site.lab.enter(host, site.folder), sys.executable, "-c", CAPTURE, path])
    site.cleanup.enter_context(recorder)
    site.cleanup.callback(recorder.kill)
    wait_until(path.exists)

    def captured():
        mark = os.urandom(8).hex()
        site.lab.run(host, "bash", "-c", f"echo {mark} >/dev/udp/{site.lab.addresses[host - 1]}/9")
        return wait_until(lambda: mark.encode() in (traffic := path.read_bytes()) and traffic)

    return captured


def sockets(site, host):
    """Open MPI 5's mpirun calls itself prterun."""
    return site.lab.run(host, "ss", "-Hltnp").replace('"prterun"', '"mpirun"')


def listeners(site, host):
    """The addresses at which each of the job's programs listens, apart from the script's own port."""
    found = {}
    for address, port, program in re.findall(r'(\S+):(\d+) .*\(\("([^"]+)"', sockets(site, host)):
        if program != "sshd" and not port.startswith("700"):
            found.setdefault(program, set()).add(re.sub(r"^\[(::ffff:)?|\]$", "", address))
    return found


def answers(site, host, address, port):
    call = f"timeout 2 bash -c 'exec 3<>/dev/tcp/{address}/{port}' 2>/dev/null && echo yes; true"
    return site.lab.run(host, "sh", "-c", call) == "yes\n"


def is_served(site, host, address, port):
    """Whether PyTorch's store there gives back a number that it is sent, after the word with which a client opens."""
    ping = r"\x00\xce\xf7\x85\x3c\x0dping"
    call = f"exec 3<>/dev/tcp/{address}/{port}; printf '{ping}' >&3; head -c 4 <&3"
    return (
        site.lab.run(host, "sh", "-c", 'timeout "$0" bash -c "$1" 2>/dev/null; true', str(2 if host else 60), call)
        == "ping"
    )


def ask_for_metrics(site, host, address, token):
    """As the documented curl does. Returns the HTTP status."""
    request = rf"GET /metrics HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n"
    call = f"exec 3<>/dev/tcp/{address}/5555; printf '{request}' >&3; head -n 1 <&3"
    return int(site.lab.run(host, "bash", "-c", call).split()[1])


def test_a_job_on_one_machine_listens_only_on_loopback(hosts):
    """It lacks root's powers over the network, so a newer kernel lets it filter no packets."""
    site = hosts(2)
    own_store = "; store = d.TCPStore('localhost', 7005 + d.get_rank(), is_master=True)"
    script = ["--", sys.executable, "-c", STORE + own_store + WORKER]
    job = site.start("-n", 2, *script, through=["setpriv", "--bounding-set=-net_admin,-net_raw"]).wait_for("step 3")
    assert [is_served(site, host, site.lab.addresses[0], 7005) for host in (1, 0)] == [False, True]
    found = listeners(site, 0)
    assert set.union(*found.values()) <= {"127.0.0.1", "::1"}, found
    assert {"mpirun", "psd_run", "ps_master", "python"} <= {name.rstrip("3.0124") for name in found}
    assert "scenario" not in found
    assert answers(site, 1, site.lab.addresses[0], 7000)
    site.stop_training()
    job.succeeded()


def test_the_ranks_of_a_bare_mpirun_on_one_machine_open_no_port(hosts):
    site = hosts(1)
    argv = ["--allow-run-as-root", "--oversubscribe", "-np", 2, "scenario", "until_stopped"]
    job = site.start(*argv, program="mpirun").wait_for("step 3")
    assert list(listeners(site, 0)) == ["mpirun"]
    site.stop_training()
    job.succeeded()


@pytest.mark.parametrize("by", ["ssh", "tasks"])
def test_a_job_on_two_hosts_keeps_to_its_network_and_shows_no_secret(hosts, by):
    site = hosts(2)
    for host in range(2):
        site.lab.add_network(host, "fast", f"10.88.0.{host + 1}/24")
    captured = capture(site, 0)
    command = ["--network", "fast", "--", sys.executable, "-c", (STORE if by == "ssh" else "") + WORKER, "an-argument"]
    env = {"POSEIDON_TOKEN": TOKEN, "WANDB_PROJECT": "a-project"}
    if by == "ssh":
        jobs = [site.start(*site.config([0, 1]), "-x", "HF_TOKEN=hf_credential", *command, env=env)]
    else:
        place = ["--tasks", 2, "--meet", "meeting", "--task_index"]
        jobs = [
            site.start(*place, 0, "-x", "HF_TOKEN", *command, env=env | {"HF_TOKEN": "hf_credential"}),
            site.start(*place, 1, *command, host=1, env={"POSEIDON_TOKEN": TOKEN}),
        ]
    jobs[0].wait_for("step 3")

    for host, programs in enumerate([{"mpirun", "psd_run", "ps_master", "scenario"}, {"scenario"}]):
        found = listeners(site, host)
        assert set.union(*found.values()) <= {f"10.88.0.{host + 1}", "127.0.0.1", "::1"}, found
        assert programs <= set(found)
    ask = ["--status", "--master_address", "tcp://10.88.0.1:5555"]
    wait_until(lambda: site.run(*ask, host=1, env=env).stdout.count("training") == 2)
    reader = site.run("--status=token").stdout.strip()
    assert ask_for_metrics(site, 1, "10.88.0.1", reader) == 200
    assert "training" in site.run(*ask, host=1, env={"POSEIDON_TOKEN": reader}).stdout
    processes = site.lab.processes(0) + site.lab.processes(1)
    variables = [word for pid in processes for word in read_proc(pid, "environ")]
    tokens = {word.partition("=")[2] for word in variables if word.startswith("POSEIDON_TOKEN=")}
    assert len(tokens) == (2 if by == "ssh" else 1)
    secrets = [*tokens, "hf_credential"]
    assert [word for pid in processes for word in read_proc(pid, "cmdline") if any(map(word.count, secrets))] == []

    traffic = captured()
    assert reader.encode() in traffic
    assert [text for text in [*secrets, "a-project", "an-argument"] if text.encode() in traffic] == []
    # The user's own token is let in from elsewhere only if it, too, can only read.
    assert ask_for_metrics(site, 1, "10.88.0.1", TOKEN) == (200 if by == "ssh" else 401)
    assert ask_for_metrics(site, 0, "10.88.0.1", TOKEN) == 200
    site.stop_training()
    for job in jobs:
        job.succeeded()
    assert "hf_credential a-project None" in site.log("worker1").splitlines()


def test_the_jobs_key_alone_gets_no_credential(here):
    """srun carries the key in clear. Here, a keeper that mpirun has not started has it, and calls first."""
    mpirun = shutil.which("mpirun", path=here.path)
    stranger = "WHO=stranger OMPI_COMM_WORLD_RANK=0 timeout -s KILL 2 psd_run @rank ${order#*@rank} >/dev/null 2>&1"
    here.script("mpirun", f'order="$*"; [[ $order == *@rank* ]] && ({stranger}; :)\nWHO=keeper exec {mpirun} "$@"')
    here.path = f"{here.folder}:{here.path}"
    job = here.start("-n", 1, "-x", "HF_TOKEN=hf_credential", "--", "sh", "-c", "echo $WHO $HF_TOKEN >>seen")
    assert (job.status, (here.folder / "seen").read_text()) == (0, "keeper hf_credential\n"), job


@pytest.mark.parametrize(("network", "own"), [("eth0", "10.77.0.11"), ("10.88.0.0/24", "10.88.0.2")])
def test_a_job_uses_one_of_an_interfaces_several_addresses(hosts, network, own):
    site = hosts(2)
    for host, label in enumerate(["eth0", "eth0:1"]):
        for address in (f"10.88.0.{host + 1}/24", f"10.77.0.{host + 101}/32"):
            site.lab.run(host, "ip", "address", "add", address, "dev", "eth0", "label", label)
    job = site.start(*site.config([0, 1], [1], network=network), "--", "scenario", "until_stopped").wait_for("step 3")
    assert listeners(site, 1)["scenario"] - {"::1"} == {own}
    site.stop_training()
    job.succeeded()


def test_two_networks_that_mpi_is_given_are_served_and_no_third(hosts):
    site = hosts(2)
    for host in range(2):
        site.lab.add_network(host, "outside", f"10.88.0.{host + 1}/24")
        site.lab.add_network(host, "second", f"10.99.0.{host + 1}/24")
    moved = shutil.copytree(site.programs.parent, site.folder / "a space", symlinks=True)  # LD_PRELOAD can hold none.
    site.path = f"{moved}/bin:{site.path}"
    both = ["--mpirun_args", "--mca btl_tcp_if_include eth0,second"]
    job = site.start(*site.config([0, 1]), *both, "--", "scenario", "until_stopped").wait_for("step 3")
    port = re.search(r'0\.0\.0\.0:(\d+) .*"mpirun"', sockets(site, 0))[1]
    assert answers(site, 1, "10.88.0.1", 22)
    assert not answers(site, 1, "10.88.0.1", port)
    port = re.search(r'0\.0\.0\.0:(\d+) .*"scenario"', sockets(site, 1))[1]
    assert not answers(site, 0, "10.88.0.2", port)
    assert "ld.so" not in job.stderr
    site.stop_training()
    job.succeeded()
