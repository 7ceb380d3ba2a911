"""What `pip install` has put in place."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import poseidon

PACKAGE = Path(poseidon.__file__).parent


def libraries(path):
    lines = subprocess.check_output(["ldd", path], text=True).splitlines()
    return {words[0]: Path(words[2]) for words in map(str.split, lines) if words[1] == "=>"}


@pytest.mark.parametrize("program", ["psd_run", "psd_worker", "ps_server", "ps_master", "psd_predict"])
def test_the_programs_are_of_the_packages_version(programs, program):
    assert f" {poseidon.__version__}" in subprocess.check_output([programs / program, "--version"], text=True)


def test_the_extension_uses_the_packages_library_and_none_of_pytorchs():
    """So an upgrade of PyTorch needs no rebuild."""
    needed = libraries(poseidon._native.__file__)
    assert needed["libposeidon.so"].resolve().is_relative_to(PACKAGE.resolve())
    assert not [name for name in needed if "torch" in name or "c10" in name]


def test_the_package_has_types_for_its_extension_too():
    stub = ast.parse((PACKAGE / "_native.pyi").read_text())
    assert {"Error", "JobFailed", "Session"} <= {each.name for each in stub.body if isinstance(each, ast.ClassDef)}
    assert (PACKAGE / "py.typed").exists()


def test_a_missing_mpi_gets_a_remedy(root):
    (library,) = (path for name, path in libraries(poseidon._native.__file__).items() if name.startswith("libmpi."))
    hide = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null "$0" && exec "$@"', library]
    result = subprocess.run([*hide, sys.executable, "-c", "import poseidon"], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith("on Debian or Ubuntu, `apt install openmpi-bin`")
    assert "During handling" not in result.stderr
