"""A job that would mix two MPIs is refused, and both are named. test_preflight.py has hosts whose MPIs differ."""

import re
import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def ours(programs):
    """The version of the Open MPI that Poseidon is linked with."""
    return re.search(r"Open MPI v(\S+)", subprocess.check_output([programs / "ps_server", "--version"], text=True))[1]


@pytest.mark.parametrize(
    ("says", "named"),
    [
        ("mpirun (Open MPI) 3.1.6", "of Open MPI 3.1.6"),
        ("HYDRA build details:", "not Open MPI's (it says 'HYDRA build details:')"),
    ],
)
def test_another_mpirun_first_on_the_path(here, ours, says, named):
    here.script("mpirun", f"echo '{says}'")
    error = here.refusal("-n", 1, "--", "true", env={"PATH": f"{here.folder}:{here.path}"})
    assert f"{here.folder}/mpirun is {named}, but this is ps_server " in error
    assert f"with Open MPI v{ours}; put the mpirun of that MPI first on the PATH" in error


@pytest.mark.parametrize("server", ["bin/ps_server", "lib/python3.12/site-packages/poseidon/bin/ps_server"])
def test_workers_from_an_install_with_another_mpi(here, ours, server):
    for name in ("bin/python", server):
        (here.folder / name).parent.mkdir(parents=True, exist_ok=True)
        here.script(name, "echo ps_server 0.1.0 with Open MPI v3.1.6")
    error = here.refusal("-n", 1, "python train.py", env={"PATH": f"{here.folder}/bin:{here.path}"})
    assert f"{here.folder}/bin/python has a Poseidon with Open MPI 3.1.6, but psd_run has Open MPI {ours};" in error


def test_the_wheels_mpirun_comes_before_the_path(here):
    prefix = shutil.copytree(here.programs.parent, here.folder / "install", symlinks=True)
    here.script("install/bin/psd_mpirun", f'exec {shutil.which("mpirun")} "$@"')
    here.script("mpirun", "echo 'mpirun (Open MPI) 3.1.6'")
    job = here.run("-n", 1, "--", "scenario", "place", env={"PATH": f"{here.folder}:{prefix}/bin:{here.path}"})
    assert "worker 0 of 1" in job.stdout
