"""A script has its time to save, whoever gets the signal and whatever has failed."""

import re
import signal

import pytest

# The chief saves for longer than any wait of the runtime's. The others have no handler, and die at once.
SAVES_BY_ITSELF = """
import os, signal, sys, time, poseidon
session = poseidon.init()
if session.is_chief:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("signalled"))
try:
    for step in range(10**9):
        session.barrier()
        if step == 3: print("training")
        if step == 4 and session.rank == 1 and "die" in sys.argv: os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01 if step < 4 or "die" in sys.argv else 3600)
finally:
    time.sleep(float(sys.argv[1]))
    print("saved")
"""


def start(site, *arguments, flags=(), pipeline=""):
    """Behind a shell that a signal ends at once."""
    (site.folder / "train.py").write_text(SAVES_BY_ITSELF)
    wrapper = site.script("train", f'python train.py "$@" {pipeline} && echo after')
    cluster = site.config([0, 1], [1], timeout=3600) if site.lab else ["-n", 2]
    job = site.start(*cluster, *flags, "--", wrapper, *arguments, through=["env", "--default-signal"])
    return job.wait_for("training")


@pytest.mark.parametrize(("to_all", "saving_s"), [(False, 7), (True, 2)])
def test_a_script_that_never_looks_gets_one_signal_and_its_time(hosts, to_all, saving_s):
    job = start(hosts(2), saving_s)
    job.signal_all(signal.SIGTERM) if to_all else job.launcher.terminate()
    assert job.status == -signal.SIGTERM, job
    assert job.stdout == "training\nsaved\n", job
    assert job.last_line.startswith("psd_run: stopped by SIGTERM; Poseidon saved no checkpoint"), job
    assert not re.search("error|warning", job.stderr), job
    job.assert_nothing_survives()


def test_ctrl_c_runs_every_workers_finally(here):
    job = start(here, 1.5)
    job.launcher.send_signal(signal.SIGINT)
    assert job.status == -signal.SIGINT, job
    assert ["saved\n" in here.log(f"worker{worker}") for worker in (0, 1)] == [True, True]
    assert "KeyboardInterrupt" in job.stderr


@pytest.mark.parametrize("to_all", [False, True])
def test_a_script_can_print_and_save_when_the_signal_has_ended_its_tee(here, to_all):
    job = start(here, 1, pipeline="2>&1 | cat | tee -a log")
    job.signal_all(signal.SIGTERM) if to_all else job.launcher.terminate()
    assert job.status == -signal.SIGTERM, job
    assert job.stdout.startswith("training\nsaved\n"), job
    assert "error" not in job.stderr, job


def test_a_script_learns_that_its_reader_has_left_without_a_signal(here):
    code = "import poseidon, time; poseidon.init(); time.sleep(1)\nwhile True: print('more')"
    job = here.run("-n", 1, "--", "sh", "-c", 'python -c "$0" | head -n 1', code)
    assert (job.stdout, "BrokenPipeError" in job.stderr) == ("more\n", True), job


def test_the_chief_saves_for_long_after_a_worker_on_another_host_has_died(hosts):
    site = hosts(2)
    job = start(site, 7, "die")
    assert job.status == 137, job
    assert job.stdout.startswith("training\nsaved\n"), job
    assert "JobFailed: worker 1 on node1" in site.log("worker0"), job
    job.assert_nothing_survives()


def test_a_failure_does_not_cut_short_a_save_that_has_begun(here):
    code = """
import os, time, poseidon
if not poseidon.init().is_chief:
    while not os.path.exists("saved"): time.sleep(0.01)
    raise RuntimeError
with open("saved", "wb", buffering=0) as file:
    for _ in range(80): file.write(b"x"), time.sleep(0.1)
time.sleep(3600)
"""
    job = here.start("-n", 2, "--grace", 3600, "--", "python", "-c", code)
    assert job.status == 1, job
    assert (here.folder / "saved").read_bytes() == b"x" * 80


WITH_LOADERS = """
import time, torch, poseidon.torch
model = poseidon.torch.DataParallel(torch.nn.Linear(2, 1))
checkpoint = poseidon.torch.Checkpoint("saved", model)
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
for step in checkpoint.steps(10**6):
    model(next(batches).float().expand(2)).backward()
    print("step", step + 1)
    time.sleep(0.5)
"""


def test_a_checkpoint_is_saved_when_the_loaders_get_the_signal_too(here):
    job = here.start("-n", 2, "--", "python", "-c", WITH_LOADERS).wait_for("step 2")
    job.signal_all(signal.SIGTERM)
    assert job.status == -signal.SIGTERM, job
    step = job.stdout.splitlines()[-2].split()[-1]
    assert job.stdout.endswith(f"stopped after step {step}, which is saved\n")
    assert job.last_line == f"psd_run: stopped by SIGTERM, and saved; run it again to resume from step {step}", job
    assert [path.name for path in here.folder.glob("saved/step-*")] == [f"step-{int(step):09}.safetensors"]
    job.assert_nothing_survives()


# With so long an inner dimension, oneDNN points the stack at the heap.
MULTIPLIES = """
import ctypes, ctypes.util, os, subprocess, numpy as np, poseidon
poseidon.init().should_stop
sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
def product(a, b, way):
    (m, k), out = map(ctypes.c_int64, a.shape), np.zeros((len(a), len(a)), "f")
    left, right = (a.ctypes, m if way[0] == "T" else k), (b.ctypes, k if way[1] == "T" else m)
    assert sgemm(*map(ord, way), m, m, k, ctypes.c_float(1), *left, *right, ctypes.c_float(0), out.ctypes, m) == 0
    return out.tobytes()
a, b = np.random.default_rng(0).random((2, 64, 4000), "f")
ways = ["NN", "NT", "TN", "TT"]
right = [product(a, b, way) for way in ways]
storm = subprocess.Popen(["sh", "-c", f"for _ in $(seq 300); do kill -HUP {os.getpid()}; sleep 0.001; done"])
while storm.poll() is None:
    assert [product(a, b, way) for way in ways] == right
print("unharmed")
"""


def test_signals_in_the_middle_of_a_product_do_no_harm(here):
    job = here.start("-n", 1, "--", "python", "-c", MULTIPLIES, env={"OMP_NUM_THREADS": "1"})
    assert (job.status, job.stdout) == (128 + signal.SIGHUP, "unharmed\n"), job
