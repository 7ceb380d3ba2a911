"""An install that has been moved still runs, and still builds a user's project."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]

# In one process, the tests share one install and one build of the example.
pytestmark = pytest.mark.xdist_group("install")


def run(*argv):
    result = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def prefix(bin_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", bin_dir.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def example(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "examples" / "cpp", folder / "source")
    run("cmake", "-G", "Ninja", "-S", source, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    return folder / "build" / "linear_regression"


def assert_fitted(result, workers):
    assert result.returncode == 0, result.stderr
    assert f"workers: {workers}\n" in result.stdout
    (weights,) = re.findall(r"^weights:(.*)$", result.stdout, re.MULTILINE)
    assert [float(weight) for weight in weights.split()] == pytest.approx([2, -3, 0.5], abs=1e-3)


@pytest.mark.parametrize("program", ["psd_worker", "ps_server"])
def test_programs_load_the_moved_library(prefix, program):
    (library,) = re.findall(r"libposeidon\S* => (.*) \(0x", run("ldd", prefix / "bin" / program))
    assert Path(library).resolve().is_relative_to(prefix.resolve())


def test_package_names_no_folder_of_the_build(prefix, bin_dir):
    text = "".join(path.read_text() for path in prefix.rglob("*.cmake"))
    assert "Poseidon::poseidon" in text
    assert f"{ROOT}/" not in text
    assert f"{bin_dir.parent}/" not in text


def test_the_gpu_module_is_the_real_one_for_current_architectures(prefix, doubles):
    (module,) = prefix.rglob("*cuda*")
    assert "libnccl.so" in run("ldd", module)
    assert {b"80", b"90", b"100", b"120"} <= set(re.findall(rb"-arch sm_(\d+)", module.read_bytes()))


def test_example_trains(example, mpirun):
    assert_fitted(mpirun(4, example), workers=4)


def test_example_trains_through_ps_server(example, prefix, mpirun):
    settings = {"POSEIDON_ROLES": "worker,worker,worker,ps", "POSEIDON_SCHEME": "ps"}
    # A shell picks each rank's program, because mpirun 5.0.7 crashes on "A : B".
    pick = 'if [ "$OMPI_COMM_WORLD_RANK" = 3 ]; then exec "$1"; else exec "$0"; fi'
    assert_fitted(mpirun(4, "sh", "-c", pick, example, prefix / "bin" / "ps_server", env=settings), workers=3)


def test_psd_worker_trains_with_the_example_settings(prefix, mpirun, tmp_path):
    report = tmp_path / "report.json"
    arguments = ["-c", ROOT / "cluster.toml", "--max_steps", 3, "--report", report]
    result = mpirun(4, prefix / "bin" / "psd_worker", *arguments)
    assert result.returncode == 0, result.stderr
    job = json.loads(report.read_text())
    assert (job["workers"], job["servers"], job["steps"]) == (2, 2, 3)
