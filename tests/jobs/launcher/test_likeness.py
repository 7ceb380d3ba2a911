"""Hosts do not differ in silence."""

import json
import sys

PROJECT = {
    "train.py": "import sys\nfrom nets import small\n",
    "nets/__init__.py": "",
    "nets/small.py": "from . import layers\n",
    "nets/layers.py": "WIDTH = 1\n",
    "nets/__main__.py": "import nets.small\n",
    "run.sh": f"#!/bin/sh\nexec {sys.executable} train.py --config=settings.yaml --report report.json\n",
    "settings.yaml": "lr: 1\n",
    "report.json": "{}",
    "scratch.py": "",
}


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "run.sh").chmod(0o755)


def give_own_folder(site, host):
    """Returns how to reach the host's own copy of the project."""
    site.lab.run(host, "mount", "-t", "tmpfs", "tmpfs", site.folder)
    write_project(site.lab.path(host, site.folder))
    return site.lab.path(host, site.folder)


def test_code_that_differs_on_a_host_is_refused(hosts):
    site = hosts(3)
    write_project(site.folder)
    stale, config = give_own_folder(site, 2), site.config([1, 2])
    for name, command in [
        ("train.py", ["--", sys.executable, "-u", "train.py"]),
        ("nets/layers.py", [f"cd . && {sys.executable} train.py"]),
        ("nets/layers.py", ["--", sys.executable, "-m", "nets"]),
        ("settings.yaml", ["--", "./run.sh"]),
    ]:
        (stale / name).write_text("# An older version.\n")
        assert site.refusal(*config, *command).splitlines()[1:] == [
            f"  10.77.0.12: its {name} differs from that on node0; copy the same version to every host, or pass --ship"
        ]
        write_project(stale)
    (stale / "train.py").unlink()
    assert "12: the script train.py is missing, which node0 has" in site.refusal(*config, f"{sys.executable} train.py")

    write_project(stale)
    for name in ("scratch.py", "report.json"):
        (stale / name).write_text("[]")
    site.run(*config, "--", "./run.sh")


def test_tasks_whose_scripts_differ_are_refused(here):
    jobs = []
    for task in range(2):
        write_project(here.folder / f"copy{task}")
        (here.folder / f"copy{task}/nets/layers.py").write_text(f"WIDTH = {task}\nopen('ran', 'w')\n")
        place = ["--tasks", 2, "--task_index", task, "--meet", "meeting"]
        jobs.append(here.start(*place, "--", sys.executable, f"copy{task}/train.py"))
    for job in jobs:
        assert job.status == 2
        assert "poseidon-task-1: its nets/layers.py differs" in job.last_line
    assert not (here.folder / "ran").exists()


def test_the_libraries_variables_travel_and_credentials_only_by_name(hosts):
    site = hosts(2)
    usual = ["HF_HOME", "ACCELERATE_MIXED_PRECISION", "WANDB_PROJECT", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH"]
    travel = dict.fromkeys([*usual, "MY_ONE", "MY_TWO", "WANDB_API_KEY", "OTHER"], "x")
    stay = dict.fromkeys(["HF_TOKEN", "TF_VAR_region", "MY_PASSWORD", "MINE"], "x")
    stay["MLFLOW_TRACKING_URI"] = "https://me:word@tracker.invalid"
    own = "KERAS_BACKEND=jax HF_HOME=y TORCH_HOME=/own ATEN_CPU_CAPABILITY=default"
    site.lab.path(1, site.lab.private / ".bashrc").write_text(f"export {own}\n")
    better_cpu = {"ATEN_CPU_CAPABILITY": "avx2"}
    names = ["-x", "MY_*", "-x", "WANDB_API_KEY", "--mpirun_args", "-x OTHER"]
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    job = site.run(*site.config([0, 1]), *names, "--", sys.executable, "-c", show, env=travel | stay | better_cpu)
    for worker, expected in enumerate([travel | stay, travel]):
        variables = json.loads(site.log(f"worker{worker}"))
        assert {name: variables[name] for name in travel | stay if name in variables} == expected
        assert variables["ATEN_CPU_CAPABILITY"] == "default"
    assert "unless -x names them: HF_TOKEN, MLFLOW_TRACKING_URI, MY_PASSWORD, TF_VAR_region\n" in job.stderr
    assert "warning: node1 has its own KERAS_BACKEND, unlike" in job.stderr
