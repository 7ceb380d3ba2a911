"""Jobs on several hosts, over real sshd."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from bench.lab import USER_ID
from launcher.site import wait_until

ODD_WORDS = ["two words", "it's", '"', "$HOME", "`id`", "a;b", "*", "", "-np", ":", "--mca", "%41", "a\nb", "é", "\\"]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), sys.prefix]))"


def shown(site, worker):
    return json.loads(site.log(f"worker{worker}"))


def make_virtualenv(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to("/usr/bin/python3")
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\n")


def own_key(site, name):
    """From now on, only whoever names this file can log in."""
    key = site.folder / name
    key.parent.mkdir(exist_ok=True)
    shutil.move(site.lab.folder / "key.pem", key)
    os.chown(key, USER_ID, USER_ID)


def test_the_private_cluster_config_trains_on_three_hosts(hosts):
    site = hosts(3)
    make_virtualenv(site.folder / "sandbox")
    config = site.config([0, 1, 2], [0, 1, 2], virtualenv=str(site.folder / "sandbox"), username="ubuntu")
    command = "psd_worker --max_steps 30 --scheme ps --report report.json"
    job = site.run(*config, "-o", "logs", command)

    report = json.loads((site.folder / "report.json").read_text())
    assert (report["workers"], report["servers"], report["steps"]) == (3, 3, 30)
    assert report["test_accuracy"] > 0.5
    weight_bytes = 512 * 1568 * 4
    assert min(site.lab.sent_bytes(host) for host in range(3)) > 30 * weight_bytes
    (logs,) = (site.folder / "logs").iterdir()
    assert re.fullmatch(r"poseidon_log_\d{8}_\d{6}", logs.name)
    names = ["master", "server0", "server1", "server2", "worker0", "worker1", "worker2"]
    assert sorted(log.name for log in logs.iterdir()) == [f"{name}.log" for name in names]
    assert "Plan for 3 workers and 3 servers" in job.stdout
    assert site.log("worker0").startswith(job.stdout + "poseidon: summary: ")
    assert "the job has finished" in (site.folder / "poseidon_run.log").read_text()
    job.assert_nothing_survives()


def test_a_user_with_a_pem_file_and_no_command_gets_psd_worker(hosts):
    site = hosts(3)
    own_key(site, "key.pem")
    (site.folder / "config.json").write_text(
        json.dumps({"pem_file": "key.pem", "worker_nodes": site.lab.addresses, "server_nodes": site.lab.addresses})
    )
    job = site.start("-c", "config.json", as_user=True).wait_for("Plan for 3 workers and 3 servers")

    def steps():
        return [node["step"] for node in json.loads(site.run("--status=json", as_user=True).stdout)["nodes"][:3]]

    wait_until(lambda: min(steps()) >= 5)
    assert Path(f"/proc/{job.process('psd_worker', 'POSEIDON_CLIENT_ID=2')}").stat().st_uid == USER_ID


def test_only_the_launcher_can_log_in_and_only_with_an_oddly_named_key(hosts):
    site = hosts(5)
    key = site.lab.private / "my key's; $name.pem"
    shutil.move(site.lab.folder / "key.pem", site.lab.path(0, key))
    # With this, mpirun would have its daemons start one another.
    chain = {"OMPI_MCA_routed_radix": "1", "PRTE_MCA_rml_base_radix": "2"}
    job = site.run(*site.config([1, 2, 3, 4], pem_file=str(key)), "--", "scenario", "place", env=chain)
    assert "worker 0 of 4, 0 servers" in job.stdout


def test_ranks_go_where_the_lists_say(hosts):
    site = hosts(3)
    config = site.config([2, "localhost", "node1", 2, " node2 "], [1, 0])
    site.run(*config, "hostname; scenario place")
    expected = ["node2", "node0", "node1", "node2", "node2"]
    assert [site.log(f"worker{k}") for k in range(5)] == [
        f"{expected[k]}\nworker {k} of 5, 2 servers\n" for k in range(5)
    ]
    assert "server 0 on node1" in site.log("master")
    assert "server 1 on node0" in site.log("master")


def test_arguments_paths_and_variables_stay_text(hosts):
    site = hosts(2)
    site.folder = site.folder / "it's a $folder; *"
    site.folder.mkdir()
    odd = "a b;'c' $d `e` \"f\" \\ g"
    given = {"NCCL_DEBUG": odd, "PYTHONPATH": "/a b", "CUDA_VISIBLE_DEVICES": "", "MINE": odd, "SECRET": "mine"}
    given |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CONFIG": "{}"}
    config = site.config([0, 1], block_size="1MiB", timeout=45)
    site.run(*config, "-o", odd, "-x", "MINE", "-x", "NEW=1=2", "--", sys.executable, "-c", SHOW, *ODD_WORDS, env=given)
    for worker in range(2):
        arguments, variables, folder, _ = shown(site, worker)
        assert (arguments, folder) == (ODD_WORDS, str(site.folder))
        expected = given | {"NEW": "1=2", "SECRET": "mine" if worker == 0 else None}
        expected |= {"TF_CONFIG": "{}" if worker == 0 else None}
        expected |= {"POSEIDON_BLOCK_SIZE": "1MiB", "POSEIDON_TIMEOUT": "45", "POSEIDON_CLIENT_ID": str(worker)}
        assert {name: variables.get(name) for name in expected} == expected
        assert variables["PATH"].startswith(f"{site.programs}:{os.environ['PATH']}")
        assert variables["POSEIDON_MASTER_ADDRESS"] == f"tcp://{site.lab.addresses[0]}:5555"
    assert (site.folder / odd).is_dir()


def test_each_host_keeps_its_logs_at_the_same_path_and_the_master_may_be_far(hosts):
    site = hosts(4)
    out = site.lab.private / "logs"
    job = site.start(*site.config([1], [2], master_node="node3"), "-o", out, "--", "scenario", "until_stopped")
    job.wait_for(f"the master is at tcp://{site.lab.addresses[3]}:5555")
    wait_until(lambda: re.search(r"worker +0 +node1 .* training", site.run("--status").stdout))
    site.stop_training()
    job.succeeded().assert_nothing_survives()
    (folder,) = site.lab.path(0, out).iterdir()
    logs = [[log.name for log in site.lab.path(host, out / folder.name).iterdir()] for host in range(4)]
    assert logs == [[], ["worker0.log"], ["server0.log"], ["master.log"]]


def test_a_virtualenv_may_have_a_space_and_must_be_on_every_worker(hosts):
    site = hosts(3)
    virtualenv = site.lab.private / "my env"
    config = site.config([0, 1, 2], virtualenv=str(virtualenv))
    for host in (0, 1):
        make_virtualenv(site.lab.path(host, virtualenv))
    assert site.refusal(*config, "python -V").splitlines()[1:] == [
        f"  10.77.0.12: the virtualenv '{virtualenv}' is missing, or has no bin/python; "
        "make it, or correct 'virtualenv'"
    ]

    make_virtualenv(site.lab.path(2, virtualenv))
    site.lab.path(2, site.lab.private / ".bashrc").write_text("echo welcome; PATH=/usr/bin:$PATH\n")
    site.run(*config, f"python -c '{SHOW}'")
    assert [shown(site, worker)[3] for worker in range(3)] == [str(virtualenv)] * 3


def test_docker0_is_not_used(hosts):
    site = hosts(3)
    for host in range(3):
        site.lab.run(host, "sh", "-ec", "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
    job = site.run(*site.config([0, 1, 2], [1]), "echo $NCCL_SOCKET_IFNAME; scenario random_delays")
    assert job.stdout.startswith("=eth0\n")


@pytest.mark.parametrize("network", ["fast", "10.88.0.0/24"])
def test_one_key_chooses_another_network(hosts, network):
    site = hosts(2)
    for host in range(2):
        site.lab.add_network(host, "fast", f"10.88.0.{host + 1}/24")
    site.run(*site.config([0, 1], network=network, scheme="allreduce"), "--", "scenario", "random_delays")
    assert site.lab.sent_bytes(1, "fast") > 8 * 600 * 600 * 4
    assert site.lab.sent_bytes(1) < 600 * 600 * 4


def test_hosts_with_a_subnet_each_get_no_warning(hosts):
    site = hosts(2)
    for host in range(2):
        site.lab.add_network(host, "pod", f"10.88.{host}.1/32")
        site.lab.run(host, "ip", "route", "add", "10.88.0.0/16", "dev", "pod")
    job = site.run(*site.config([0, 1], network="pod"), "--", "scenario", "place")
    assert "worker 0 of 2" in job.stdout
    assert "An invalid value" not in repr(job) + site.log("worker1")


@pytest.mark.parametrize("listed", [["node0", "node1", "node2"], ["node0", "node1", 2]])
def test_hostnames_may_have_dots(hosts, listed):
    site = hosts(3)
    names = ["gpu.rack0.test", "gpu.rack1.test", "node2"]
    for host, name in enumerate(names):
        site.lab.run(host, "hostname", name)
    site.run(*site.config(listed), "hostname; scenario place")
    assert [site.log(f"worker{k}") for k in range(3)] == [f"{names[k]}\nworker {k} of 3, 0 servers\n" for k in range(3)]


def test_sshd_on_another_port(hosts):
    site = hosts(2, "Port 2222")
    assert "set 'ssh_port' to the port" in site.refusal(*site.config([0, 1]), "--", "scenario", "place")
    assert "worker 0 of 2" in site.run(*site.config([0, 1], ssh_port=2222), "--", "scenario", "place").stdout


@pytest.mark.parametrize("literal", ["fd00::11", "[fd00::11]"])
def test_an_ipv6_literal_runs_if_the_host_has_ipv4_too(hosts, literal):
    site = hosts(2)
    for host in range(2):
        site.lab.run(host, "ip", "address", "add", f"fd00::1{host}/64", "dev", "eth0", "nodad")
    command = (*site.config([0, literal]), "--", "scenario", "place")
    site.lab.run(1, "ip", "-4", "address", "flush", "dev", "eth0")
    assert "fd00::11: has no IPv4 address but loopback" in site.refusal(*command)
    site.lab.run(1, "ip", "address", "add", "10.77.0.11/24", "dev", "eth0")
    assert "worker 0 of 2" in site.run(*command).stdout


def test_two_jobs_at_once_and_a_rerun_at_once(hosts):
    site = hosts(2)
    config = site.config([0, 1], [1])
    jobs = [site.start(*config, "--", "scenario", "until_stopped") for _ in range(2)]
    masters = {re.search(r"tcp://[\d.:]+", job.wait_for("step 3").stderr)[0] for job in jobs}
    assert len(masters) == 2
    assert "2 jobs are running; choose one" in site.start("--status").wait_for("choose one").stderr
    for master in masters:
        assert len(json.loads(site.run("--status=json", "--master_address", master).stdout)["nodes"]) == 3
    site.stop_training()
    for job in jobs:
        job.succeeded()
    assert "tcp://10.77.0.10:5555" in site.run(*config, "--", "scenario", "place").stderr
    assert len(list(site.folder.glob("poseidon_log_*"))) == 3
