"""How a Python process joins a job, and how it leaves it. These need no framework."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from launcher.site import wait_until

HOST = socket.gethostname()
START = "import os, signal, sys, threading, time, poseidon\nsession = poseidon.init()\n"


@pytest.fixture(autouse=True)
def whole_exit(monkeypatch):
    """Python takes everything apart at the exit, as it does for users."""
    monkeypatch.delenv("PYTHON_LAZY_GC")


def alone(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


def test_alone_it_is_the_only_worker_and_imports_no_framework():
    has_framework = "bool({'torch', 'tensorflow'} & set(sys.modules))"
    code = f"print(session.rank, session.size, session.is_chief, session.allgather(7), {has_framework})"
    result = alone(START + code + "; sys.exit(3)")
    assert (result.returncode, result.stdout, result.stderr) == (3, "0 1 True [7] False\n", "")


def test_under_bare_mpirun_the_servers_serve_in_init(mpirun):
    code = "import os, poseidon; s = poseidon.init(servers=1, use_sfb=False, roles=None, timeout=45.5);"
    result = mpirun(4, sys.executable, "-c", code + "os.write(1, b'%d of %d, ' % (s.local_rank, s.allreduce(1)))")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.split(", ")) == ["", "0 of 3", "1 of 3", "2 of 3"]


OLD_FLAGS = {
    "absl": """
from absl import flags
holders = [
    flags.DEFINE_boolean("distributed", False, ""),
    flags.DEFINE_string("master_address", "tcp://0.0.0.0:5555", ""),
    flags.DEFINE_integer("client_id", -1, ""),
    flags.DEFINE_integer("block_size", 4 << 20, ""),
]
flags.FLAGS(sys.argv)
options = {holder.name: holder for holder in holders}
""",
    "argparse": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--distributed", default="False")
parser.add_argument("--master_address", default="tcp://0.0.0.0:5555")
parser.add_argument("--client_id", type=int, default=-1)
parser.add_argument("--block_size", default="4 MB")
options = vars(parser.parse_args())
""",
}


@pytest.mark.parametrize("library", OLD_FLAGS)
def test_init_takes_the_old_session_options_from_a_scripts_flags(here, library):
    code = f"import poseidon, sys{OLD_FLAGS[library]}"
    code += "print(poseidon.init(**options, num_push_threads=1, num_pull_threads=1, use_sfb=False).allreduce(1))"
    (here.folder / "train.py").write_text(code)
    assert here.run("-n", 2, "python train.py").stdout == "2\n"
    assert alone(code).stdout == "1\n"


def test_an_unknown_setting():
    assert 'did you mean "scheme"' in alone("import poseidon; poseidon.init(sheme='ps')").stderr


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "2", "RANK": "1"},
        {"SLURM_STEP_NUM_TASKS": "2"},
        {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none", "OMPI_COMM_WORLD_SIZE": "1"},
    ],
)
def test_a_launcher_that_cannot_be_joined_is_refused(variables):
    result = alone(START, **variables, OMPI_MCA_btl="self", OMPI_MCA_ess_singleton_isolated="1")
    assert result.returncode == 1
    cause = "srun has started 2 tasks" if "SLURM_STEP_NUM_TASKS" in variables else "the launcher started 2 ranks"
    assert cause in result.stderr
    assert alone("import poseidon; poseidon.init(distributed=False)", **variables).returncode == 0


@pytest.mark.parametrize(
    ("fate", "cause"),
    [("raise ValueError('no such\\nfile')", "ValueError: no such file"), ("sys.exit(3)", "it exited with status 3")],
)
def test_a_worker_fails_while_the_chief_sleeps(here, fate, cause):
    code = f"{START}if session.rank == 1: {fate}\ntime.sleep(3600)"
    job = here.start("-n", 2, "--servers", 1, "--", "python", "-c", code)
    assert job.status == 1, job
    assert job.last_line == f"psd_run: error: worker 1 on {HOST}: {cause}", job
    job.assert_nothing_survives()


def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(here):
    code = """
def tick():
    for _ in range(5): time.sleep(0.1)
    print("ticked")
if session.is_chief:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
    threading.Thread(target=tick).start()
    session.barrier()
time.sleep(3600)
"""
    job = here.start("-n", 2, "--", "python", "-c", START + code).wait_for("ticked")
    chief = job.process("python", "RANK=0")
    os.kill(chief, signal.SIGUSR1)
    job.wait_for("handled")
    os.kill(chief, signal.SIGINT)
    assert job.status == 1
    assert "\nKeyboardInterrupt\n" in here.log("worker0")
    assert job.last_line == f"psd_run: error: worker 0 on {HOST} was interrupted", job


def test_ctrl_c_ends_a_wait_on_another_thread(here):
    """The main thread stands for one that sleeps inside a framework."""
    code = """
import os, signal, threading, time, poseidon
signal.signal(signal.SIGINT, signal.default_int_handler)
session = poseidon.init()
if session.is_chief: threading.Thread(target=session.barrier).start()
while session.is_chief:
    try: os.kill(os.getpid(), signal.SIGINT); time.sleep(1)
    except KeyboardInterrupt: time.sleep(0.1)
time.sleep(3600)
"""
    job = here.start("-n", 2, "--grace", 2, "--", "python", "-c", code)
    assert job.status == 1
    assert job.last_line == f"psd_run: error: worker 0 on {HOST} was interrupted", job


def test_a_forked_child_leaves_the_session_alone(here):
    code = """
if os.fork() == 0:
    try: session.barrier()
    except poseidon.Error as error: sys.exit(str(error))
os.wait()
print(session.allreduce(1))
session.close()
"""
    job = here.run("-n", 2, "--", "python", "-c", START + code)
    assert job.stdout == "2\n"
    assert "a forked process cannot use its parent's session" in job.stderr
    wait_until(lambda: not job.processes())


@pytest.mark.parametrize(
    "ending", ["pass", "MPI.Finalize()", "session.close(); count()", "session.close(); MPI.Finalize()"]
)
@pytest.mark.parametrize("is_first", [True, False])
def test_mpi4py_shares_mpi(mpirun, is_first, ending):
    code = f"""
{"from mpi4py import MPI" * is_first}
{START}
from mpi4py import MPI
def count(): assert MPI.COMM_WORLD.allreduce(1) == 2
for _ in range(20): count(), session.barrier()
{ending}
os.write(1, b"done ")
"""
    result = mpirun(2, sys.executable, "-c", code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done done ", "")


def test_mpi4py_does_not_wait_for_a_job_that_has_failed(here):
    code = f"from mpi4py import MPI\n{START}assert session.is_chief, 'no data'\nsession.barrier()"
    job = here.start("-n", 2, "--servers", 1, "--grace", 3600, "--", "python", "-c", code)
    assert job.status == 1
    assert job.last_line == f"psd_run: error: worker 1 on {HOST}: AssertionError: no data", job
