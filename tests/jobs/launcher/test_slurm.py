"""A real Slurm on two test hosts, each with two made-up GPUs."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from trainer import MODEL, write_idx

from bench.lab import make_lab
from launcher.site import Site, wait_until

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/slurm/train.sbatch"
SMALL = ["--model", "model.toml", "--data", "data", "--batch", 2, "--lr", 0.001, "--report", "report.json"]
CONFIG = """
ClusterName=lab
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={0}/munge.sock
StateSaveLocation={0}
SlurmdSpoolDir={0}/%n
TmpFS={0}/%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MessageTimeout=60
MailProg=/bin/true
GresTypes=gpu
NodeName=node[0-1] CPUs=4 Gres=gpu:madeup:2
PartitionName=main Nodes=ALL Default=YES
"""

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def cluster(root):
    """The daemons end with the hosts."""
    with contextlib.ExitStack() as cleanup:
        daemons = []
        cleanup.callback(lambda: [daemon.wait() for daemon in daemons])
        lab = cleanup.enter_context(make_lab(2))
        folder = lab.folder / "slurm"
        for name in lab.names:
            (folder / name).mkdir(parents=True)
        (folder / "slurm.conf").write_text(CONFIG.format(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text("Name=gpu Type=madeup File=/dev/zero\nName=gpu Type=madeup File=/dev/full\n")
        env = {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(host, *argv):
            daemons.append(
                subprocess.Popen([*lab.enter(host, folder), "env", f"SLURM_CONF={folder}/slurm.conf", *argv])
            )

        lab.run(0, "/usr/sbin/mungekey", "--create", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start(0, "/usr/sbin/munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_until((folder / "munge.pid").exists)
        start(0, "/usr/sbin/slurmctld", "-D")
        for host in (0, 1):
            start(host, "/usr/sbin/slurmd", "-D")
        yield lab, env


@pytest.fixture
def slurm(cluster, programs, cleanup):
    lab, env = cluster
    site = Site(programs, cleanup, lab)
    (site.folder / "model.toml").write_text(MODEL)
    write_idx(site.folder / "data")
    site.command = lambda program, *argv, **variables: site.start(*argv, program=program, env=env | variables)
    site.output = lambda: "".join(path.read_text() for path in site.folder.glob("slurm-*.out"))
    return site


def report(site):
    return json.loads((site.folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("roles", "servers"),
    [
        ("ps,ps,worker,worker,worker,worker,worker,worker", ["node0", "node0"]),
        ("ps,worker,worker,worker,ps,worker,worker,worker", ["node0", "node1"]),
    ],
)
def test_the_example_trains_with_the_servers_where_the_roles_say(slurm, roles, servers):
    job = slurm.command("sbatch", "--wait", EXAMPLE, *SMALL, "--max_steps", 5, POSEIDON_ROLES=roles)
    assert job.status == 0, slurm.output() + repr(job)
    assert [report(slurm)[key] for key in ("workers", "servers", "steps")] == [6, 2, 5]
    assert len(set(report(slurm)["checksums"])) == 1
    assert re.findall(r"server +\d +(\S+)", slurm.log("master").split("with this table")[1]) == servers
    wait_until(lambda: not job.processes())


def test_scancel_leads_to_a_checkpoint_and_servers_are_spread(slurm):
    job = slurm.command("sbatch", "--parsable", "--ntasks-per-node", 2, EXAMPLE, *SMALL, "--max_steps", 10**9)
    number = job.succeeded().stdout.strip()
    wait_until(lambda: "epoch" in slurm.output(), slurm.output)
    slurm.command("scancel", number).succeeded()
    step = wait_until(lambda: re.search(r"resume from step (\d+)", slurm.output()), slurm.output)[1]
    assert (slurm.folder / f"checkpoints/step-{int(step):09}.safetensors").exists()
    assert re.findall(r"server +\d +(\S+)", slurm.log("master").split("with this table")[1]) == ["node0", "node1"]
    wait_until(lambda: not slurm.command("squeue", "--noheader").succeeded().stdout)


def test_inside_salloc_on_a_host_that_is_not_in_the_allocation(slurm):
    slurm.command("salloc", "-w", "node1", "-n", 3, "psd_run", "--", "psd_worker", *SMALL, "--max_steps", 2).succeeded()
    assert (report(slurm)["workers"], report(slurm)["servers"]) == (2, 1)
    assert "worker 0 on node1" in slurm.log("master")


def test_a_scripts_variables_reach_every_node_and_n_stays_on_this_one(slurm):
    script = f"export PATH={slurm.path} SLURM_CONF=$1 MINE=yes A_KEY=a B_KEY=b\n"
    script += "psd_run -x A_KEY -- sh -c 'echo $RANK $MINE $A_KEY $B_KEY >> seen'"
    argv = ["--wait", "--nodes", 2, "--export=NONE", slurm.script("job", script), slurm.lab.folder / "slurm/slurm.conf"]
    assert slurm.command("sbatch", *argv).status == 0, slurm.output()
    assert sorted((slurm.folder / "seen").read_text().splitlines()) == ["0 yes a b", "1 yes a"]
    job = slurm.command("salloc", "-w", "node1", "psd_run", "-n", 2, "--", "hostname")
    assert job.succeeded().stdout == "node0\n"


@pytest.mark.parametrize(
    "options",
    [
        "--gpus=madeup:4 --ntasks-per-node=2",
        "--gpus=4 --ntasks-per-gpu=1",
        "--gpus-per-task=1 --ntasks=4 --gpu-bind=single:1",
        "--gpus-per-node=2 --ntasks-per-node=2",
    ],
)
def test_every_worker_sees_all_of_its_nodes_gpus(slurm, options):
    script = slurm.script("job", "exec psd_run -- sh -c 'echo $(hostname) $LOCAL_RANK $CUDA_VISIBLE_DEVICES >> seen'")
    assert slurm.command("sbatch", "--wait", "--nodes", 2, *options.split(), script).status == 0, slurm.output()
    seen = sorted((slurm.folder / "seen").read_text().splitlines())
    assert seen == ["node0 0 0,1", "node0 1 0,1", "node1 0 0,1", "node1 1 0,1"]


def test_ship_goes_through_srun(slurm):
    slurm.lab.run(1, "mount", "-t", "tmpfs", "tmpfs", slurm.folder.parent)
    weights = os.urandom(1 << 20)
    (slurm.folder / "weights").write_bytes(weights)
    slurm.command(
        "salloc", "-w", "node1", "psd_run", "--ship", "--", slurm.script("run", "cp weights seen")
    ).succeeded()
    assert slurm.lab.path(1, slurm.folder / "seen").read_bytes() == weights


def test_srun_works_with_pmix_and_is_refused_without(slurm):
    srun = ["srun", "--nodes", 2, "--ntasks-per-node", 2]
    slurm.command(*srun, "--mpi=pmix", "psd_worker", *SMALL, "--max_steps", 2).succeeded()
    assert (report(slurm)["workers"], report(slurm)["servers"]) == (2, 2)
    for program, remedy in [("psd_worker", "Use `srun --mpi=pmix`"), ("psd_run", "leave out srun")]:
        job = slurm.command(*srun, program)
        assert job.status != 0
        assert remedy in job.stderr
