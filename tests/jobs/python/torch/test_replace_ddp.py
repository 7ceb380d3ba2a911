"""Scripts that were written for torchrun and DDP, unchanged."""

import re
from pathlib import Path

import pytest

from poseidon._torchrun import translate

ROOT = Path(__file__).resolve().parents[4]
SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.xdist_group("torch")
def test_the_trainer_libraries_get_ddps_weights_from_factors(here):
    script = [SCRIPTS / "libraries.py", ROOT / "examples/fine_tuning"]
    env = {"POSEIDON_SCHEME": "sfb", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    job = here.run("--nproc-per-node", 2, "--local-ranks-filter", 0, *script, program="psd_torchrun", env=env)
    assert job.stdout.endswith("all alike\n")
    assert job.stdout.count("Plan for 2 workers") == 5, "a resumed model has been planned before"
    for weight in ("wte", "c_attn", "lora_A", "query_key_value", "q_proj", "lm_head"):
        assert re.search(rf"{weight}\S*weight .* sfb ", job.stdout), weight


def test_a_job_that_wraps_no_model_says_so_and_ends_well_despite_its_server(here):
    code = "import sys; assert not {'torch', 'poseidon', 'numpy'} & set(sys.modules)"
    job = here.run("-n", 2, "--servers", 1, "--replace_ddp", "--", "python", "-c", code)
    assert "met no DistributedDataParallel that it could take, so Poseidon has stepped aside" in job.last_line


def test_a_second_training_in_one_job_is_refused(here):
    job = here.start("-n", 2, "--", "sh", "-c", 'python -c "$0" && python -c "$0"', "import poseidon; poseidon.init()")
    assert job.status == 1
    assert "Give each training a psd_run of its own" in job.stderr, job


TRANSLATIONS = {
    "--standalone --nproc_per_node=3 t.py --nnodes 7": ["-n 3 ", "--show host", "-u t.py --nnodes 7"],
    "--master-port 1234 -m a.b": ["-n 1 -x MASTER_PORT=1234", "-u -m a.b"],
    "--nnodes 2:2 --node-rank 1 --master-addr h --nproc-per-node 4 t.py": [
        "--tasks 2 --task_index 1 --task_workers 4 --meet tcp://h:29500"
    ],
    "--nnodes 3 --rdzv-backend c10d --rdzv-endpoint h --rdzv-id 9 t.py": [
        "--task_index any",
        "tcp://h:29400",
        "-x TORCHELASTIC_RUN_ID=9",
    ],
    "--nnodes 2:4 --nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint h t.py": ["--tasks 4 ", "--min_workers 6"],
    "--max-restarts 3 --tee 3 -r 3 --log-dir l --no-python ./t.sh": [
        "--show all --max_restarts 3",
        "--out l -- ./t.sh",
    ],
}
REFUSALS = [
    "--nnodes=4:1",
    "--nnodes=two",
    "--nproc-per-node=many",
    "--rdzv-backend=etcd",
    "--rdzv-conf=timeout=5",
    "--local-ranks-filter=1",
    "--local-addr=h",
    "--redirects=3",
    "--tee=0:1",
    "--no-python -m",
    "--standalone --nnodes=2",
]


@pytest.mark.xdist_group("torch")
def test_torchruns_flags_are_translated_or_refused_by_name(monkeypatch):
    for line, parts in TRANSLATIONS.items():
        translated = " ".join(translate(line.split()))
        assert all(part in translated for part in ["--replace_ddp", *parts]), translated
    for line in REFUSALS:
        with pytest.raises(ValueError, match=f"^{re.split('[= ]', line)[0]}: "):
            translate([*line.split(), "t.py"])
    monkeypatch.setenv("PET_RDZV_CONF", "timeout=5")
    with pytest.raises(ValueError, match="^--rdzv-conf: "):
        translate(["t.py"])
